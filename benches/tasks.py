"""What a benchmark study pays: in money for long trials, and in time for an image's large repository."""

import json
from statistics import median

import cache
from harness import IMAGE, NOTHING, ROUNDS, Bench, Json, Rows, image_with, source_tree, task


def printing(kilobytes: int) -> str:
    """A command whose output is new each time."""
    return f"head -c {kilobytes * 740} /dev/urandom | base64"


def sealed_trial(bench: Bench, script: str, **options: float) -> tuple[Json, Json]:
    """The agent's options as the trial had them, which are `seal`'s but for `options`; and the result."""
    repository = bench.directory / "sealed"
    repository.mkdir(exist_ok=True)
    (repository / "a.py").write_text("a = 1\n")
    naming = ["--task", script, "--cell-id=long:a:w0", "--model", cache.MODEL, "--agent=repository"]
    [request] = bench.run(NOTHING, "seal", repository, *naming).results()
    request["agent"] |= options
    run = bench.run(bench.write([request]), "--image", IMAGE)
    return run.artifact("configuration.json")["agent"], next(run.results())


def share_of_the_uncached_price(bench: Bench, kilobytes: int) -> str:
    _, result = sealed_trial(bench, task(119, printing(kilobytes)), max_cost_usd=1000)
    usage = result["usage"]
    assert (result["outcome"]["kind"], usage["requests"]) == ("candidate", 120), result["outcome"]
    paid = usage["cost_usd"] * 1e6 - usage["completion_tokens"] * cache.COMPLETION_PRICE
    return f"{paid / (usage['prompt_tokens'] * cache.PROMPT_PRICE):.3f}"


def share_of_the_cap_spent(bench: Bench) -> str:
    """The conversation grows to 700 kB in 27 turns, and then by a line a turn until the money is gone."""
    command = f"echo >> /scratch/turns; [ $(wc -l < /scratch/turns) -gt 27 ] || {printing(25)}"
    agent, result = sealed_trial(bench, task(999, command), max_turns=1000)
    assert result["outcome"].get("detail", "").endswith("cost_limit"), result["outcome"]
    last_call = json.loads(result["artifacts"]["trajectory.json"])["responses"][-1]
    assert last_call["prompt_tokens"] * cache.BYTES_PER_TOKEN >= 700_000, last_call["prompt_tokens"]
    return f"{result['usage']['cost_usd'] / agent['max_cost_usd']:.0%} of ${agent['max_cost_usd']:g}"


def seconds_for_one_edit(bench: Bench, tree: dict[str, str], **fields: Json) -> float:
    """A whole process for each trial, so that nothing is known of the image beforehand."""
    request = bench.request(0, task(1, "echo edited >> pkg0/m0.py"), tree, {"kind": "repository"}) | fields
    times = []
    for _ in range(ROUNDS):
        run = bench.serve([request])
        assert run.artifact("candidate-index.json") == ["pkg0/m0.py"]
        times.append(run.seconds)
    return median(times)


def seconds_in_place(bench: Bench, files: int) -> float:
    with image_with(files) as image:
        return seconds_for_one_edit(bench, {}, environment={"image": image, "repository": "image"})


def rows(bench: Bench) -> Rows:
    yield ["What", "Measured", "Goal"]
    for kilobytes in (2, 16):
        name = f"120 turns from `seal`, {kilobytes} kB of output each: share of the uncached input price"
        yield [name, share_of_the_uncached_price(bench, kilobytes), "0.2"]
    yield ["A 700 kB conversation: spent before `cost_limit`", share_of_the_cap_spent(bench), "85%"]

    yield [
        "A trial with one edit, on a package of 10 files",
        f"{seconds_for_one_edit(bench, source_tree(10)):.2f} s",
        "",
    ]
    bare = seconds_in_place(bench, 10)
    yield ["The same in place, on 10 files in the image", f"{bare:.2f} s", ""]
    for files, goal in ((7_000, "0.3 s"), (70_000, "ten times that")):
        added = seconds_in_place(bench, files) - bare
        yield [f"What {files:,} files, {files // 100} MB, add to that", f"{added:.2f} s", goal]
