"""One graded task of each verifier kind, solved by its oracle, beside Pier."""

import asyncio
import os
import shutil
import time
from pathlib import Path
from statistics import median

from harness import NOTHING, ROOT, ROUNDS, Bench, Rows, succeed

TASKS = ROOT / "fixtures/tasks"
TASK_IMAGE = "pier-test-median:1"
os.environ |= {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}


def prebuilt(bench: Bench, kind: str) -> Path:
    """The task, naming an image that exists, so that neither contender's time is a build's."""
    task = shutil.copytree(TASKS / f"{kind}-verifier", bench.directory / f"bench-{kind}")
    text = (task / "task.toml").read_text()
    if "docker_image" not in text:
        (task / "task.toml").write_text(text.replace("[environment]", f'[environment]\ndocker_image = "{TASK_IMAGE}"'))
    return task


def ours(bench: Bench, task: Path) -> float:
    """Two whole processes: `seal`, and then the trial."""
    sealed = bench.run(NOTHING, "seal", task, "--agent", "oracle")
    run = bench.run(bench.write(list(sealed.results()))).expect()
    assert run.artifact("reward.json")["reward"] == 1
    return sealed.seconds + run.seconds


async def pier(bench: Bench, task: Path) -> float:
    """Imports do not count."""
    from pier.models.trial.config import TrialConfig
    from pier.trial.trial import Trial

    config = {
        "task": {"path": str(task)},
        "trial_name": task.name,
        "trials_dir": str(bench.directory / f"pier-{time.time_ns()}"),
        "agent": {"name": "oracle"},
        # Pier would delete the task's image.
        "environment": {"delete": False},
    }
    started = time.perf_counter()
    result = await (await Trial.create(TrialConfig.model_validate(config))).run()
    assert result.exception_info is None, result.exception_info
    assert result.model_dump()["verifier_result"]["rewards"]["reward"] == 1
    return time.perf_counter() - started


def rows(bench: Bench) -> Rows:
    context = TASKS / "separate-verifier/environment"
    succeed("docker", "build", "--network=none", "--tag", TASK_IMAGE, context)
    yield ["Seconds for one graded task", "pier-bridge", "datacurve-pier", "Ratio", "Goal"]
    for kind in ("shared", "separate"):
        task = prebuilt(bench, kind)
        our = median(ours(bench, task) for _ in range(ROUNDS))
        # The first run fills Docker's build cache for the verifier's image.
        their = min(asyncio.run(pier(bench, task)) for _ in range(min(ROUNDS, 2)))
        yield [f"A {kind} verifier", f"{our:.2f}", f"{their:.1f}", f"{their / our:.0f}x", "40x"]
