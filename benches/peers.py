"""Seconds per trial, beside mini-swe-agent, Pier and the engine's floor. They take turns, and medians count."""

import asyncio
import json
import logging
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import floor
from harness import IMAGE, Bench, Rows, source_tree, task

ROUNDS = 3
FILES = 20
os.environ |= {"MSWEA_SILENT_STARTUP": "1", "HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}


def ours(bench: Bench, commands: int, jobs: int, trials: int) -> float:
    """Everything counts, from the start of the process to its exit, and every package is different."""
    agent = {"kind": "repository", "max_turns": commands + 1}
    requests = [bench.request(cell, task(commands), source_tree(FILES, seed=cell), agent) for cell in range(trials)]
    run = bench.serve(requests, "--jobs", jobs)
    assert [result["usage"]["requests"] for result in run.results()] == [commands + 1] * trials
    return run.seconds / trials


def mini(bench: Bench, commands: int, jobs: int, trials: int) -> float:
    """At its best: in this process, with no login shell, network or repository. Imports and teardown do not count."""
    from minisweagent.agents.default import DefaultAgent
    from minisweagent.environments.docker import DockerEnvironment
    from minisweagent.models.openrouter_model import OpenRouterModel

    logging.disable(logging.INFO)
    environments = []

    def trial(_: int) -> None:
        model = OpenRouterModel(model_name="scripted")
        model._api_url = bench.route["endpoint"] + "/chat/completions"
        environment = DockerEnvironment(image=IMAGE, interpreter=["bash", "-c"], run_args=["--network", "none"])
        environments.append(environment)
        agent = DefaultAgent(model, environment, system_template="Work.", instance_template="{{task}}")
        assert (agent.run(task(commands))["exit_status"], agent.n_calls) == ("Submitted", commands + 1)

    try:
        started = time.perf_counter()
        with ThreadPoolExecutor(jobs) as pool:
            list(pool.map(trial, range(trials)))
        return (time.perf_counter() - started) / trials
    finally:
        subprocess.run(["docker", "rm", "--force", *(it.container_id for it in environments)], capture_output=True)
        for environment in environments:
            environment.container_id = None


def pier(bench: Bench) -> float:
    """One exported task with Pier's `nop` agent. Imports do not count, and its image is already built."""
    from pier.models.trial.config import TrialConfig
    from pier.trial.trial import Trial

    async def trial(cell: int) -> float:
        exported = bench.directory / f"export-{cell}"
        request = bench.request(cell, task(), source_tree(FILES), {"kind": "repository"})
        bench.run(bench.write([request]), "export", exported, "--image", IMAGE).expect("accepted")
        config = json.loads(next(exported.glob("*.json")).read_text()) | {"agent": {"name": "nop"}}
        started = time.perf_counter()
        result = await (await Trial.create(TrialConfig.model_validate(config))).run()
        assert result.exception_info is None, result.exception_info
        return time.perf_counter() - started

    return min(asyncio.run(trial(cell)) for cell in range(2))


def rows(bench: Bench) -> Rows:
    yield ["Seconds per trial", "pier-bridge", "mini-swe-agent", "Ratio", "Goal"]
    works = [
        ("30 commands, one at a time", 30, 1, 40, 4, "10x"),
        ("30 commands, 8 at once", 30, 8, 64, 16, "10x"),
        ("No command, one at a time", 0, 1, 64, 16, "2x"),
    ]
    for name, commands, jobs, our_trials, mini_trials, goal in works:
        pairs = [
            (ours(bench, commands, jobs, our_trials), mini(bench, commands, jobs, mini_trials)) for _ in range(ROUNDS)
        ]
        our, their = map(median, zip(*pairs, strict=True))
        yield [name, f"{our:.3f}", f"{their:.3f}", f"{their / our:.1f}x", goal]
    bare = median(floor.seconds_per_sandbox(source_tree(FILES), 16) for _ in range(ROUNDS))
    yield [f"The engine's floor: {bare:.3f}", f"{our / bare:.2f} of it", "", "", "1.5 of it"]
    seconds = pier(bench)
    yield [f"datacurve-pier, no command: {seconds:.1f}", f"{seconds / our:.0f}x faster", "", "", ""]
