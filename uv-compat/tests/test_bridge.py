"""`Bridge` and `run`."""

import json
import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import pier_bridge
import wire
from scripted import COST, answer
from support import ROOT, WAIT_S, output, request, verdict


def test_the_module_needs_only_the_standard_library():
    program = "import sys; sys.path.insert(0, sys.argv[1]); import pier_bridge; print(pier_bridge.run.__name__)"
    assert output(sys.executable, "-I", "-S", "-c", program, ROOT / "uv-compat/src") == "run\n"


def test_rejections_reach_the_thread_that_asked():
    with pier_bridge.Bridge() as bridge, ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(lambda n: bridge.submit({f"field_{n}": 1}).result(WAIT_S), range(500)))
    assert all(f"`field_{n}`" in line["outcome"]["detail"] for n, line in enumerate(answers))


def test_answers_stay_matched_across_cancel_lines_and_repeated_cells(engine, model):
    held, free = model.script(answer(), held=True), model.script(answer())
    with pier_bridge.Bridge(model.options) as bridge:
        cancelled = bridge.submit(request(model, "a:b:w0", held.task))
        bridge.cancel("a:b:w0")
        invalid = bridge.submit(request(model, "a:b:w1", free.task, verify=True))
        valid, repeated = (bridge.submit(request(model, "a:b:w1", free.task)) for _ in range(2))
        verdicts = [verdict(future.result(WAIT_S)) for future in (cancelled, invalid, valid, repeated)]
    assert verdicts == ["cancelled", "invalid_request", "candidate", "duplicate_cell"]


def test_what_cannot_be_sent_raises_and_shifts_no_answer():
    with pier_bridge.Bridge() as bridge:
        with pytest.raises(TypeError, match="bytes"):
            bridge.submit({"package": {"instruction.md": b"bytes"}})
        with pytest.raises(ValueError, match=r"Bridge\.cancel"):
            bridge.submit({"cancel": "a:b:w0"})
        assert bridge.submit({"cell_id": ["not", "text"]}).result(WAIT_S)["line"] == 1


def test_close_still_delivers_the_result_of_a_running_trial(engine, model):
    script = model.script(answer(), held=True)
    with pier_bridge.Bridge(model.options) as bridge:
        future = bridge.submit(request(model, "a:b:w0", script.task))
        script.await_call()
        assert not future.cancel()
    result = wire.TrialResult.model_validate(future.result(timeout=0))
    assert (result.outcome.cause, result.usage.requests, result.effective.teardown_completed) == ("cancelled", 1, True)


def test_a_bridge_that_cannot_start_raises_with_its_stderr(tmp_path, caplog):
    options, message = ["--routes", tmp_path / "missing.toml"], r"status 2.*missing\.toml"
    with pier_bridge.Bridge(options) as bridge, pytest.raises(pier_bridge.BridgeError, match=message):
        bridge.submit({"package": "larger than a pipe " * 100_000}).result(WAIT_S)
    assert "missing.toml" in caplog.text
    with pytest.raises(pier_bridge.BridgeError, match=message):
        list(pier_bridge.run([{}] * 100_000, options))


def test_common_slips_are_named():
    with pytest.raises(TypeError, match="list of arguments"):
        pier_bridge.Bridge("--jobs 4")
    with pytest.raises(TypeError, match="in a list"):
        next(pier_bridge.run({"cell_id": "a:b:w0"}))


def test_run_takes_mappings_and_lines_and_yields_as_trials_end(engine, model):
    slow, fast = model.script(answer(), held=True), model.script(answer())
    requests = [request(model, "a:b:w0", slow.task), "{\n", json.dumps(request(model, "a:b:w1", fast.task))]
    lines = pier_bridge.run(requests, model.options)
    assert verdict(next(lines)) == "invalid_json"
    assert next(lines)["cell_id"] == "a:b:w1"
    slow.released.set()
    assert [(line["cell_id"], line["usage"]["cost_usd"]) for line in lines] == [("a:b:w0", COST)]


def test_run_yields_paid_results_before_it_raises_an_error_of_the_input(engine, model):
    def requests():
        yield request(model, "a:b:w0", model.script(answer()).task)
        raise LookupError("the caller's own")

    lines = pier_bridge.run(requests(), model.options)
    assert verdict(next(lines)) == "candidate"
    with pytest.raises(LookupError, match="the caller's own"):
        next(lines)


def test_closing_the_iterator_cancels_what_runs(engine, model, tmp_path):
    script = model.script(answer(), held=True)
    lines = pier_bridge.run(
        [{}, request(model, "a:b:w0", script.task)], [*model.options, "--output-dir", tmp_path / "out"]
    )
    next(lines)
    script.await_call()
    lines.close()
    assert verdict(json.loads((tmp_path / "out/a-b-w0/trial-result.json").read_text())) == "cancelled"


FORKING_FEEDER = """
import multiprocessing, sys, pier_bridge
from concurrent.futures import ProcessPoolExecutor

with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
    def requests():
        for number in range(3):
            yield pool.submit(dict, number=number).result()

    print(len(list(pier_bridge.run(requests()))))
"""


def test_run_ends_when_the_caller_forks_while_it_feeds():
    assert output(sys.executable, "-c", FORKING_FEEDER, timeout=WAIT_S) == "3\n"


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_fork_can_neither_use_nor_end_its_parents_bridge():
    def in_the_fork():
        with pytest.raises(RuntimeError, match="before a fork"):
            bridge.submit({})
        bridge.close()

    with pier_bridge.Bridge() as bridge:
        fork = multiprocessing.get_context("fork").Process(target=in_the_fork, daemon=True)
        fork.start()
        fork.join(WAIT_S)
        assert fork.exitcode == 0
        assert bridge.submit({}).result(WAIT_S)["line"] == 1


CALLER_WITH_A_FORK = """
import json, os, sys, pier_bridge

bridge = pier_bridge.Bridge(sys.argv[2:])
if os.fork() == 0:
    # Outlives the caller, until the test closes stdin.
    os._exit(len(os.read(0, 1)))
bridge.submit(json.loads(sys.argv[1])).result()
"""


def test_a_killed_caller_leaves_no_trial_running_though_its_fork_lives(engine, model, tmp_path):
    script = model.script(answer(), held=True)
    options = [*model.options, "--output-dir", tmp_path / "out"]
    line = json.dumps(request(model, "a:b:w0", script.task))
    with subprocess.Popen([sys.executable, "-c", CALLER_WITH_A_FORK, line, *options], stdin=subprocess.PIPE) as caller:
        script.await_call()
        caller.kill()
        # The bridge holds this lock for as long as it lives.
        output("flock", "--timeout", "60", tmp_path / "out/pier-bridge.json", "true")
    assert verdict(json.loads((tmp_path / "out/a-b-w0/trial-result.json").read_text())) == "cancelled"
