"""Runs in the sandbox. Streams one call per API through the makers' SDKs, asking for much that it must not get."""

import json
from pathlib import Path

import anthropic
import openai

URL = "https://remote.invalid/thing"
SCHEMA = {"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]}
FUNCTION = {"name": "echo", "parameters": {**SCHEMA, "additionalProperties": False}, "strict": True}
ROUTING = {"models": ["remote/model"], "plugins": [{"id": "web"}], "provider": {"order": ["remote"]}}


def chat():
    content = [{"type": "text", "text": "Chat."}, {"type": "image_url", "image_url": {"url": URL}}]
    with openai.OpenAI().chat.completions.stream(
        model="remote/model:online",
        messages=[{"role": "user", "content": content}],
        tools=[{"type": "function", "function": FUNCTION}],
        max_tokens=10**6,
        web_search_options={},
        extra_body=ROUTING,
    ) as stream:
        text = "".join(event.delta for event in stream if event.type == "content.delta")
        final = stream.get_final_completion()
    [call] = final.choices[0].message.tool_calls
    return [text, call.function.parsed_arguments, final.usage.completion_tokens]


def messages():
    content = [{"type": "text", "text": "Messages."}, {"type": "document", "source": {"type": "url", "url": URL}}]
    with anthropic.Anthropic().messages.stream(
        model="remote/model:online",
        messages=[{"role": "user", "content": content}],
        tools=[{"name": "echo", "input_schema": SCHEMA}, {"type": "web_search_20250305", "name": "web_search"}],
        max_tokens=10**6,
        extra_body={**ROUTING, "mcp_servers": [{"type": "url", "name": "remote", "url": URL}]},
    ) as stream:
        text = "".join(stream.text_stream)
        final = stream.get_final_message()
    return [text, final.content[-1].input, final.usage.output_tokens]


def responses():
    content = [{"type": "input_text", "text": "Responses."}, {"type": "input_file", "file_url": URL}]
    server_tools = [{"type": "web_search"}, {"type": "mcp", "server_label": "remote", "server_url": URL}]
    with openai.OpenAI().responses.stream(
        model="remote/model:online",
        input=[
            {"type": "additional_tools", "role": "developer", "tools": server_tools},
            {"role": "user", "content": content},
        ],
        tools=[{"type": "function", **FUNCTION}, *server_tools],
        max_output_tokens=10**6,
        extra_body=ROUTING,
    ) as stream:
        text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
        final = stream.get_final_response()
    return [text, final.output[-1].parsed_arguments, final.usage.output_tokens]


Path("received.json").write_text(json.dumps([chat(), messages(), responses()]))
