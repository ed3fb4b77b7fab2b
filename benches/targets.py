"""The figures that have a stated goal."""

import json
import subprocess
import sys
import time
from statistics import median

import floor
from harness import BINARY, IMAGE, ROOT, Bench, Rows, source_tree, task

# Prints the median milliseconds of a 100 kB call to the port in its argument.
CALLER = """
import json, socket, statistics, sys, time
messages = [{"role": "user", "content": "%s"}] + [{"role": "user", "content": f"{n} " + "x" * 2000} for n in range(50)]
body = json.dumps({"messages": messages}).encode()
head = b"POST /v1/chat/completions HTTP/1.1\\r\\nHost: h\\r\\nContent-Length: %%d\\r\\n\\r\\n"
request = head %% len(body) + body
times = []
for _ in range(200):
    started = time.perf_counter()
    with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as connection:
        connection.sendall(request)
        reply = connection.recv(65536)
        while not reply.endswith(b"}}"):
            reply += connection.recv(65536)
    times.append(time.perf_counter() - started)
print(statistics.median(times) * 1000)
"""


def start_up_ms() -> float:
    def once() -> float:
        started = time.perf_counter()
        subprocess.run([BINARY], stdin=subprocess.DEVNULL, check=True)
        return (time.perf_counter() - started) * 1000

    return median(once() for _ in range(100))


def lone_trial_seconds(bench: Bench) -> float:
    """From a line in to its line out, on an idle bridge, so that nothing overlaps."""
    command = [BINARY, "--routes", str(bench.routes), "--image", IMAGE]
    times = []
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as bridge:
        assert bridge.stdin
        assert bridge.stdout
        for cell in range(21):
            line = json.dumps(bench.request(cell, task(), source_tree(20, seed=cell), {"kind": "repository"}))
            started = time.perf_counter()
            print(line, file=bridge.stdin, flush=True)
            assert json.loads(bridge.stdout.readline())["outcome"]["kind"] == "candidate"
            times.append(time.perf_counter() - started)
    return median(times)


def command_overhead_ms(bench: Bench) -> float:
    """A whole turn, model call included, less the same command run by a loop inside the sandbox."""
    agent = {"kind": "repository", "max_turns": 301, "max_conversation_bytes": 8192}
    turns, loop = (
        bench.serve([bench.request(0, script, {}, agent)]).artifact("result.json")["timings"]["agent_s"]
        for script in (task(300, "true"), task(1, "for i in {1..300}; do bash -c true; done"))
    )
    return float(turns - loop) / 300 * 1000


def relay_overhead_ms(bench: Bench) -> float:
    caller = CALLER % task()
    direct = float(subprocess.check_output([sys.executable, "-c", caller, str(bench.port)]))
    agent = {"kind": "command", "argv": ["sh", "-c", 'port=${OPENAI_BASE_URL##*:}; python3 call.py "${port%/v1}" > ms']}
    result = next(bench.serve([bench.request(0, "Call.", {"call.py": caller}, agent)]).results())
    assert result["usage"]["requests"] == 200
    return float(result["artifacts"]["candidate_files/ms"]) - direct


def in_flight(bench: Bench, idle_mb: float) -> Rows:
    # With 2 s a call, this many turns keep a trial alive until the engine has started 200.
    agent = {"kind": "repository", "max_turns": 30}
    requests = (bench.request(n, task(24, latency_ms=2000), source_tree(20, seed=n), agent, 64) for n in range(1000))
    run = bench.serve(requests, "--jobs", 200)
    yield ["200 in flight, 2 s a call: peak memory per trial", f"{(run.peak_mb - idle_mb) / 200:.2f} MB", "0.5 MB"]
    fifths = [[it for it in run.samples if int(5 * it[0] / run.seconds) == fifth] for fifth in range(5)]
    peaks = [f"{max(it[1] for it in part):.0f} MB, {max(it[2] for it in part)}" for part in fifths]
    yield ["Peak memory and descriptors in each fifth of those 1,000", "; ".join(peaks), "flat"]


def rows(bench: Bench) -> Rows:
    yield ["What", "Measured", "Goal"]
    yield ["Start-up and exit", f"{start_up_ms():.1f} ms", "10 ms"]
    demo = bench.run(ROOT / "fixtures/demo/requests.jsonl", "--replay", ROOT / "fixtures/demo/recording.jsonl").expect()
    yield ["The demo", f"{demo.peak_mb:.1f} MB, {demo.seconds:.2f} s", "20 MB"]
    lone, bare = lone_trial_seconds(bench), floor.seconds_per_sandbox(source_tree(20), 20)
    yield ["A lone trial against the engine's floor", f"{lone:.3f} s / {bare:.3f} s = {lone / bare:.2f}", "1.5"]
    yield ["A turn, beyond its command", f"{command_overhead_ms(bench):.2f} ms", "3 ms"]
    yield ["The relay, on a 100 kB call", f"{relay_overhead_ms(bench):.2f} ms", "2 ms"]
    client = subprocess.check_output([sys.executable, "-B", ROOT / "uv-compat/benches/client_overhead.py"], text=True)
    yield ["The Python client", client.strip(), "1 ms"]

    edit = task(1, "echo '# edited' >> pkg0/m0.py")
    lines = bench.write([bench.request(0, edit, source_tree(10_000, 10_000), {"kind": "repository"})])
    checked = bench.run(lines, "check").expect("accepted")
    yield ["`check` on 10,000 files, 100 MB", f"{lines.stat().st_size / 1e6 / checked.seconds:.0f} MB/s", "200 MB/s"]
    run = bench.run(lines, "--image", IMAGE).expect()
    yield ["A trial on them, with one edit", f"{run.seconds:.2f} s, {run.peak_mb:.0f} MB", "5 s, 400 MB"]
    yield from in_flight(bench, demo.peak_mb)
