"""What every section needs: the provider, requests, and a measured run of the binary."""

import hashlib
import json
import os
import random
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

ROOT = Path(__file__).parent.parent
BINARY = str(ROOT / "target/release/pier-bridge")
IMAGE = "pier-test-debian:1"
Json = dict[str, Any]
Rows = Iterator[list[str]]


def task(turns: int = 0, command: str = "echo hello", latency_ms: int = 0) -> str:
    return f"bench turns={turns} latency_ms={latency_ms} command={command.encode().hex()}"


def source_tree(files: int, size: int = 2000, seed: int = 0) -> dict[str, str]:
    """Distinct files of code-like lines, 50 to a directory."""
    generator = random.Random(seed)
    lines = [f'    value_{n} = call("{generator.getrandbits(64):016x}", {n})\n' for n in range(4096)]
    count = size // len(lines[-1])
    return {
        f"pkg{n // 50}/m{n}.py": f"# {seed} {n}\n" + "".join(generator.choices(lines, k=count)) for n in range(files)
    }


def reference(text: str) -> str:
    return "sha256:" + hashlib.sha256(text.encode()).hexdigest()


@dataclass
class Run:
    seconds: float
    peak_mb: float
    output: Path
    # Seconds since the start, resident MB and open descriptors, a few times a second.
    samples: list[tuple[float, float, int]]

    def results(self) -> Iterator[Json]:
        with self.output.open() as lines:
            yield from map(json.loads, lines)

    def expect(self, kind: str = "candidate") -> Self:
        outcomes = [result["outcome"] for result in self.results()]
        assert {outcome["kind"] for outcome in outcomes} == {kind}, [it for it in outcomes if it["kind"] != kind][:3]
        return self

    def artifact(self, name: str) -> Any:
        return json.loads(next(self.results())["artifacts"][name])


class Bench:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.provider = subprocess.Popen([sys.executable, "-B", ROOT / "benches/provider.py"], stdout=subprocess.PIPE)
        assert self.provider.stdout
        self.port = int(self.provider.stdout.readline())
        self.route = {"endpoint": f"http://127.0.0.1:{self.port}/v1", "model": "scripted", "provider": "scripted"}
        route = self.route | {"provider_name": "Scripted", "max_prompt_price": 0.1, "max_completion_price": 0.1}
        self.routes = directory / "routes.toml"
        self.routes.write_text("[[route]]\n" + "".join(f"{key} = {json.dumps(it)}\n" for key, it in route.items()))
        os.environ["OPENROUTER_API_KEY"] = "not-a-key-for-the-scripted-provider"
        # For the Python client.
        os.environ["PYTHONPATH"] = str(ROOT / "uv-compat/src")
        os.environ["PATH"] = f"{Path(BINARY).parent}:{os.environ['PATH']}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.provider.kill()

    def request(self, cell: int, instruction: str, tree: dict[str, str], agent: Json, memory_mb: int = 1536) -> Json:
        package = {"instruction.md": instruction} | {f"workspace/{path}": text for path, text in tree.items()}
        pairs = [[path, reference(text)] for path, text in sorted(package.items())]
        return {
            "cell_id": f"bench:a:w{cell}",
            "package_digest": reference(json.dumps(pairs, separators=(",", ":"))),
            "model_route": self.route,
            "limits": {"cpu": 1, "memory_mb": memory_mb, "pids": 128, "timeout_s": 900, "storage_mb": memory_mb // 3},
            "agent": agent,
            "package": package,
        }

    def write(self, requests: Iterable[Json]) -> Path:
        path = self.directory / "requests.jsonl"
        with path.open("w") as lines:
            lines.writelines(json.dumps(request) + "\n" for request in requests)
        return path

    def run(self, stdin: Path, *arguments: object, program: Sequence[str] = (BINARY,)) -> Run:
        """From before the process starts until it has exited. GNU time gives a peak that leaves out this process."""
        output, peak = self.directory / "output", self.directory / "peak"
        command = ["time", "-qf%M", "-o", peak, *program, "--routes", self.routes, *arguments]
        samples: list[tuple[float, float, int]] = []
        with stdin.open() as source, output.open("w") as sink:
            started = time.perf_counter()
            process = subprocess.Popen(list(map(str, command)), stdin=source, stdout=sink, stderr=subprocess.DEVNULL)
            threading.Thread(target=sample, args=(process.pid, samples), daemon=True).start()
            process.wait()
            return Run(time.perf_counter() - started, int(peak.read_text()) / 1024, output, samples)

    def serve(self, requests: Iterable[Json], *arguments: object) -> Run:
        return self.run(self.write(requests), "--image", IMAGE, *arguments).expect()


def sample(parent: int, samples: list[tuple[float, float, int]]) -> None:
    started = time.perf_counter()
    try:
        while True:
            time.sleep(0.25)
            process = Path("/proc", Path(f"/proc/{parent}/task/{parent}/children").read_text().split()[0])
            resident_mb = int((process / "statm").read_text().split()[1]) / 256
            samples.append((time.perf_counter() - started, resident_mb, len(os.listdir(process / "fd"))))
    except (OSError, IndexError):
        return
