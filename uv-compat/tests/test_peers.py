"""Pier's and Harbor's own models read what the bridge writes, for every agent and every kind of ending."""

from importlib import import_module

import pytest

import pier_bridge
import scripted
import wire
from scripted import COST, NO_TOOL_CALL, PROVIDER_ERROR, answer, call
from support import ROOMY_LIMITS, need_module, request

LIST = call("run_command", command="ls; printf '\\377'")
BAD_JSON = call("run_command")
BAD_JSON["tool_calls"][0]["function"]["arguments"] = "[not json"
SILENT_SUBMIT = call("submit_output", summary="Done.") | {"content": None, "reasoning": "It looks right."}
MINI_SUBMIT = call("bash", command="echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")
MINI = ["sh", "-c", 'exec mini --yolo --exit-immediately --task "$(cat /workspace/instruction.md)"']
COMPLETION, REPOSITORY = {"kind": "completion"}, {"kind": "repository"}

# By trial: the agent, the model's replies, and how it must end.
TRIALS = {
    "completion": (COMPLETION, [answer()], "candidate"),
    "refusal": (COMPLETION, [NO_TOOL_CALL], "no_submission"),
    "outage": (COMPLETION, [PROVIDER_ERROR], "enforcement"),
    "repository": (REPOSITORY, [LIST, BAD_JSON, SILENT_SUBMIT], "candidate"),
    "turns": (REPOSITORY | {"max_turns": 1}, [LIST], "no_submission"),
    "symlink": (REPOSITORY, [call("run_command", command="ln -s / root"), SILENT_SUBMIT], "candidate"),
    "mini": ({"kind": "command", "argv": MINI}, [call("bash", command="ls"), MINI_SUBMIT], "candidate"),
    "crash": (
        {"kind": "command", "argv": [*MINI[:2], MINI[2].removeprefix("exec ") + "; false"]},
        [MINI_SUBMIT],
        "nonzero_exit",
    ),
    "absent": ({"kind": "command", "argv": ["no-such-agent"]}, [], "container_start"),
}


@pytest.fixture(scope="module")
def batch(locked_image, tmp_path_factory):
    directory = tmp_path_factory.mktemp("jobs")
    with scripted.Model(directory) as model:
        requests = [
            request(model, f"{name}:arm:w0", model.script(*replies).task, agent=agent, limits=ROOMY_LIMITS)
            for name, (agent, replies, _) in TRIALS.items()
        ]
        options = [*model.options, "--image", locked_image, "--output-dir", directory / "study", "--keep-order"]
        results = [wire.TrialResult.model_validate(line) for line in pier_bridge.run(requests, options)]
        model.shutdown()
    assert [getattr(it.outcome, "cause", "candidate") for it in results] == [ending for *_, ending in TRIALS.values()]
    return directory, dict(zip(TRIALS, results, strict=True))


@pytest.fixture(params=["pier", "harbor"])
def peer(request):
    need_module(request.param)
    return lambda module: import_module(f"{request.param}.{module}")


@pytest.mark.parametrize("name", TRIALS)
def test_the_transcript_is_atif(batch, peer, name):
    directory, results = batch
    text = results[name].artifacts["transcript.json"]
    trajectory = peer("models.trajectories").Trajectory.model_validate_json(text)
    answered = [reply for reply in TRIALS[name][1] if reply is not PROVIDER_ERROR]
    assert [step.metrics.cost_usd for step in trajectory.steps if step.source == "agent"] == [COST] * len(answered)
    assert (directory / f"study/{name}-arm-w0/agent/trajectory.json").read_text() == text


def test_the_viewer_finds_every_trial_with_its_cost_and_ending(batch, peer):
    directory, results = batch
    scanner = peer("viewer.scanner").JobScanner(directory)
    assert scanner.list_jobs() == ["study"]
    assert scanner.get_job_config("study").job_name == "study"
    assert scanner.list_trials("study") == sorted(f"{name}-arm-w0" for name in TRIALS)
    for name, result in results.items():
        seen = scanner.get_trial_result("study", f"{name}-arm-w0")
        assert (seen.task_name, seen.agent_info.model_info.name) == (name, "test/scripted")
        assert seen.agent_result.cost_usd == (result.usage and result.usage.cost_usd)
        assert (seen.exception_info and seen.exception_info.exception_message) == getattr(
            result.outcome, "detail", None
        )
