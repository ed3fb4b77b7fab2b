"""The client, driven as Assay's adapter drives it."""

import asyncio
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

import pier_bridge
import wire
from scripted import COST, CUT_CONNECTION, NO_TOOL_CALL, PROVIDER_ERROR, answer
from support import DEMO, LIMITS, WAIT_S

ASSAY_WAIT_S = 5
CLEAN = pier_bridge.Teardown(containers_remaining=0, child_processes_remaining=0, teardown_completed=True)
NOTHING_SPENT = {"prompt_tokens": 0, "completion_tokens": 0, "cost_usd": 0, "requests": 0}


def open_client(model, *options):
    agent = {"kind": "completion", "max_output_tokens": 16}
    settings = {"agent": agent, "route": model.route, "limits": LIMITS, "outcome": wire.parse_outcome}
    return pier_bridge.AssayClient(**settings, options=[*model.options, *options])


@pytest.fixture
def client(engine, model):
    with open_client(model, "--jobs", "32") as client:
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
    result = await asyncio.wait_for(running, WAIT_S)
    return result, await asyncio.wait_for(asyncio.to_thread(handle.teardown), ASSAY_WAIT_S)


def test_32_trials_at_once_succeed_fail_and_are_cancelled(client, model, bind):
    causes = ["candidate", "no_submission", "enforcement", "cancelled"] * 8
    replies = {"no_submission": NO_TOOL_CALL, "enforcement": PROVIDER_ERROR}
    scripts = [model.script(replies.get(cause, answer(f"n = {n}\n")), held=True) for n, cause in enumerate(causes)]
    trials = [bind(script, n) for n, script in enumerate(scripts)]

    async def study():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(80))
        stops = [asyncio.Event() for _ in trials]
        handles = [client.create(**trial) for trial in trials]
        driven = [asyncio.create_task(driving) for driving in map(drive, handles, stops)]
        # Nothing is answered until all 32 are waiting for the model.
        for script in scripts:
            await asyncio.to_thread(script.await_call)
        for cause, script in zip(causes, scripts, strict=True):
            if cause != "cancelled":
                script.released.set()
        # A cancel during a call is an unknown charge, which halts the others; so they end first.
        await asyncio.wait([task for task, cause in zip(driven, causes, strict=True) if cause != "cancelled"])
        for stop in stops:
            stop.set()
        return await asyncio.gather(*driven)

    for n, (result, teardown) in enumerate(asyncio.run(study())):
        assert getattr(result.outcome, "cause", "candidate") == causes[n]
        assert result.exchange == trials[n]["exchange"]
        # A cancel has 2 s, and a busy engine may confirm the removal later than that.
        confirmed = causes[n] != "cancelled" or result.effective["teardown_completed"]
        assert teardown == replace(CLEAN, teardown_completed=confirmed)
        usage = wire.Usage(**result.usage)
        assert (usage.requests, len(scripts[n].calls)) == (1, 1)
        assert usage.cost_usd == {"enforcement": 0, "cancelled": None}.get(causes[n], COST)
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


def test_a_rejection_is_a_failure_that_spent_nothing(client, model, bind):
    script = model.script(answer())
    handle = client.create(**bind(script, image=wire.ref(b"another image")))
    result = handle.run()
    assert result.outcome.kind == "infrastructure_failure"
    assert result.outcome.detail.startswith("rejected: image_mismatch: exchange.binding.image_digest")
    assert (result.usage, handle.teardown(), result.artifacts, script.calls) == (NOTHING_SPENT, CLEAN, {}, [])
    assert client.create(**bind(script)).run().outcome.kind == "candidate"


@pytest.mark.parametrize(
    ("options", "named"), [(["--image", "pier-no-such-image:1"], "pier-no-such-image"), (["--jobs", "0"], "--jobs")]
)
def test_a_trial_with_no_container_spent_nothing_and_needs_no_clean_up(model, bind, options, named):
    with open_client(model, *options) as client:
        for _ in range(2):
            handle = client.create(**bind(model.script(answer())))
            result = handle.run()
            assert (result.outcome.cause, result.usage, handle.teardown()) == ("container_start", NOTHING_SPENT, CLEAN)
            assert named in result.outcome.detail
        assert client.halt is None


def test_a_trial_cancelled_before_run_is_never_sent(client, model, bind):
    script = model.script(answer())
    handle = client.create(**bind(script))
    handle.cancel()
    result = handle.run()
    assert (result.outcome.cause, result.usage) == ("cancelled", NOTHING_SPENT)
    assert (handle.teardown(), script.calls) == (CLEAN, [])


def test_running_a_handle_twice_pays_once(client, model, bind):
    script = model.script(PROVIDER_ERROR)
    handle = client.create(**bind(script))
    assert handle.run() == handle.run()
    assert len(script.calls) == 1


def test_teardown_stops_a_running_trial(client, model, bind):
    script = model.script(answer(), held=True)
    handle = client.create(**bind(script))
    with ThreadPoolExecutor() as pool:
        running = pool.submit(handle.run)
        script.await_call()
        handle.teardown()
        assert running.result(WAIT_S).outcome.cause == "cancelled"
    assert script.task.encode() in handle.partial_artifacts()["trajectory.json"]


def test_each_create_is_a_new_trial_even_while_its_cell_runs(client, model, bind):
    scripts = [model.script(answer(f"n = {n}\n"), held=n == 1) for n in range(4)]
    ended, running, waiting, withdrawn = (client.create(**bind(script)) for script in scripts)
    assert ended.run().artifacts["output"] == b"n = 0\n"
    with ThreadPoolExecutor() as pool:
        second = pool.submit(running.run)
        scripts[1].await_call()
        third, fourth = pool.submit(waiting.run), pool.submit(withdrawn.run)
        # Neither of these may reach the trial that has their cell now.
        assert ended.teardown() == withdrawn.teardown() == CLEAN
        assert fourth.result(WAIT_S).outcome.cause == "cancelled"
        # The bridge reads in order, so by this answer it would have seen a stray cancel.
        client.bridge.submit({}).result(WAIT_S)
        scripts[1].released.set()
        assert [run.result(WAIT_S).artifacts["output"] for run in (second, third)] == [b"n = 1\n", b"n = 2\n"]


def assert_next_cell_spends_nothing(client, model, bind, halt):
    script = model.script(answer())
    for each in (client, client.variant(agent={"kind": "completion", "max_output_tokens": 1})):
        assert each.halt == halt
        handle = each.create(**bind(script, 99))
        result = handle.run()
        assert result.outcome.detail.startswith(f"agent loop stopped: {halt}")
        assert (result.usage, handle.teardown(), script.calls) == (NOTHING_SPENT, CLEAN, [])


def test_an_exhausted_budget_halts_the_client_and_its_variants(model, bind):
    with open_client(model, "--max-cost", "0.05") as client:
        assert client.create(**bind(model.script(answer()))).run().usage["cost_usd"] == COST
        assert client.halt is None
        costly, script = client.variant(agent={"max_output_tokens": 100_000}), model.script(answer())
        refused = costly.create(**bind(script, 1)).run()
        assert (refused.outcome.cause, refused.usage, script.calls) == ("enforcement", NOTHING_SPENT, [])
        # The cap could still pay for this one.
        assert_next_cell_spends_nothing(client, model, bind, "budget_exhausted")


def test_an_unknown_charge_halts_the_client_and_its_variants(client, model, bind):
    script = model.script(CUT_CONNECTION)
    result = client.variant(limits=LIMITS | {"pids": 32}).create(**bind(script)).run()
    assert (result.outcome.cause, result.usage["cost_usd"], len(script.calls)) == ("enforcement", None, 1)
    assert_next_cell_spends_nothing(client, model, bind, "billing_uncertain")


def test_when_the_child_dies_its_trials_raise_and_the_client_halts(client, model, bind):
    scripts = [model.script(answer(), held=True) for _ in range(3)]
    handles = [client.create(**bind(script, n)) for n, script in enumerate(scripts)]
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(handle.run) for handle in handles]
        for script in scripts:
            script.await_call()
        os.kill(client.bridge.pid, signal.SIGKILL)
        for run in runs:
            with pytest.raises(pier_bridge.BridgeError, match="killed by signal 9"):
                run.result(WAIT_S)
    assert not any(handle.teardown().teardown_completed for handle in handles)
    assert_next_cell_spends_nothing(client, model, bind, "billing_uncertain")


def test_the_configuration_is_what_a_trial_records(client, model, bind):
    recorded = json.loads(client.create(**bind(model.script(answer()))).run().artifacts["configuration.json"])
    assert client.configuration().items() <= recorded.items()
    assert recorded.keys() - client.configuration().keys() <= {"cell_id", "package_digest"}
    client.configuration()["limits"].clear()
    assert client.adapter_arguments() == {
        "bridge": client,
        "model_route": model.route,
        "trial_limits": LIMITS,
        "package_layout": "submission-worktree",
    }


def test_the_configuration_changes_with_whatever_changes_a_trial_and_nothing_else(
    client, model, debian_image, tmp_path
):
    def configuration(*options):
        with open_client(model, *options) as other:
            return other.configuration()

    pinned = client.configuration()
    assert configuration("--max-cost", "7", "--output-dir", tmp_path / "out") == pinned
    changed = [
        client.variant(limits=LIMITS | {"timeout_s": 301}).configuration(),
        client.variant(agent={"max_output_tokens": 17}).configuration(),
        client.variant(agent={"max_output_tokens": 16, "system_prompt": "Be brief."}).configuration(),
        configuration("--image", debian_image),
        configuration("--replay", DEMO / "recording.jsonl"),
    ]
    model.routes.write_text(model.routes.read_text().replace("max_prompt_price = 1", "max_prompt_price = 2"))
    changed.append(configuration())
    assert len({json.dumps(each) for each in [pinned, *changed]}) == 7


def test_settings_that_no_trial_could_run_with_have_no_configuration(client):
    with pytest.raises(pier_bridge.Rejected, match=r"^invalid_request: limits\.pids"):
        client.variant(limits=LIMITS | {"pids": 0}).configuration()
