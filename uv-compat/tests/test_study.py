"""An Assay study from end to end: its adapter's checks, its grader, its metrics, its probes, and our docs' snippet."""

import asyncio
import json
import re
import shlex
import sys
import time
from pathlib import Path

import pytest

import pier_bridge
import scripted
import study
import wire
from scripted import COST, answer, call
from support import LIMITS, ROOT, output, request, succeeds, to_lines

REPOSITORY = {
    "package.json": '{"name": "cart"}\n',
    "src/cart.py": "def total(prices):\n    return max(prices)\n",
    "tests/visible/check.py": (
        "import pathlib\n"
        "source = pathlib.Path('output' if pathlib.Path('output').exists() else 'src/cart.py')\n"
        "exec(source.read_text())\n"
        "assert total([1, 2]) == 3\n"
        "print('green')\n"
    ),
}
SUBMIT = call("submit_output", summary="Done.")
REPOSITORY_AGENT = {"kind": "repository", "writable_prefixes": ["src/", "tests/visible/"]}
SMALL = {"cpu": 1, "memory_mb": 256, "pids": 128, "timeout_s": 900, "storage_mb": 128}


def run_command(command):
    return call("run_command", command=command)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with scripted.Model(tmp_path_factory.mktemp("model")) as model:
        yield model
        model.shutdown()


@pytest.fixture(scope="module")
def client(debian_image, model):
    """One client for the whole file, whose every trial has the same coordinate."""
    settings = {"agent": REPOSITORY_AGENT, "route": model.route, "limits": SMALL, "outcome": wire.parse_outcome}
    with pier_bridge.AssayClient(**settings, options=[*model.options, "--image", debian_image]) as client:
        yield client


def run_cell(client, script, **arguments):
    store = study.Store(".assay")
    binding = wire.Binding(
        runtime_version="1",
        image_digest=client.image,
        configuration_ref=store.publish_json(client.configuration()),
        package_digest=wire.ref(b""),
    )
    adapter = study.Adapter(store=store, binding=binding, **client.adapter_arguments() | arguments)
    task = {"task": script.task, "repository": REPOSITORY}
    settled = asyncio.run(adapter.run_cell(input_value=task, coordinate=study.coordinate()))
    assert settled.trace == {"cleanup_incomplete": False}
    return settled


def files_in(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def passes_its_tests(settled, directory):
    """As a grader: both digests come from the evidence, and the patch must lead from the one to the other."""
    assert settled.outcome.kind == "candidate", settled.outcome
    for path, text in REPOSITORY.items():
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_text(text)
    facts = json.loads(settled.artifacts["result.json"])
    assert study.tree_digest(files_in(directory)) == facts["baseline_tree_digest"]
    output("git", "apply", "--allow-empty", input=settled.artifacts["candidate.patch"].decode(), cwd=directory)
    assert study.tree_digest(files_in(directory)) == facts["tree_digest"]
    return succeeds(sys.executable, "tests/visible/check.py", cwd=directory)


def assert_metrics(settled, tools, requests):
    trajectory = json.loads(settled.artifacts["trajectory.json"])
    calls = [call for turn in trajectory["turns"] for call in turn["tool_calls"]]
    assert [call["name"] for call in calls] == tools
    assert all(isinstance(call["arguments"], dict) and call["truncated"] is False for call in calls)
    turns = [event["turn"] for event in trajectory["events"] if event["kind"] == "model_request"]
    assert turns == list(range(1, requests + 1))
    usage = trajectory["actual_usage"]
    assert (usage["requests"], usage["prompt_tokens"]) == (requests, 10 * requests)
    assert usage["cost_usd"] == settled.accounting == pytest.approx(requests * COST)
    assert trajectory["turns"][-1]["submission"] is not None
    return calls


@pytest.mark.parametrize(
    ("layout", "place"), [("repository-agent", "/workspace"), ("submission-worktree", "/submission/worktree")]
)
def test_a_model_that_obeys_its_instruction_is_graded_on_what_it_tested(client, model, tmp_path, layout, place):
    check = run_command(f"cd {place} && python3 tests/visible/check.py > /cache/log && cat /cache/log")
    fix = call("write_file", path=f"{place}/src/cart.py", content="def total(prices):\n    return sum(prices)\n")
    script = model.script(check, fix, check, SUBMIT)
    settled = run_cell(client, script, package_layout=layout)

    assert passes_its_tests(settled, tmp_path)
    assert "green" in script.calls[-1]["messages"][-1]["content"]
    calls = assert_metrics(settled, ["run_command", "write_file", "run_command", "submit_output"], requests=4)
    assert [call["exit_code"] for call in calls] == [1, 0, 0, 0]
    assert json.loads(settled.artifacts["result.json"])["run_command_calls"] == 2


@pytest.mark.parametrize(("source", "passes"), [("total = sum\n", True), ("", False)], ids=["fix", "no-op"])
def test_a_single_call_is_graded(client, model, tmp_path, source, passes):
    settled = run_cell(client.variant(agent={"kind": "completion"}), model.script(answer(source)))
    assert passes_its_tests(settled, tmp_path) == passes
    assert_metrics(settled, ["submit_output"], requests=1)


def test_a_trial_that_stops_says_so_in_its_events(client, model):
    settled = run_cell(client.variant(agent={"kind": "repository", "max_turns": 1}), model.script(run_command("ls")))
    trajectory = json.loads(settled.artifacts["trajectory.json"])
    assert trajectory["events"][-1]["kind"] == "stopped"
    assert trajectory["actual_usage"]["cost_usd"] == settled.accounting == COST


def submit_after_thinking():
    time.sleep(10)
    return SUBMIT


HOG = "python3 -c 'import itertools; [bytes([1]) * 2**24 for _ in itertools.count()]'"
SLEEP = run_command("sleep 600")
# By Assay's name for the probe: the model's replies, the expected ending, and settings that make the wait short.
PROBES = {
    "empty_patch": ([SUBMIT], "candidate", {}),
    "storage_exhausted": ([run_command("dd if=/dev/zero of=/cache/full bs=1M count=400"), SUBMIT], None, {}),
    "memory_recovered": ([run_command(HOG), SUBMIT], "candidate", {}),
    "memory_limit": ([run_command(f"(while :; do {HOG}; done) >/dev/null 2>&1 &"), submit_after_thinking], None, {}),
    "escaping_symlink": ([run_command("ln -s /etc/hostname src/link"), SUBMIT], None, {}),
    "binary_payload": ([run_command("head -c 3 /dev/zero > src/zeros"), SUBMIT], None, {}),
    "oversized_artifact": ([run_command("seq 1600000 > src/long"), SUBMIT], None, {}),
    "out_of_scope_edit": ([call("write_file", path="todo.txt", content="later"), SUBMIT], None, {}),
    "tampering": ([call("write_file", path="package.json", content="{}"), SUBMIT], None, {}),
    "tool_timeout_recovered": ([SLEEP, SUBMIT], "candidate", {"agent": REPOSITORY_AGENT | {"command_timeout_s": 1}}),
    "agent_deadline": ([SLEEP, SUBMIT], None, {"limits": SMALL | {"timeout_s": 2}}),
}


@pytest.mark.parametrize("name", PROBES)
def test_a_sandbox_probe_gives_its_outcome(client, model, name):
    replies, ending, settings = PROBES[name]
    outcome = run_cell(client.variant(**settings), model.script(*replies)).outcome
    assert getattr(outcome, "cause", "candidate") == (ending or name), outcome
    assert client.halt is None


def record_as_the_snippets_route(directory, image):
    with scripted.Model(directory, "anthropic/claude-haiku-5.5", "Amazon Bedrock") as model:
        script = model.script(run_command("sed -i s/max/sum/ src/cart.py"), SUBMIT)
        files = {f"workspace/{path}": text for path, text in REPOSITORY.items()}
        trial = request(model, "cart:plain:w0", script.task, files, agent={"kind": "repository"}, limits=LIMITS)
        lines = list(pier_bridge.run([trial], [*model.options, "--image", image]))
        model.shutdown()
    (directory / "recording.jsonl").write_text(to_lines(lines))
    return directory / "recording.jsonl"


def test_the_docs_snippet_runs_as_it_stands(debian_image, tmp_path, monkeypatch):
    # Only the binary is wrapped: a recording stands in for the paid model, and a test image for the locked one.
    recording = record_as_the_snippets_route(tmp_path, debian_image)
    wrapper = tmp_path / "pier-bridge"
    command = shlex.join([pier_bridge.binary(), "--replay", str(recording)])
    wrapper.write_text(f'#!/bin/bash\nexec {command} "${{@/pier-bridge:locked/{debian_image}}}"\n')
    wrapper.chmod(0o755)
    monkeypatch.setattr("pier_bridge._process.binary", lambda: str(wrapper))
    study.install(monkeypatch)

    names = {}
    for snippet in re.findall(r"```python\n(.*?)```", Path(ROOT, "docs/assay.md").read_text(), re.DOTALL):
        exec(snippet, names)
    with names["client"] as client:
        worker = names["worker"]
        assert worker.configuration("plain") == worker.configuration("plain")
        cell = {"input_value": {"task": "Fix it.", "repository": REPOSITORY}, "coordinate": study.coordinate()}
        assert passes_its_tests(asyncio.run(worker.run_cell(**cell)), tmp_path / "graded")
        assert names["terse"].configuration() != client.configuration()

        monkeypatch.setattr(pier_bridge.AssayClient, "halt", "budget_exhausted")
        with pytest.raises(study.AdmissionHalt) as halted:
            asyncio.run(worker.run_cell(**cell))
    assert (halted.value.code, halted.value.accounting) == ("budget_exhausted", 0)
