"""The locked image: as it starts, as the sandbox, and as the bridge's own home."""

import json
import os
import re

import pier_bridge
import wire
from scripted import COST, KEY, call
from support import DEMO, ROOMY_LIMITS, ROOT, assert_demo_runs, from_lines, need, output, request, to_lines

ISOLATED = ["docker", "run", "--rm", "--network", "none"]
BUGGY = {"workspace/add.py": "def add(a, b):\n    return a - b\n"}
FIX = "sed -i 's/a - b/a + b/' add.py"
CHECK = "python3 -c 'from add import add; print(\"sum:\", add(2, 3))'"


def with_engine_socket():
    host = output("docker", "context", "inspect", "--format", "{{.Endpoints.docker.Host}}").strip()
    need(host.startswith("unix://"), "an engine on a Unix socket")
    socket = host.removeprefix("unix://")
    return ["--interactive", "--volume", f"{socket}:/var/run/docker.sock", "--group-add", str(os.stat(socket).st_gid)]


def assert_fixed(line, tmp_path):
    result = wire.TrialResult.model_validate(line)
    assert result.outcome.kind == "candidate", line
    (tmp_path / "add.py").write_text(BUGGY["workspace/add.py"])
    output("git", "apply", input=result.artifacts["candidate.patch"], cwd=tmp_path)
    assert (tmp_path / "add.py").read_text() == "def add(a, b):\n    return a + b\n"
    assert json.loads(result.artifacts["candidate-index.json"]) == ["add.py"]
    assert KEY not in json.dumps(line)
    return result


def test_it_starts_without_a_network_as_user_1000(locked_image):
    assert output(*ISOLATED, locked_image) == ""
    assert output(*ISOLATED, "--entrypoint", "id", locked_image).startswith("uid=1000(agent) gid=1000(agent)")


def test_it_holds_exactly_the_pins(locked_image):
    listed = json.loads(output(*ISOLATED, "--entrypoint", "python", locked_image, "-m", "pip", "list", "--format=json"))
    installed = {re.sub(r"[_.]", "-", it["name"].lower()): it["version"] for it in listed}
    pins = dict(re.findall(r"^(\S+)==(\S+)", (ROOT / "uv-compat/requirements.lock").read_text(), re.MULTILINE))
    assert pins.items() <= installed.items()
    assert installed.keys() - pins.keys() <= {"pip", "setuptools", "wheel"}


def test_the_bridge_inside_runs_the_demo_and_has_the_same_identity(locked_image):
    inside = [*ISOLATED, *with_engine_socket(), "--volume", f"{DEMO}:/demo:ro", locked_image]
    assert_demo_runs(*inside, recording="/demo/recording.jsonl")
    options = ["--image", locked_image]
    assert json.loads(output(*inside, *options, "identity")) == pier_bridge.identity(options)


def test_the_bridge_inside_uses_its_own_image_as_the_sandbox(locked_image, model, tmp_path):
    script = model.script(
        call("run_command", command=f"{FIX} && {CHECK} && git --version"), call("submit_output", summary="Fixed.")
    )
    model.routes.chmod(0o644)
    # The host's network, since the scripted model is on its loopback.
    docker = ["docker", "run", "--rm", "--network", "host", *with_engine_socket(), "--env", "SCRIPTED_KEY"]
    bridge = ["--volume", f"{model.routes}:/routes.toml:ro", locked_image, "--routes", "/routes.toml"]
    trial = request(model, "add:tools:w0", script.task, BUGGY, agent={"kind": "repository"})
    [line] = from_lines(output(*docker, *bridge, "--image", locked_image, input=to_lines([trial])))
    assert assert_fixed(line, tmp_path).effective.teardown_completed
    assert script.calls[1]["messages"][-1]["content"].startswith("exit=0\nsum: 5\ngit version")


def test_mini_swe_agent_solves_a_task_through_the_relay(locked_image, model, tmp_path):
    commands = [CHECK, FIX, f"{CHECK}; env", "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"]
    script = model.script(*(call("bash", command=command) for command in commands))
    agent = {"kind": "command", "argv": ["mini", "--yolo", "--exit-immediately", "--task", script.task]}
    trial = request(model, "add:mini:w0", script.task, BUGGY, agent=agent, limits=ROOMY_LIMITS)
    [line] = pier_bridge.run([trial], [*model.options, "--image", locked_image])

    result = assert_fixed(line, tmp_path)
    assert result.usage == wire.Usage(prompt_tokens=40, completion_tokens=20, cost_usd=4 * COST, requests=4)
    messages = json.loads(result.artifacts["trajectory.json"])["messages"]
    before, _, after = (message["content"] for message in messages if message["role"] == "tool")
    assert "sum: -1" in before
    assert "sum: 5" in after
    transcript = json.loads(result.artifacts["transcript.json"])
    steps = [step for step in transcript["steps"] if step["source"] == "agent"]
    assert [step["tool_calls"][0]["arguments"]["command"] for step in steps] == commands
    assert transcript["agent"]["name"] == "mini-swe-agent"
    [recording] = (text for path, text in result.artifacts.items() if path.endswith("/mini-swe-agent.txt"))
    assert "mini-swe-agent version 2.4.6" in re.sub(r"\x1b\[[\d;]*m", "", recording)
