"""What every section needs: the provider, requests, and a measured run of the binary."""

import contextlib
import hashlib
import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import cache

ROOT = Path(__file__).parent.parent
BINARY = os.path.abspath(os.environ.get("BENCH_BINARY", ROOT / "target/release/pier-bridge"))
IMAGE = "pier-test-debian:1"
NOTHING = Path("/dev/null")
Json = dict[str, Any]
Rows = Iterator[list[str]]

ROUNDS = int(os.environ.get("BENCH_ROUNDS", "3"))
# What a model runs in a repository, in turn. None of them walks the whole tree.
COMMANDS = [
    "ls -la . pkg0 | head -n 40",
    "cat pkg0/m1.py",
    "grep -rn value_12 pkg0 | head -n 20",
    "sed -n 5,25p pkg0/m2.py",
    "find pkg0 -name '*.py' | sort | tail -n 5",
    "sed -i '1s/$/ edited/' pkg0/m3.py",
    "python3 -c 'import ast; print(len(ast.parse(open(\"pkg0/m3.py\").read()).body))'",
    "wc -l pkg0/m1*.py",
    "printf 'def test():\\n    pass\\n' >> pkg0/m4.py && tail -n 3 pkg0/m4.py",
    "echo step; ls /",
]
if "BENCH_COMMAND" in os.environ:
    COMMANDS = [os.environ["BENCH_COMMAND"]]


def task(turns: int = 0, *commands: str, latency_ms: int = 0, fail_once: bool = False) -> str:
    """The provider runs the commands in turn. With `fail_once`, it refuses the first try of the last call."""
    listed = "\0".join(commands or ["echo hello"]).encode().hex()
    return f"bench turns={turns} latency_ms={latency_ms} fail_once={fail_once:d} commands={listed}"


def source_tree(files: int, size: int = 2000, seed: int = 0) -> dict[str, str]:
    """Distinct files of code-like lines, 50 to a directory."""
    generator = random.Random(seed)
    lines = [f'value_{n} = call("{generator.getrandbits(64):016x}", {n})\n' for n in range(4096)]
    count = size // len(lines[-1])
    return {
        f"pkg{n // 50}/m{n}.py": f"# {seed} {n}\n" + "".join(generator.choices(lines, k=count)) for n in range(files)
    }


def succeed(*command: object) -> str:
    ran = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return ran.stdout.strip()


def write_tree(root: Path, tree: dict[str, str]) -> None:
    for path, text in tree.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)


@contextlib.contextmanager
def image_with(files: int, size: int = 10_000, *, committed: bool = False) -> Iterator[str]:
    """The test image with a source tree in /app. It is imported, since a build is slow on some storage drivers."""
    name = f"pier-bench-files:{files}"
    with tempfile.TemporaryDirectory() as directory:
        app, archive = Path(directory, "app"), Path(directory, "image.tar")
        write_tree(app, source_tree(files, size))
        if committed:
            git = ["git", "-C", app, "-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "gc.auto=0"]
            for step in (["init"], ["add", "--all"], ["commit", "--message=Start"]):
                succeed(*git, *step)
        container = succeed("docker", "create", IMAGE, "true")
        try:
            succeed("docker", "export", "--output", archive, container)
        finally:
            succeed("docker", "rm", container)
        succeed("tar", "--append", "--file", archive, "--owner=0", "--group=0", "-C", directory, "app")
        succeed("docker", "import", "--change", "WORKDIR /app", archive, name)
    try:
        yield name
    finally:
        succeed("docker", "image", "rm", name)


def reference(text: str) -> str:
    return "sha256:" + hashlib.sha256(text.encode()).hexdigest()


def route_table(name: dict[str, str], prompt_price: float, completion_price: float) -> str:
    route = name | {
        "provider_name": "Scripted",
        "max_prompt_price": prompt_price,
        "max_completion_price": completion_price,
    }
    return "[[route]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in route.items())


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
        self.routes = directory / "routes.toml"
        caching = self.route | {"endpoint": f"http://127.0.0.1:{self.port}/caching", "model": cache.MODEL}
        self.routes.write_text(
            route_table(self.route, 0.1, 0.1) + route_table(caching, cache.PROMPT_PRICE, cache.COMPLETION_PRICE)
        )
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
