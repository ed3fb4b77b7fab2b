"""Each real agent solves a scripted task in the sandbox, started directly and from a shell."""

import importlib
import json
import shlex

import provider
import pytest
from bridge import KEY, TASK, Trial
from scripts import SCRIPTS


@pytest.fixture(scope="module", params=SCRIPTS)
def script(request):
    return SCRIPTS[request.param]


@pytest.fixture(scope="module", params=["directly", "from-a-shell"])
def trial(request, script, image_of, tmp_path_factory):
    # With a command after it, the shell stays the agent's parent.
    argv = script.argv if request.param == "directly" else ["bash", "-c", f"{shlex.join(script.argv)} && true"]
    trial = Trial(tmp_path_factory.mktemp(script.name), image_of(script.argv[0]), script.model, argv, script.turns)
    trial.assert_submitted()
    return trial


def test_the_edit_comes_back(trial):
    assert trial.json("candidate-index.json") == ["greeting.txt"]
    assert trial.artifacts["candidate.patch"].endswith("-hello\n+hello world\n")


def test_its_own_record_survives_teardown(trial, script):
    assert trial.result["effective"]["teardown_completed"]
    [record] = trial.logs(script.record)
    entries = [json.loads(text) for text in (record.splitlines() if script.record.endswith(".jsonl") else [record])]
    assert all(turn.text in json.dumps(entries) for turn in script.turns)
    assert record in trial.artifacts.values()


def test_the_terminal_is_recorded(trial, script):
    [recording] = trial.logs(f"{trial.json('result.json')['agent']}.txt")
    assert script.turns[-1].text in recording


def test_the_result_is_small_and_has_no_key(trial):
    assert len(trial.line) < 500_000
    assert KEY not in trial.line


def test_the_trajectory_has_each_message_once(trial, script):
    messages = trial.json("trajectory.json")["messages"]
    assert len({json.dumps(message) for message in messages}) == len(messages)
    assert [message["content"] for message in messages if message["role"] == "assistant"] == [
        turn.text for turn in script.turns
    ]
    results = [message for message in messages if message["role"] == "tool"]
    assert [result["tool_call_id"] for result in results] == [f"call_{n}" for n in range(1, len(script.turns))]
    assert TASK in json.dumps(results[0])


def test_usage_adds_up(trial, script):
    calls = len(script.turns)
    assert len(trial.provider.requests) == calls
    assert trial.result["usage"] == {
        "prompt_tokens": calls * provider.PROMPT_TOKENS,
        "completion_tokens": calls * provider.COMPLETION_TOKENS,
        "cost_usd": float(calls * provider.COST),
        "requests": calls,
    }
    assert trial.json("transcript.json")["final_metrics"]["total_cached_tokens"] == calls * provider.CACHED_TOKENS


@pytest.mark.parametrize("peer", ["harbor", "pier"])
def test_the_transcript_is_valid_atif(trial, script, peer):
    model = importlib.import_module(f"{peer}.models.trajectories").Trajectory
    steps = [step for step in model.model_validate(trial.json("transcript.json")).steps if step.source == "agent"]
    assert [step.reasoning_content for step in steps] == [turn.thought for turn in script.turns]
    assert all(step.observation.results and step.metrics.cost_usd == float(provider.COST) for step in steps[:-1])


def test_the_relay_keeps_what_the_agent_needs(trial, script):
    assert trial.removed() == script.removed
    for request, turn in zip(trial.provider.requests, script.turns, strict=True):
        offered = [tool.get("function", tool).get("name") for tool in provider.offered_tools(request)]
        assert turn.tool is None or turn.tool in offered
    assert ("signature-1" in json.dumps(trial.provider.requests[-1])) == script.returns_reasoning


def test_every_request_is_pinned(trial, script):
    for request in trial.provider.requests:
        provider.assert_pinned(request, script.model)


def test_a_replay_gives_the_same_patch(trial):
    replayed = trial.replay()
    assert replayed["outcome"] == trial.result["outcome"]
    assert replayed["usage"] == {**trial.result["usage"], "cost_usd": 0}


def test_capture_finds_the_session_under_this_agent_alone(trial, script):
    trial.add_session("true")
    assert json.loads(trial.run("capture", trial.stored).stdout)["agent"]["name"] == "true"
    for name in {other.name for other in SCRIPTS.values()}:
        captured = trial.run("capture", trial.stored, "--agent", name)
        if name == script.name:
            assert json.loads(captured.stdout) == trial.json("transcript.json")
        else:
            assert captured.returncode != 0
            assert "no session matches" in captured.stderr
