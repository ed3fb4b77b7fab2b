"""Many trials at once that mostly wait for their model, as live ones do."""

from harness import COMMANDS, Bench, Rows, source_tree, task

TRIALS = 256
CALLS = 30
LATENCY_S = 2


def seconds(bench: Bench, trials: int, calls: int) -> float:
    script = task(calls - 1, *COMMANDS, latency_ms=1000 * LATENCY_S)
    agent = {"kind": "repository", "max_turns": calls}
    # The least memory that a trial can ask for, so that all of them fit.
    requests = (bench.request(cell, script, source_tree(20, seed=cell), agent, 64) for cell in range(trials))
    return bench.serve(requests, "--jobs", trials).seconds


def rows(bench: Bench) -> Rows:
    yield ["Work", "Seconds", "The model's own", "Ratio", "Goal"]
    ours, own = seconds(bench, TRIALS, CALLS), CALLS * LATENCY_S
    work = f"{TRIALS} trials at once, {CALLS} calls of {LATENCY_S} s each"
    yield [work, f"{ours:.1f}", str(own), f"{ours / own:.2f}", "Under 1.5"]
