"""Seconds per trial, beside mini-swe-agent and the engine's floor. They take turns, and medians count."""

import contextlib
import logging
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median
from typing import Any

import floor
from harness import COMMANDS, ROUNDS, Bench, Json, Rows, image_with, source_tree, task, write_tree

FILES = 20
LARGE_FILES = 7000
os.environ["MSWEA_SILENT_STARTUP"] = "1"

Environments = contextlib.AbstractContextManager[Callable[[], Any]]


def ours(bench: Bench, commands: int, jobs: int, trials: int, image: str | None = None) -> float:
    """From the start of the process to its exit. Every package is different; with an image, the work is in place."""

    def request(cell: int) -> Json:
        agent = {"kind": "repository", "max_turns": commands + 1}
        if image is None:
            return bench.request(cell, task(commands, *COMMANDS), source_tree(FILES, seed=cell), agent)
        environment = {"image": image, "repository": "image"}
        return bench.request(cell, task(commands, *COMMANDS), {}, agent) | {"environment": environment}

    run = bench.serve(map(request, range(trials)), "--jobs", jobs)
    assert [result["usage"]["requests"] for result in run.results()] == [commands + 1] * trials
    [turn] = run.artifact("trajectory.json")["turns"]
    assert {call["exit_code"] for call in turn["tool_calls"]} == {0}
    return run.seconds / trials


@contextlib.contextmanager
def in_docker(image: str) -> Iterator[Callable[[], Any]]:
    """With no login shell and no network. The repository is in the image, and teardown does not count."""
    from minisweagent.environments.docker import DockerEnvironment

    started = []

    def start() -> Any:
        settings = {"cwd": "/app", "interpreter": ["bash", "-c"], "run_args": ["--network", "none"]}
        environment = DockerEnvironment(image=image, **settings)
        started.append(environment)
        return environment

    try:
        yield start
    finally:
        subprocess.run(["docker", "rm", "--force", *(it.container_id for it in started)], capture_output=True)
        for environment in started:
            environment.container_id = None


@contextlib.contextmanager
def in_bubblewrap(trials: int) -> Iterator[Callable[[], Any]]:
    """On this machine's own programs, with no limits. Writing and removing each repository do not count."""
    from minisweagent.environments.extra.bubblewrap import BubblewrapEnvironment

    environments = [BubblewrapEnvironment() for _ in range(trials)]
    try:
        for environment in environments:
            write_tree(environment.working_dir, source_tree(FILES))
        yield environments.copy().pop
    finally:
        for environment in environments:
            environment.cleanup()


def mini(bench: Bench, where: Environments, commands: int, jobs: int, trials: int, *, diff: bool = False) -> float:
    """At its best: in this process, so that imports do not count."""
    from minisweagent.agents.default import DefaultAgent
    from minisweagent.models.openrouter_model import OpenRouterModel

    logging.disable(logging.INFO)

    def trial(start: Callable[[], Any]) -> None:
        model = OpenRouterModel(model_name="scripted")
        model._api_url = bench.route["endpoint"] + "/chat/completions"
        environment = start()
        agent = DefaultAgent(model, environment, system_template="Work.", instance_template="{{task}}")
        assert (agent.run(task(commands, *COMMANDS))["exit_status"], agent.n_calls) == ("Submitted", commands + 1)
        statuses = [message["extra"]["returncode"] for message in agent.messages if message["role"] == "tool"]
        assert statuses == [0] * commands, statuses
        if diff:
            assert environment.execute({"command": "git diff"})["returncode"] == 0

    with where as start:
        started = time.perf_counter()
        with ThreadPoolExecutor(jobs) as pool:
            list(pool.map(trial, [start] * trials))
        return (time.perf_counter() - started) / trials


def medians(*contenders: Callable[[], float]) -> list[float]:
    rounds = [[measure() for measure in contenders] for _ in range(ROUNDS)]
    return [median(times) for times in zip(*rounds, strict=True)]


def row(work: str, against: str, our: float, their: float, goal: str) -> list[str]:
    return [work, against, f"{our:.3f}", f"{their:.3f}", f"{their / our:.1f}x", goal]


def rows(bench: Bench) -> Rows:
    yield ["Seconds per trial", "Against", "pier-bridge", "Theirs", "Ratio", "Goal"]
    with image_with(FILES, 2000) as image:
        # One at a time, a trial of mini's does not depend on how many there are.
        our, their = medians(partial(ours, bench, 30, 1, 16), lambda: mini(bench, in_docker(image), 30, 1, 3))
        yield row("30 commands, one at a time", "mini, Docker", our, their, "15x")

        our, docker, bubblewrap = medians(
            partial(ours, bench, 30, 8, 32),
            lambda: mini(bench, in_docker(image), 30, 8, 16),
            lambda: mini(bench, in_bubblewrap(32), 30, 8, 32),
        )
        yield row("30 commands, 8 at once", "mini, Docker", our, docker, "10x")
        yield row("30 commands, 8 at once", "mini, bubblewrap", our, bubblewrap, "2x")

        our, their, bare = medians(
            partial(ours, bench, 0, 1, 32),
            lambda: mini(bench, in_docker(image), 0, 1, 16),
            partial(floor.seconds_per_sandbox, source_tree(FILES), 8),
        )
        yield row("No command", "mini, Docker", our, their, "4x")
        yield row("No command", "The engine's floor", our, bare, "0.7x")

    with image_with(LARGE_FILES, committed=True) as image:
        our, their = medians(
            partial(ours, bench, 30, 1, 16, image), lambda: mini(bench, in_docker(image), 30, 1, 3, diff=True)
        )
        yield row(f"30 commands and the patch, {LARGE_FILES:,} files", "mini, Docker, `git diff`", our, their, "8x")
