"""Each interface at a tenth of a large input and at all of it. Ten times the work should take ten times as long."""

import json
import shutil
import sys
from collections.abc import Callable

from harness import IMAGE, NOTHING, ROOT, Bench, Rows, Run, source_tree, task, write_tree

REPOSITORY = {"kind": "repository"}
CLIENT = """
import json, sys, pier_bridge
for line in pier_bridge.run(map(json.loads, sys.stdin), sys.argv[1:]):
    print(json.dumps(line))
"""


def turns(bench: Bench, count: int) -> Run:
    return bench.serve([bench.request(0, task(count - 1, "seq 200"), {}, REPOSITORY | {"max_turns": count})])


def continued(bench: Bench, count: int) -> Run:
    request = bench.request(0, task(count - 1, "seq 200", fail_once=True), {}, REPOSITORY | {"max_turns": count})
    options = ["--output-dir", bench.directory / f"continued-{count}"]
    bench.run(bench.write([request]), "--image", IMAGE, *options).expect("infrastructure_failure")
    run = bench.serve([request], *options)
    assert run.artifact("result.json")["continued"]
    return run


def binary_patch(bench: Bench, kilobytes: int) -> Run:
    run = bench.serve([bench.request(0, task(1, f"head -c {kilobytes}000 /dev/urandom > blob"), {}, REPOSITORY)])
    assert "GIT binary patch" in next(run.results())["artifacts"]["candidate.patch"]
    return run


def files(bench: Bench, count: int) -> Run:
    return bench.serve([bench.request(0, task(1, "echo >> pkg0/m0.py"), source_tree(count), REPOSITORY)])


def client(bench: Bench, count: int) -> Run:
    lines = bench.write([bench.request(0, task(1, "echo >> pkg0/m0.py"), source_tree(count, 10_000), REPOSITORY)])
    return bench.run(lines, "--image", IMAGE, program=[sys.executable, "-B", "-c", CLIENT]).expect()


def rewritten(bench: Bench, kilobytes: int) -> Run:
    """Short lines that repeat, shuffled: the worst case for a diff. At full size the patch is over its limit."""
    text = "".join(f"{number % 1000:03}\n" for number in range(kilobytes * 250))
    request = bench.request(0, task(1, "shuf file -o file"), {"file": text}, REPOSITORY)
    return bench.run(bench.write([request]), "--image", IMAGE)


def artifacts(bench: Bench, kilobytes: int) -> Run:
    script = f"for i in {{1..24}}; do seq 9999999 | head -c {kilobytes * 1000 // 32} > $CODEX_HOME/$i; done; "
    script += f"for i in {{1..100}}; do seq 999999 | head -c {kilobytes * 1000 // 900} > $i; done"
    request = bench.request(0, "Write.", {}, {"kind": "command", "argv": ["bash", "-c", script]})
    return bench.serve([request], "--output-dir", bench.directory / f"artifacts-{kilobytes}")


def resume(bench: Bench, count: int) -> Run:
    """One real trial, stored again under each cell's name."""
    out = bench.directory / f"resume-{count}"
    request = bench.request(0, task(10), source_tree(20), REPOSITORY)
    stored = bench.serve([request], "--output-dir", out).output.read_text()
    for cell in range(1, count):
        (trial := out / f"bench-a-w{cell}").mkdir()
        shutil.copy(out / "bench-a-w0/cell.json", trial)
        (trial / "trial-result.json").write_text(stored.replace("bench:a:w0", f"bench:a:w{cell}"))
    run = bench.serve((request | {"cell_id": f"bench:a:w{cell}"} for cell in range(count)), "--output-dir", out)
    assert not (out / "bench-a-w1/attempts").exists()
    return run


def replay(bench: Bench, megabytes: int) -> Run:
    request = bench.request(0, task(19, "seq 2000"), source_tree(20), REPOSITORY)
    line = bench.serve([request]).output.read_text()
    recording = bench.directory / "recording.jsonl"
    with recording.open("w") as lines:
        lines.writelines(line.replace(":w0", f":w{cell}", 1) for cell in range(megabytes * 10**6 // len(line)))
    return bench.serve([request], "--replay", recording)


def seal(bench: Bench, count: int) -> Run:
    root = bench.directory / f"seal-{count}"
    write_tree(root, source_tree(count))
    run = bench.run(NOTHING, "seal", root, "--task=x", "--cell-id=a:b:w0", "--model=scripted", "--agent=repository")
    assert len(next(run.results())["package"]) == count + 1
    return run


def seal_tasks(bench: Bench, count: int) -> Run:
    root = bench.directory / f"tasks-{count}"
    for number in range(count):
        shutil.copytree(ROOT / "fixtures/tasks/separate-verifier", root / f"task-{number}")
    run = bench.run(NOTHING, "seal", root, "--model=scripted")
    assert sum(1 for _ in run.results()) == count
    return run


def check(bench: Bench, count: int) -> Run:
    request = bench.request(0, task(), source_tree(20), {})
    lines = bench.write(request | {"cell_id": f"bench:a:w{cell}"} for cell in range(count))
    return bench.run(lines, "check").expect("accepted")


def export(bench: Bench, count: int) -> Run:
    out = bench.directory / f"exported-{count}"
    run = bench.run(
        bench.write([bench.request(0, task(), source_tree(count), REPOSITORY)]), "export", out, "--image", IMAGE
    )
    assert sum(1 for _ in out.rglob("worktree/*/m*.py")) == count
    return run


def capture(bench: Bench, sessions: int) -> Run:
    out = bench.directory / f"sessions-{sessions}"
    request = bench.write([bench.request(0, task(), {}, REPOSITORY)])
    for program in ["bash"] + ["true"] * (sessions - 1):
        bench.run(NOTHING, "exec", request, "--image", IMAGE, "--output-dir", out, "--", program, "-c", ":").expect()
    run = bench.run(NOTHING, "capture", out / "bench-a-w0", "--agent", "bash")
    assert json.loads(run.output.read_text())["agent"]["name"] == "bash"
    return run


def report(bench: Bench, count: int) -> Run:
    """One real trial's files, under each cell's name and with a reward: four arms, five repeats."""
    out = bench.directory / f"report-{count}"
    bench.serve([bench.request(0, task(10), source_tree(20), REPOSITORY)], "--output-dir", out)
    real = (out / "bench-a-w0").rename(bench.directory / f"reported-{count}")
    digest = json.loads((real / "result.json").read_text())
    calls = [json.loads(line) for line in (out / "ledger.jsonl").read_text().splitlines()]
    with (out / "ledger.jsonl").open("w") as ledger:
        for cell in range(count):
            trial = out / f"t{cell // 20}-a{cell % 4}-w{cell // 4 % 5}"
            trial.mkdir()
            shutil.copy(real / "cell.json", trial)
            rewards = {"verifier_result": {"rewards": {"reward": cell % 3 // 2}}}
            (trial / "result.json").write_text(json.dumps(digest | rewards))
            for call in calls:
                print(json.dumps(call | {"trial": trial.name, "call": cell * len(calls) + call["call"]}), file=ledger)
    run = bench.run(NOTHING, "report", out, "--json")
    assert sum(arm["scored"] for arm in next(run.results())["arms"]) == count
    return run


WORK: list[tuple[str, Callable[[Bench, int], Run], int]] = [
    ("A trial of 1,000 turns", turns, 1000),
    ("Continuing it at turn 1,000", continued, 1000),
    ("A trial with a binary patch of 5 MB", binary_patch, 5000),
    ("A trial on 50,000 files, 100 MB", files, 50_000),
    ("A trial on 10,000 files, 100 MB, through the Python client", client, 10_000),
    ("A trial that shuffles an 8 MB file", rewritten, 7900),
    ("A trial with 32 MB of artifacts, stored", artifacts, 32_000),
    ("Resuming 10,000 stored trials", resume, 10_000),
    ("One trial replayed from a 1 GB file", replay, 1000),
    ("`seal` of 50,000 files, 100 MB", seal, 50_000),
    ("`seal` of 5,000 tasks", seal_tasks, 5000),
    ("`check` of 10,000 lines, 450 MB", check, 10_000),
    ("`export` of 50,000 files, 100 MB", export, 50_000),
    ("`capture` of the first of 30 sessions", capture, 30),
    ("`report` on 100,000 stored trials of 11 calls", report, 100_000),
]


def rows(bench: Bench) -> Rows:
    def describe(run: Run) -> str:
        return f"{run.seconds:.2f} s, {run.peak_mb:.0f} MB"

    yield ["Work", "A tenth of it", "All of it"]
    for name, work, size in WORK:
        yield [name, describe(work(bench, size // 10)), describe(work(bench, size))]
    for command in ("identity", "qualify"):
        yield [f"`{command}`", "", describe(bench.run(NOTHING, command))]
    request = bench.write([bench.request(0, task(), source_tree(20), REPOSITORY)])
    yield [
        "`exec` of `true`",
        "",
        describe(bench.run(NOTHING, "exec", request, "--image", IMAGE, "--", "true").expect()),
    ]
