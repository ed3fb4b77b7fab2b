"""What one agent or another asks of the relay besides a plain tool call."""

import json

import provider
from bridge import Trial
from provider import ASIDE, Turn
from scripts import CLAUDE, CLAUDE_MODEL, CODEX, OTHER_MODEL, SCRIPTS

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
DRAW = f"echo {PNG} | base64 -d > /scratch/dot.png"
DONE = Turn("I am done.")


def run(directory, image, model, argv, turns):
    trial = Trial(directory, image, model, argv, turns)
    trial.assert_submitted()
    for request in trial.provider.requests:
        provider.assert_pinned(request, model)
    return trial


def said(trial):
    return [step["message"] for step in trial.json("transcript.json")["steps"] if step["source"] == "agent"]


def test_claude_cannot_search_the_web(tmp_path, image_of):
    turns = [Turn("I search.", "WebSearch", {"query": "greetings"}), DONE]
    trial = run(tmp_path, image_of("claude"), CLAUDE_MODEL, CLAUDE, turns)
    assert "tool web_search_20250305" in trial.removed()
    assert said(trial) == ["I search.", ASIDE.text, DONE.text]


def test_claude_loads_a_deferred_tool_and_sees_an_image(tmp_path, image_of):
    turns = [
        Turn("I load a tool.", "ToolSearch", {"query": "select:NotebookEdit", "max_results": 1}),
        Turn("I draw.", "Bash", {"command": DRAW}),
        Turn("I look.", "Read", {"file_path": "/scratch/dot.png"}),
        DONE,
    ]
    trial = run(tmp_path, image_of("claude"), CLAUDE_MODEL, CLAUDE, turns)
    sent = json.dumps(trial.provider.requests[-1])
    assert '{"type": "tool_reference", "tool_name": "NotebookEdit"}' in sent
    assert PNG in sent
    assert trial.removed() == SCRIPTS["claude"].removed


def test_a_claude_subagent_is_pinned_and_paid_for(tmp_path, image_of):
    task = {"description": "Greet", "prompt": "Say hello.", "model": "haiku", "run_in_background": False}
    turns = [Turn("I delegate.", "Agent", task), Turn("Hello from the subagent."), DONE]
    trial = run(tmp_path, image_of("claude"), CLAUDE_MODEL, CLAUDE, turns)
    assert said(trial) == [turn.text for turn in turns]
    assert trial.result["usage"]["cost_usd"] == float(3 * provider.COST)


def test_codex_sees_an_image(tmp_path, image_of):
    turns = [
        Turn("I draw.", "exec_command", {"cmd": DRAW}),
        Turn("I look.", "view_image", {"path": "/scratch/dot.png"}),
        DONE,
    ]
    trial = run(tmp_path, image_of("codex"), OTHER_MODEL, CODEX, turns)
    assert f"data:image/png;base64,{PNG}" in json.dumps(trial.provider.requests[-1])
