"""A scripted model on loopback. A task names its script, and each turn gets the script's next reply."""

import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COST = 0.001
KEY = "scripted-key-that-must-not-leak"
PROVIDER_ERROR = object()
CUT_CONNECTION = object()
NO_TOOL_CALL = {"role": "assistant", "content": "I would rather not."}


def call(name, **arguments):
    tool_call = {"id": "call-1", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return {"role": "assistant", "content": f"Calling {name}.", "tool_calls": [tool_call]}


def answer(source="x = 1\n"):
    return call("submit_output", source=source)


@dataclass
class Script:
    task: str
    replies: tuple
    calls: list = field(default_factory=list)
    called: threading.Event = field(default_factory=threading.Event)
    released: threading.Event = field(default_factory=threading.Event)

    def await_call(self):
        assert self.called.wait(120), f"the model never got {self.task!r}"


class Model(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, directory, name="test/scripted", provider_name="P"):
        super().__init__(("127.0.0.1", 0), Handler)
        self.scripts = []
        self.provider_name = provider_name
        self.route = {"endpoint": f"http://127.0.0.1:{self.server_port}/v1", "model": name, "provider": "p"}
        route = self.route | {"provider_name": provider_name, "max_prompt_price": 1, "max_completion_price": 1}
        route["api_key_env"] = "SCRIPTED_KEY"
        self.routes = directory / "routes.toml"
        self.routes.write_text("[[route]]\n" + "".join(f"{key} = {json.dumps(it)}\n" for key, it in route.items()))
        self.options = ["--routes", self.routes]
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def script(self, *replies, held=False):
        """A reply can be a function that gives one. A held script answers only once its `released` is set."""
        script = Script(f"Follow script #{len(self.scripts)}.", replies)
        if not held:
            script.released.set()
        self.scripts.append(script)
        return script

    def release_all(self):
        for script in self.scripts:
            script.released.set()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        text = self.rfile.read(int(self.headers["content-length"])).decode()
        body = json.loads(text)
        script = self.server.scripts[int(re.search(r"Follow script #(\d+)", text)[1])]
        script.calls.append(body)
        script.called.set()
        script.released.wait(600)
        reply = script.replies[sum(message["role"] == "assistant" for message in body["messages"])]
        if callable(reply):
            reply = reply()
        if reply is CUT_CONNECTION:
            return None
        if reply is PROVIDER_ERROR:
            return self.respond(503, {"error": {"code": 503, "message": "overloaded"}})
        choice = {"index": 0, "finish_reason": "tool_calls" if "tool_calls" in reply else "stop", "message": reply}
        usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15, "cost": COST}
        identity = {"id": "gen-1", "model": body["model"], "provider": self.server.provider_name}
        self.respond(200, identity | {"choices": [choice], "usage": usage})

    def respond(self, status, body):
        content = json.dumps(body).encode()
        try:
            self.send_response(status)
            self.send_header("content-length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)
        except ConnectionError:
            pass  # A cancelled trial does not wait.

    def log_message(self, *_):
        pass
