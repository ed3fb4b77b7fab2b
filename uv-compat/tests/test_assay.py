"""The client, driven as Assay's adapter drives it."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

import pier_bridge
import wire
from scripted import COST, NO_TOOL_CALL, PROVIDER_ERROR, answer
from support import LIMITS

ASSAY_WAIT_S = 5
CLEAN = pier_bridge.Teardown(containers_remaining=0, child_processes_remaining=0, teardown_completed=True)


@pytest.fixture
def client(engine, model):
    settings = {"agent": {"kind": "completion"}, "route": model.route, "limits": LIMITS, "outcome": wire.parse_outcome}
    with pier_bridge.AssayClient(**settings, options=[*model.options, "--jobs", "32"]) as client:
        yield client


@pytest.fixture(scope="module")
def bind(engine):
    image = pier_bridge.identity()["bridge_image_digest"]

    def bind(script, repeat=0, image=image):
        package = {"instruction.md": script.task, "workspace/naïve.py": "x = 'é'\n"}
        coordinate = wire.Coordinate(subject_id="a-b", arm_id="c", worker_repeat=repeat, realization_ref=wire.ref(b"r"))
        binding = wire.Binding(
            runtime_version="0.3.1",
            image_digest=image,
            configuration_ref=wire.ref(b"c"),
            package_digest=wire.package_digest(package),
        )
        exchange = wire.Exchange(coordinate=coordinate, binding=binding, trial_name=f"a--b-c-w{repeat}")
        return {"exchange": exchange, "package": package}

    return bind


async def drive(handle, stop):
    """Runs a trial on a thread, cancels it if `stop` is set first, and always tears it down."""
    running = asyncio.create_task(asyncio.to_thread(handle.run))
    await asyncio.wait([running, asyncio.create_task(stop.wait())], return_when=asyncio.FIRST_COMPLETED)
    if not running.done():
        await asyncio.wait_for(asyncio.to_thread(handle.cancel), ASSAY_WAIT_S)
    result = await asyncio.wait_for(running, ASSAY_WAIT_S)
    return result, await asyncio.wait_for(asyncio.to_thread(handle.teardown), ASSAY_WAIT_S)


def test_32_trials_at_once_succeed_fail_and_are_cancelled(client, model, bind):
    causes = ["candidate", "no_submission", "enforcement", "cancelled"] * 8
    replies = {"no_submission": NO_TOOL_CALL, "enforcement": PROVIDER_ERROR}
    scripts = [model.script(replies.get(cause, answer(f"n = {n}\n")), held=True) for n, cause in enumerate(causes)]
    trials = [bind(script, n) for n, script in enumerate(scripts)]

    async def study():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(80))
        stops = [asyncio.Event() for _ in trials]
        driven = asyncio.gather(*map(drive, [client.create(**trial) for trial in trials], stops))
        # Nothing is answered until all 32 are waiting for the model.
        for script in scripts:
            await asyncio.to_thread(script.await_call)
        for cause, script, stop in zip(causes, scripts, stops, strict=True):
            (stop if cause == "cancelled" else script.released).set()
        return await driven

    for n, (result, teardown) in enumerate(asyncio.run(study())):
        assert getattr(result.outcome, "cause", "candidate") == causes[n]
        assert result.exchange == trials[n]["exchange"]
        # A cancel has 2 s, and a busy engine may confirm the removal later than that.
        confirmed = causes[n] != "cancelled" or result.effective["teardown_completed"]
        assert teardown == replace(CLEAN, teardown_completed=confirmed)
        usage = wire.Usage(**result.usage)
        assert (usage.requests, len(scripts[n].calls)) == (1, 1)
        assert usage.cost_usd == (COST if causes[n] in ("candidate", "no_submission") else None)
        assert result.artifacts.get("output") == (f"n = {n}\n".encode() if causes[n] == "candidate" else None)


def test_the_manifest_describes_the_bytes_that_the_client_returns(client, model, bind):
    trial = bind(model.script(answer("print('ü')\r\n")))
    result = client.create(**trial).run()
    manifest = wire.Manifest.model_validate_json(result.artifacts["manifest.json"])
    assert manifest.exchange == trial["exchange"]
    assert "candidate_files/naïve.py" in [entry.path for entry in manifest.entries]
    for entry in manifest.entries:
        content = result.artifacts[entry.path]
        assert (entry.size_bytes, entry.checksum) == (len(content), wire.ref(content))
    assert result.outcome.patch_ref == wire.ref(result.artifacts["candidate.patch"])


def test_a_rejection_raises_and_leaves_the_cell_free(client, model, bind):
    script = model.script(answer())
    handle = client.create(**bind(script, image=wire.ref(b"another image")))
    with pytest.raises(pier_bridge.Rejected, match=r"^image_mismatch: exchange\.binding\.image_digest"):
        handle.run()
    assert (handle.teardown(), handle.partial_artifacts(), script.calls) == (CLEAN, {}, [])
    assert client.create(**bind(script)).run().outcome.kind == "candidate"


def test_a_trial_cancelled_before_run_is_never_sent(client, model, bind):
    script = model.script(answer())
    handle = client.create(**bind(script))
    handle.cancel()
    result = handle.run()
    assert (result.outcome.cause, result.usage, handle.teardown(), script.calls) == ("cancelled", None, CLEAN, [])


def test_running_a_handle_twice_pays_once(client, model, bind):
    script = model.script(PROVIDER_ERROR)
    handle = client.create(**bind(script))
    assert handle.run() == handle.run()
    assert len(script.calls) == 1


def test_teardown_stops_its_own_trial_and_not_a_later_try_of_the_cell(client, model, bind):
    first, second = model.script(answer(), held=True), model.script(answer(), held=True)
    handle = client.create(**bind(first))
    with ThreadPoolExecutor() as pool:
        running = pool.submit(handle.run)
        first.await_call()
        assert handle.teardown() == CLEAN
        assert running.result().outcome.cause == "cancelled"
        assert first.task.encode() in handle.partial_artifacts()["trajectory.json"]

        retry = pool.submit(client.create(**bind(second)).run)
        second.await_call()
        handle.teardown()
        # The bridge reads in order, so by this answer it would have seen a stray cancel.
        client.bridge.submit({}).result()
        second.released.set()
        assert retry.result().outcome.kind == "candidate"


def test_when_the_child_dies_every_run_raises_and_no_teardown_is_claimed(client, model, bind):
    scripts = [model.script(answer(), held=True) for _ in range(3)]
    handles = [client.create(**bind(script, n)) for n, script in enumerate(scripts)]
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(handle.run) for handle in handles]
        for script in scripts:
            script.await_call()
        os.kill(client.bridge.pid, signal.SIGKILL)
        for run in [*runs, pool.submit(client.create(**bind(scripts[0], 9)).run)]:
            with pytest.raises(pier_bridge.BridgeError, match="killed by signal 9"):
                run.result(ASSAY_WAIT_S)
    assert not any(handle.teardown().teardown_completed for handle in handles)
