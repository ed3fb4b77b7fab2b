"""A scripted provider on loopback. It answers as OpenRouter, OpenAI or Anthropic does, and never streams."""

import json
import threading
from dataclasses import dataclass
from decimal import Decimal
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

NAME = "Scripted"
PROMPT_TOKENS, CACHED_TOKENS, COMPLETION_TOKENS = 100, 60, 7
COST = Decimal("0.0011")


@dataclass(frozen=True)
class Turn:
    """What the model says, and the tool that it calls. Text for `arguments` makes it a free-form tool."""

    text: str
    tool: str | None = None
    arguments: dict | str | None = None

    @property
    def thought(self):
        return f"Thinking before: {self.text}"


@dataclass(frozen=True)
class Exchange:
    path: str
    headers: Message
    request: dict
    reply: dict


# Agents also ask for titles and summaries. Such a request offers no tools.
ASIDE = Turn("An aside.")


def chat(turn, number):
    details = [{"type": "reasoning.text", "text": turn.thought, "signature": f"signature-{number}", "index": 0}]
    message = {"role": "assistant", "content": turn.text, "reasoning": turn.thought, "reasoning_details": details}
    if turn.tool:
        function = {"name": turn.tool, "arguments": json.dumps(turn.arguments)}
        message["tool_calls"] = [{"id": f"call_{number}", "type": "function", "index": 0, "function": function}]
    return {
        "object": "chat.completion",
        "created": 1,
        "system_fingerprint": None,
        "provider": NAME,
        "choices": [{"index": 0, "message": message, "finish_reason": "tool_calls" if turn.tool else "stop"}],
        "usage": {
            "prompt_tokens": PROMPT_TOKENS,
            "prompt_tokens_details": {"cached_tokens": CACHED_TOKENS},
            "completion_tokens": COMPLETION_TOKENS,
            "total_tokens": PROMPT_TOKENS + COMPLETION_TOKENS,
        },
    }


def messages(turn, number):
    content = [
        {"type": "thinking", "thinking": turn.thought, "signature": f"signature-{number}"},
        {"type": "text", "text": turn.text, "citations": None},
    ]
    if turn.tool:
        call = {"id": f"call_{number}", "name": turn.tool, "input": turn.arguments, "caller": {"type": "direct"}}
        content.append({"type": "tool_use", **call})
    return {
        "type": "message",
        "role": "assistant",
        "provider": NAME,
        "content": content,
        "stop_reason": "tool_use" if turn.tool else "end_turn",
        "stop_sequence": None,
        "usage": {
            "input_tokens": PROMPT_TOKENS - CACHED_TOKENS,
            "cache_read_input_tokens": CACHED_TOKENS,
            "cache_creation_input_tokens": None,
            "output_tokens": COMPLETION_TOKENS,
        },
    }


def responses(turn, number):
    summary = [{"type": "summary_text", "text": turn.thought}]
    content = [{"type": "output_text", "text": turn.text, "annotations": []}]
    output = [
        {"type": "reasoning", "id": f"rs_{number}", "summary": summary, "encrypted_content": f"signature-{number}"},
        {"type": "message", "id": f"msg_{number}", "role": "assistant", "status": "completed", "content": content},
    ]
    call = {"id": f"fc_{number}", "call_id": f"call_{number}", "name": turn.tool, "status": "completed"}
    if isinstance(turn.arguments, str):
        output.append({"type": "custom_tool_call", "input": turn.arguments, **call})
    elif turn.tool:
        output.append({"type": "function_call", "arguments": json.dumps(turn.arguments), **call})
    endpoints = {"total": 1, "available": [{"provider": NAME, "selected": True}]}
    return {
        "object": "response",
        "created_at": 1,
        "status": "completed",
        "error": None,
        "output": output,
        "tools": [],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "openrouter_metadata": {"endpoints": endpoints},
        "usage": {
            "input_tokens": PROMPT_TOKENS,
            "input_tokens_details": {"cached_tokens": CACHED_TOKENS, "cache_write_tokens": 0},
            "output_tokens": COMPLETION_TOKENS,
            "output_tokens_details": {"reasoning_tokens": 2},
            "total_tokens": PROMPT_TOKENS + COMPLETION_TOKENS,
        },
    }


SHAPES = {"/v1/chat/completions": chat, "/v1/messages": messages, "/v1/responses": responses}


def as_its_maker(body):
    """Without what OpenRouter adds, and with the model's dated name."""
    for choice in body.get("choices", []):
        del choice["message"]["reasoning"], choice["message"]["reasoning_details"]
    own = {key: value for key, value in body.items() if key not in ("provider", "openrouter_metadata")}
    return own | {"model": f"{body['model']}-20270101"}


def offered_tools(request):
    """The tools of a request, wherever its API lets them sit."""
    holders = [request, *request.get("input", [])]
    tools = [tool for holder in holders for tool in holder.get("tools", [])]
    return [inner for tool in tools for inner in tool.get("tools", [tool])]


def assert_pinned(request, model):
    """The request keeps to the route and to a token cap, and gives the provider no way to the web."""
    assert (request["model"], request["provider"]["only"]) == (model, ["scripted"])
    assert not any(plugin["enabled"] for plugin in request["plugins"])
    assert (request.get("max_tokens") or request["max_output_tokens"]) <= 128_000
    assert not {"stream", "models", "fallbacks", "mcp_servers", "web_search_options"} & request.keys()
    assert {tool.get("type", "custom") for tool in offered_tools(request)} <= {"function", "custom"}


class Provider(ThreadingHTTPServer):
    """Plays `turns` in order, and keeps every request with its headers and its reply."""

    def __init__(self, turns, kind="openrouter"):
        super().__init__(("127.0.0.1", 0), Handler)
        self.unplayed = list(turns)
        self.kind = kind
        self.requests = []
        self.exchanges = []
        self.lock = threading.Lock()
        self.endpoint = f"http://127.0.0.1:{self.server_port}/v1"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def answer(self, path, headers, request):
        with self.lock:
            self.requests.append(request)
            number = len(self.requests)
            turn = self.unplayed.pop(0) if self.unplayed and offered_tools(request) else ASIDE
        body = {"id": f"gen-{number}", "model": request["model"], **SHAPES[path](turn, number)}
        if self.kind == "openrouter":
            body["usage"] |= {"cost": float(COST), "is_byok": False}
        else:
            body = as_its_maker(body)
        self.exchanges.append(Exchange(path, headers, request, body))
        return body


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        body = b"\n  \n" + json.dumps(self.server.answer(self.path, self.headers, request)).encode()
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass
