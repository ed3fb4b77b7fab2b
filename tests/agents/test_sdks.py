"""The OpenAI and Anthropic Python SDKs against the relay."""

import json
from pathlib import Path

import provider
import pytest
from bridge import Trial
from provider import Turn
from scripts import OTHER_MODEL

TURNS = [Turn(f"Grüße,\n\ndata: {api}", "echo", {"word": api}) for api in ["chat", "messages", "responses"]]


@pytest.fixture(scope="module")
def trial(image_of, tmp_path_factory):
    files = {"client.py": Path(__file__).with_name("sdk_client.py").read_text()}
    trial = Trial(
        tmp_path_factory.mktemp("sdks"), image_of("sdks"), OTHER_MODEL, ["python3", "client.py"], TURNS, files
    )
    trial.assert_submitted()
    return trial


def test_the_stream_helpers_rebuild_each_response(trial):
    expected = [[turn.text, turn.arguments, provider.COMPLETION_TOKENS] for turn in TURNS]
    assert trial.json("candidate_files/received.json") == expected


def test_nothing_remote_reaches_the_provider(trial):
    assert len(trial.provider.requests) == len(TURNS)
    for request in trial.provider.requests:
        provider.assert_pinned(request, OTHER_MODEL)
        assert "remote" not in json.dumps(request)
    asked_for = {"field plugins", "field mcp_servers", "tool mcp", "tool web_search", "content image_url"}
    assert asked_for <= trial.removed()
