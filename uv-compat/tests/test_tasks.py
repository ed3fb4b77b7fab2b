"""Published task formats, from `seal` to `report`, beside the tools that define them."""

import asyncio
import json
import os
import pty
import shutil
import subprocess
import uuid

import pytest

import pier_bridge
from scripted import COST, call
from support import ROOT, WAIT_S, from_lines, need, need_module, output, succeeds, to_lines, verdict

TASKS = ROOT / "fixtures/tasks"
KINDS = ["shared-verifier", "separate-verifier"]
WRONG_SOLUTION = "#!/bin/bash\necho 'median = min' >> stats.py\ngit commit -qam 'Not the median'\n"
# By arm: the agent, and the reward that it must get.
ARMS = {"oracle": ("oracle", 1), "nop": ("nop", 0), "wrong": ("oracle", 0)}
SUBMIT = call("submit_output", summary="Done.")


def bridge(*arguments, **settings):
    return output(pier_bridge.binary(), *arguments, **settings)


def rewards(line):
    assert "reward.json" in line.get("artifacts", {}), line["outcome"]
    return json.loads(line["artifacts"]["reward.json"])


@pytest.fixture(scope="module")
def task_sets(debian_image, tmp_path_factory):
    """By arm. The wrong arm's tasks have a wrong solution."""
    output("docker", "build", "--quiet", "--tag", "pier-test-median:1", TASKS / "separate-verifier/environment")
    wrong = shutil.copytree(TASKS, tmp_path_factory.mktemp("wrong") / "tasks")
    for kind in KINDS:
        (wrong / kind / "solution/solve.sh").write_text(WRONG_SOLUTION)
    return {"oracle": TASKS, "nop": TASKS, "wrong": wrong}


@pytest.fixture(scope="module")
def study(task_sets, tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs") / "study"
    requests = "".join(
        bridge("seal", task_sets[arm], "--build", "--agent", agent, "--arm", arm) for arm, (agent, _) in ARMS.items()
    )
    results = bridge("--output-dir", directory, input=requests)
    return directory, {line["cell_id"]: line for line in from_lines(results)}


def rewards_in_pier(task, agent, directory):
    need_module("pier")
    need(succeeds("docker", "compose", "version"), "Docker Compose v2 or later, as `docker compose`")
    from pier.models.trial.config import TrialConfig
    from pier.trial.trial import Trial

    name = f"graded{uuid.uuid4().hex[:8]}"
    config = {"task": {"path": task}, "trial_name": name, "trials_dir": directory, "agent": {"name": agent}}

    async def run():
        # Pier would delete the task's image.
        trial = await Trial.create(TrialConfig.model_validate(config | {"environment": {"delete": False}}))
        return await trial.run()

    try:
        result = asyncio.run(asyncio.wait_for(run(), 5 * WAIT_S))
    finally:
        for built in output("docker", "images", "--format", "{{.Repository}}", f"{name}*").split():
            succeeds("docker", "image", "rm", built)
    assert result.exception_info is None
    return result.verifier_result.rewards


@pytest.mark.parametrize("arm", ARMS)
@pytest.mark.parametrize("kind", KINDS)
def test_the_rewards_agree_with_piers(task_sets, study, tmp_path, kind, arm):
    _, lines = study
    agent, expected = ARMS[arm]
    ours = rewards(lines[f"{kind}:{arm}:w0"])
    assert ours["reward"] == expected
    assert ours == rewards_in_pier(task_sets[arm] / kind, agent, tmp_path)


def test_the_report_is_the_same_from_the_directory_and_from_its_lines(study):
    directory, lines = study
    report = json.loads(bridge("report", directory, "--json"))
    assert report == json.loads(bridge("report", "/dev/stdin", "--json", input=to_lines(lines.values())))
    found = {arm["arm"]: (arm["scored"], arm["mean_reward"]) for arm in report["arms"]}
    assert found == {arm: (2, reward) for arm, (_, reward) in ARMS.items()}


def test_rewards_reach_harbors_viewer(study):
    need_module("harbor")
    from fastapi.testclient import TestClient
    from harbor.viewer.server import create_app

    directory, _ = study
    viewer = TestClient(create_app(directory.parent))
    expected = {(kind, arm): reward for kind in KINDS for arm, (_, reward) in ARMS.items()}
    trials = viewer.get("/api/jobs/study/trials").json()["items"]
    assert {(trial["task_name"], trial["source"]): trial["reward"] for trial in trials} == expected
    tasks = viewer.get("/api/jobs/study/tasks").json()["items"]
    assert {(task["task_name"], task["source"]): task["avg_reward"] for task in tasks} == expected
    [job] = viewer.get("/api/jobs").json()["items"]
    assert {arm: it["metrics"] for arm, it in job["evals"].items()} == {
        arm: [{"mean": reward}] for arm, (_, reward) in ARMS.items()
    }


# As in SWE-bench's images: an editable install that points at /testbed, a built file there that git ignores, and a
# Python that only /root/.bashrc activates.
SWE_BENCH_IMAGE = r"""
FROM pier-test-debian:1
WORKDIR /testbed
RUN mkdir -p src/shapes tests \
 && echo 'from ._built import UNIT\ndef area(w, h):\n    return UNIT * (w + h)' > src/shapes/__init__.py \
 && echo 'import shapes\nassert shapes.area(2, 3) == 6\nprint("passed in", shapes.__file__)' > tests/test_area.py \
 && echo '_built.py\n__pycache__' > .gitignore && echo 'UNIT = 1' > src/shapes/_built.py \
 && git init -q && git add -A && git -c user.name=a -c user.email=a@example.com commit -qm Start \
 && echo 'Changed while the image was set up.' > NOTES \
 && python3 -m venv --without-pip /opt/testbed \
 && echo /testbed/src > "$(echo /opt/testbed/lib/*/site-packages)/__editable__.shapes.pth" \
 && echo '. /opt/testbed/bin/activate' > /root/.bashrc
"""


@pytest.fixture
def swe_bench_image(debian_image):
    name = "pier-test-swe-bench:1"
    output("docker", "build", "--quiet", "--tag", name, "-", input=SWE_BENCH_IMAGE)
    return name


def test_a_swe_bench_row_is_solved_in_place_and_its_grader_loads_the_prediction(swe_bench_image, model, tmp_path):
    run_tests = call("run_command", command="python tests/test_area.py")
    fix = call("replace_in_file", path="src/shapes/__init__.py", old="w + h", new="w * h")
    script = model.script(run_tests, fix, run_tests, SUBMIT)
    row = {"instance_id": "org__shapes-1", "problem_statement": script.task, "image": swe_bench_image}
    (tmp_path / "rows.jsonl").write_text(to_lines([row | {"patch": "the gold patch"}]))
    requests = bridge("seal", tmp_path / "rows.jsonl", "--model", "test/scripted", "--arm", "a", *model.options)
    [line] = from_lines(bridge("--output-dir", tmp_path / "out", *model.options, input=requests))

    assert verdict(line) == "candidate"
    before, _, after = (message["content"] for message in script.calls[-1]["messages"] if message["role"] == "tool")
    assert "AssertionError" in before
    assert "passed in /testbed/src/shapes/__init__.py" in after
    assert "the gold patch" not in json.dumps(script.calls)

    need_module("swebench")
    from swebench.harness.utils import get_predictions_from_file

    (tmp_path / "predictions.jsonl").write_text(bridge("report", tmp_path / "out", "--predictions"))
    [prediction] = get_predictions_from_file(str(tmp_path / "predictions.jsonl"), "unused", "test")
    assert (prediction["instance_id"], prediction["model_name_or_path"]) == ("org__shapes-1", "a")
    grade = ["bash", "-c", "git apply --numstat --apply && /opt/testbed/bin/python tests/test_area.py"]
    fresh = ["docker", "run", "--rm", "--interactive", "--network", "none", swe_bench_image]
    graded = output(*fresh, *grade, input=prediction["model_patch"])
    assert graded == "1\t1\tsrc/shapes/__init__.py\npassed in /testbed/src/shapes/__init__.py\n"


def on_a_terminal(*arguments):
    ours, theirs = pty.openpty()
    try:
        # Far less than a terminal's buffer holds, so nobody needs to read meanwhile.
        subprocess.run([pier_bridge.binary(), *arguments], stdout=theirs, check=True, timeout=WAIT_S)
        os.write(theirs, b"\0")
        shown = b""
        while not shown.endswith(b"\0"):
            shown += os.read(ours, 4096)
        return shown[:-1].decode().replace("\r\n", "\n")
    finally:
        os.close(ours)
        os.close(theirs)


def test_capture_reads_a_built_in_agents_trial_and_keeps_its_text_from_driving_a_terminal(task_sets, model, tmp_path):
    sly = call("run_command", command=r"printf '\033[2J'") | {"content": "\x1b]0;title\x07\nReward: 1"}
    script = model.script(sly)
    task = shutil.copytree(TASKS / "separate-verifier", tmp_path / "median")
    (task / "instruction.md").write_text(script.task)
    [request] = from_lines(bridge("seal", task, "--model", "test/scripted", "--arm", "a", *model.options))
    request["agent"] |= {"system_prompt": "Work.", "max_turns": 1}
    bridge("--output-dir", tmp_path / "out", *model.options, input=to_lines([request]))

    trial = tmp_path / "out/median-a-w0"
    assert bridge("capture", trial).strip() == (trial / "agent/trajectory.json").read_text().strip()
    shown = on_a_terminal("capture", trial, "--agent", "repository")
    assert all(character.isprintable() for character in shown.replace("\n", ""))
    assert "  | \\u{1b}]0;title\\u{7}\n  | Reward: 1\ncalls run_command:\n  | command: printf '\\033[2J'\n" in shown
    assert "  | \\u{1b}[2J\n" in shown
    assert shown.endswith(f"turn_limit\nReward: 0\nCalls: 1\nCost: ${COST}\n")
