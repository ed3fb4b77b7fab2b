"""Each kind of route, held to its maker's Python SDK; and Claude Code and Codex on their makers' own routes."""

import importlib

import conformance
import provider
import pytest
from bridge import KEY, Trial
from provider import Turn
from scripts import EDIT, SCRIPTS

# For a kind and a path: the SDK's type of the request, and its model of the reply.
SDK_TYPES = {
    ("openrouter", "/v1/chat/completions"): (
        "openrouter.components:ChatRequestTypedDict",
        "openrouter.components:ChatResult",
    ),
    ("openai", "/v1/chat/completions"): (
        "openai.types.chat.completion_create_params:CompletionCreateParamsNonStreaming",
        "openai.types.chat:ChatCompletion",
    ),
    ("openai", "/v1/responses"): (
        "openai.types.responses.response_create_params:ResponseCreateParamsNonStreaming",
        "openai.types.responses:Response",
    ),
    ("anthropic", "/v1/messages"): (
        "anthropic.types.message_create_params:MessageCreateParamsNonStreaming",
        "anthropic.types:Message",
    ),
}
UNDECLARED = (
    # OpenRouter's guide gives prices as numbers, as we do. Its SDK declares strings.
    "request.provider.max_price.",
    # Codex's own conversation, which the relay passes on, has members that OpenAI's SDK does not declare.
    "request.input[",
)
MODELS = {"openrouter": "anthropic/claude-haiku-5.5", "openai": "gpt-6.1-sol", "anthropic": "claude-sonnet-5-5"}
BUILT_IN = {
    "completion": [Turn("Here.", "submit_output", {"source": "hello world\n"})],
    "repository": [
        Turn("Let me look first."),
        Turn("I edit.", "run_command", {"command": EDIT}),
        Turn("Done.", "submit_output", {"summary": "done"}),
    ],
}
CHAT_CLIENT = """
import openai
messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Go."}]
tools = [{"type": "function", "function": {"name": "echo", "parameters": {"type": "object"}}}]
for stream in (False, True):
    completions = openai.OpenAI(_strict_response_validation=True).chat.completions
    if stream:
        with completions.stream(model="any", messages=messages, tools=[], reasoning_effort="low") as events:
            assert events.get_final_completion().choices[0].message.content == "An aside."
    else:
        reply = completions.create(model="any", messages=messages, tools=tools, stop="END").choices[0].message
        assert reply.tool_calls[0].function.arguments == '{"word":"a"}'
        messages += [reply, {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "a"}]
"""


def load(name):
    module, member = name.split(":")
    return getattr(importlib.import_module(module), member)


def assert_the_sdk_accepts(trial, beta=False):
    assert trial.provider.exchanges
    for exchange in trial.provider.exchanges:
        request_type, reply_model = SDK_TYPES[trial.provider.kind, exchange.path]
        request_type = request_type.replace("types.message_", "types.beta.message_") if beta else request_type
        found = conformance.mistakes(exchange.request, load(request_type))
        assert not [mistake for mistake in found if not mistake.startswith(UNDECLARED)]
        load(reply_model).model_validate(exchange.reply)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("agent", BUILT_IN)
def test_a_built_in_agents_calls_are_what_the_sdk_declares(agent, kind, image_of, tmp_path):
    options = {"kind": agent, "reasoning_effort": "low"}
    trial = Trial(tmp_path, image_of("sdks"), MODELS[kind], options, BUILT_IN[agent], kind=kind)
    trial.assert_submitted()
    assert_the_sdk_accepts(trial)


def test_openais_sdk_reaches_anthropic_through_the_relay(image_of, tmp_path):
    turns = [Turn("I call.", "echo", {"word": "a"})]
    trial = Trial(
        tmp_path, image_of("sdks"), MODELS["anthropic"], ["python3", "-c", CHAT_CLIENT], turns, kind="anthropic"
    )
    trial.assert_submitted()
    assert_the_sdk_accepts(trial)


@pytest.mark.parametrize(("agent", "kind"), [("claude", "anthropic"), ("codex", "openai")])
def test_an_agent_works_on_its_makers_route(agent, kind, image_of, tmp_path):
    script = SCRIPTS[agent]
    trial = Trial(tmp_path, image_of(agent), MODELS[kind], script.argv, script.turns, kind=kind)
    trial.assert_submitted()
    assert trial.artifacts["candidate.patch"].endswith("-hello\n+hello world\n")
    assert_the_sdk_accepts(trial, beta=True)

    # Both prices are $1 a million tokens, and Anthropic's cache reads cost a tenth.
    cached = provider.CACHED_TOKENS * (0.1 if kind == "anthropic" else 1)
    tokens = provider.PROMPT_TOKENS - provider.CACHED_TOKENS + cached + provider.COMPLETION_TOKENS
    assert trial.result["usage"]["cost_usd"] == pytest.approx(len(script.turns) * tokens / 1e6)
    header = "x-api-key" if kind == "anthropic" else "authorization"
    assert all(exchange.headers[header].endswith(KEY) for exchange in trial.provider.exchanges)
