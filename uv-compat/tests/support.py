"""What the tests share besides fixtures."""

import importlib.util
import json
import os
import subprocess
from pathlib import Path

import pytest

from wire import package_digest

ROOT = Path(__file__).resolve().parents[2]
DEMO = ROOT / "fixtures/demo"
# Only a hang takes this long.
WAIT_S = 120
LIMITS = {"cpu": 1, "memory_mb": 128, "pids": 64, "timeout_s": 300, "storage_mb": 32}
ROOMY_LIMITS = {"cpu": 1, "memory_mb": 1536, "pids": 128, "timeout_s": 900, "storage_mb": 512}


def need(present, what):
    if not present:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"NOT TESTED: this needs {what}")


def need_module(name):
    need(importlib.util.find_spec(name), f"the {name} package, which the dev group installs on Python 3.12 and later")


def succeeds(*argv, **settings):
    try:
        return subprocess.run(argv, capture_output=True, timeout=WAIT_S, **settings).returncode == 0
    except FileNotFoundError:
        return False


def output(*argv, **settings):
    ran = subprocess.run(argv, capture_output=True, text=True, **{"input": "", "timeout": 1800, **settings})
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


def to_lines(values):
    return "".join(json.dumps(value) + "\n" for value in values)


def from_lines(text):
    return [json.loads(line) for line in text.split("\n") if line]


def request(model, cell_id, task, files=None, **fields):
    package = {"instruction.md": task, **(files or {})}
    sealed = {"cell_id": cell_id, "package_digest": package_digest(package), "package": package}
    return sealed | {"model_route": model.route, "limits": LIMITS} | fields


def verdict(line):
    return line["outcome"].get("cause", line["outcome"]["kind"])


def assert_demo_runs(*bridge, recording=DEMO / "recording.jsonl", **settings):
    """The demo's replay must reach the outcomes that were recorded."""
    requests = (DEMO / "requests.jsonl").read_text()
    replayed = from_lines(output(*bridge, "--replay", recording, input=requests, **settings))
    recorded = from_lines((DEMO / "recording.jsonl").read_text())
    assert "candidate" in map(verdict, replayed)
    assert {it["cell_id"]: it["outcome"] for it in replayed} == {it["cell_id"]: it["outcome"] for it in recorded}
