"""`pier-bridge export`, and the real Pier running what it writes."""

import asyncio
import ipaddress
import json
import shlex
import socket
import stat
import subprocess
import uuid

import pytest

import pier_bridge
from support import ROOMY_LIMITS, from_lines, need, need_module, output, request, succeeds, to_lines, verdict

TASK = 'Fix "it".\n\n${HOME} stays as it is.\n'
FILES = {
    "submission/CONTRACT.md": "Be brief.\n",
    "workspace/src/naïve $x.py": "x = 1\n",
    "workspace/run.sh": "#!/bin/sh\necho ran\n",
    # None of these may steer the build.
    "workspace/Dockerfile": "FROM nothing\n",
    "workspace/.dockerignore": "*\n",
    "workspace/docker-compose.yaml": "services: {main: {network_mode: host}}\n",
}


def export(model, directory, requests, *options):
    argv = [pier_bridge.binary(), "export", directory, *model.options, *options]
    return subprocess.run(argv, input=to_lines(requests), capture_output=True, text=True, umask=0o077)


def load_config(path):
    need_module("pier")
    from pier.models.trial.config import TrialConfig

    return TrialConfig.model_validate_json(path.read_text())


@pytest.mark.parametrize(("cpu", "whole_cpus"), [(0.5, 1), (2.9, 2)])
def test_pier_creates_a_trial_from_the_export_as_it_is(model, tmp_path, cpu, whole_cpus):
    trial = request(model, "a-b.1:c:w0", TASK, FILES, limits=ROOMY_LIMITS | {"cpu": cpu})
    assert export(model, tmp_path / "out", [trial], "--image", "locked:1").returncode == 0
    config = load_config(tmp_path / "out/a--b.1-c-w0.json")
    from pier.models.task.task import Task
    from pier.trial.trial import Trial

    agent, environment, task = config.agent, config.environment, Task(config.task.path)
    assert (agent.name, agent.model_name, agent.kwargs) == ("mini-swe-agent", "test/scripted", {"provider": "p"})
    assert agent.override_timeout_sec == agent.max_timeout_sec == 900
    assert (environment.override_cpus, environment.override_memory_mb, environment.delete) == (whole_cpus, 1536, False)
    assert (config.verifier.disable, config.trials_dir) == (True, tmp_path / "out/trials")
    assert (task.instruction, task.config.environment.allow_internet) == (TASK, False)
    assert task.config.metadata["package_digest"] == trial["package_digest"]
    assert asyncio.run(Trial.create(config)).trial_dir == tmp_path / "out/trials/a--b.1-c-w0"


@pytest.fixture
def listener(engine):
    """A port of ours on the engine's bridge network, which a container that has a network can reach."""
    gateway = output("docker", "network", "inspect", "bridge", "--format", "{{json .IPAM.Config}}")
    [network, *_] = json.loads(gateway)
    address = network.get("Gateway") or str(ipaddress.ip_network(network["Subnet"])[1])
    with socket.create_server((address, 0)) as server:
        yield server.getsockname()


@pytest.mark.parametrize(("files", "listing"), [(FILES, ".dockerignore"), ({}, "")], ids=["repository", "empty"])
def test_pier_runs_the_export_with_the_repository_and_no_network(
    locked_image, model, listener, tmp_path, files, listing
):
    need(succeeds("docker", "compose", "version"), "Docker Compose v2 or later, as `docker compose`")
    subject = f"export{uuid.uuid4().hex[:8]}"
    trial = request(model, f"{subject}:a:w0", TASK, files, limits=ROOMY_LIMITS)
    assert export(model, tmp_path / "out", [trial], "--image", locked_image).returncode == 0
    connect = f"import socket, errno; print(errno.errorcode.get(socket.socket().connect_ex({listener}), 'connected'))"
    assert output("docker", "run", "--rm", "--entrypoint", "python", locked_image, "-c", connect) == "connected\n"
    checks = {
        "pwd": "/submission/worktree",
        "LC_ALL=C ls -A | head -n 1": listing,
        "touch new && echo writable": "writable",
        "cat /workspace/instruction.md": TASK.strip(),
        "echo kept > /logs/agent/note && echo written": "written",
        "python -m pip list --format=freeze 2>/dev/null | grep mini": "mini-swe-agent==2.4.6",
        shlex.join(["python", "-c", connect]): "ENETUNREACH",
    }
    if files:
        checks["./run.sh; cat src/*.py /workspace/submission/CONTRACT.md"] = "ran\nx = 1\nBe brief."

    config = load_config(tmp_path / f"out/{subject}-a-w0.json")
    from pier.trial.trial import Trial

    # Pier's own mini-swe-agent installs itself from the internet and calls a provider.
    config.agent.name, config.agent.import_path = None, "pier_probe:Probe"
    config.agent.kwargs = {"commands": list(checks)}

    async def run():
        return await (await Trial.create(config)).run()

    try:
        result = asyncio.run(run())
    finally:
        succeeds("docker", "image", "rm", f"{subject}-a-w0-main")
    assert result.exception_info is None
    assert result.agent_result.metadata == {"instruction": TASK, **checks}
    assert result.verifier_result is None
    assert succeeds("docker", "image", "inspect", locked_image)


def test_each_line_is_answered_and_nothing_is_overwritten(model, tmp_path):
    cells = ["a:b:w0", "a:b:w0", "no cell", f"{'long' * 64}:b:w0", "a:b:w1"]
    requests = [request(model, cell, f"Task {n}", FILES) for n, cell in enumerate(cells)]
    ran = export(model, tmp_path / "out", requests, "--image", "locked:1")
    verdicts = list(map(verdict, from_lines(ran.stdout)))
    assert verdicts == ["accepted", "duplicate_cell", "invalid_request", "invalid_request", "accepted"]
    assert ran.returncode == 1
    assert sorted(it.name for it in (tmp_path / "out").iterdir()) == ["a-b-w0", "a-b-w0.json", "a-b-w1", "a-b-w1.json"]
    assert (tmp_path / "out/a-b-w0/instruction.md").read_text() == "Task 0"
    repository = tmp_path / "out/a-b-w0/environment/files/submission/worktree"
    modes = [stat.S_IMODE((repository / path).stat().st_mode) for path in ("src", "run.sh", "Dockerfile")]
    assert modes == [0o755, 0o755, 0o644]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "needs --image"),
        (["--image", "locked\nRUN false"], "not an image name"),
        (["--image", "${BASE}"], "not an image name"),
        (["--image", "sha256:" + "0" * 64], "tag the image"),
    ],
)
def test_a_bad_image_is_refused_before_anything_is_written(model, tmp_path, options, message):
    ran = export(model, tmp_path / "out", [], *options)
    assert (ran.returncode, (tmp_path / "out").exists()) == (2, False)
    assert message in ran.stderr
