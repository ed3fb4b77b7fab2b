"""Drives the real binary as a user does: `seal`, serve, `--replay`, `exec` and `capture`."""

import json
import os
import subprocess
from pathlib import Path

import provider

BINARY = os.environ.get("PIER_BRIDGE", Path(__file__).parents[2] / "target/debug/pier-bridge")
KEY = "scripted-key-5f1d0c9a7e3b"
TASK = "Make greeting.txt greet the world."
ROUTE = """[[route]]
kind = "{kind}"
endpoint = "{endpoint}"
model = "{model}"
provider = "scripted"
provider_name = "{name}"
max_prompt_price = 1
max_completion_price = 1
api_key_env = "SCRIPTED_KEY"
"""


class Trial:
    """One agent's run on a one-file repository, against a provider that plays `turns`.

    `agent` is a command's argv, or the options of a built-in agent.
    """

    def __init__(self, directory, image, model, agent, turns, files=None, kind="openrouter"):
        self.directory = directory
        self.stored = directory / "out/greet-a-w0"
        self.options = ["--routes", "routes.toml", "--image", image]
        (directory / "repository").mkdir()
        for name, text in {"greeting.txt": "hello\n", **(files or {})}.items():
            (directory / "repository" / name).write_text(text)
        with provider.Provider(turns, kind) as self.provider:
            route = ROUTE.format(kind=kind, endpoint=self.provider.endpoint, model=model, name=provider.NAME)
            (directory / "routes.toml").write_text(route)
            cell = ["--cell-id", "greet:a:w0", "--model", model, "--provider", "scripted", "--timeout-s", "180"]
            command = ["--", *agent] if isinstance(agent, list) else []
            self.request = self.run("seal", "repository", "--task", TASK, *cell, *self.options, *command).stdout
            if not command:
                self.request = json.dumps(json.loads(self.request) | {"agent": agent})
            self.line = self.serve("--output-dir", "out")
        self.result = json.loads(self.line)
        assert "artifacts" in self.result, self.result
        self.artifacts = self.result["artifacts"]

    def run(self, *arguments, stdin=""):
        env = {**os.environ, "SCRIPTED_KEY": KEY}
        command = [BINARY, *arguments]
        return subprocess.run(
            command, input=stdin, cwd=self.directory, env=env, capture_output=True, text=True, timeout=600
        )

    def serve(self, *options):
        served = self.run(*self.options, *options, stdin=self.request)
        assert served.stdout, served.stderr
        return served.stdout

    def replay(self):
        (self.directory / "recording.jsonl").write_text(self.line)
        return json.loads(self.serve("--replay", "recording.jsonl"))

    def add_session(self, *argv):
        (self.directory / "request.json").write_text(self.request)
        ran = self.run("exec", "request.json", *self.options, "--output-dir", "out", "--", *argv)
        assert ran.returncode == 0, ran.stderr

    def json(self, artifact):
        return json.loads(self.artifacts[artifact])

    def logs(self, pattern):
        """The texts of the session's files that match, as kept in the output directory."""
        session = self.json("result.json").get("session")
        return [path.read_text() for path in self.stored.glob(f"agent/exec/{session}/{pattern}")]

    def removed(self):
        events = self.json("trajectory.json")["events"]
        return {event["detail"] for event in events if event["kind"] == "removed_from_request"}

    def assert_submitted(self):
        assert self.result["outcome"]["kind"] == "candidate", (self.result["outcome"], self.logs("*.txt"))
