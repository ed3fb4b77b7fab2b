"""`pier_bridge.ray` on a local cluster of two nodes."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
from ray._private.node import Node
from ray.cluster_utils import Cluster

import pier_bridge.ray
import wire
from scripted import COST, answer
from support import request, verdict


@pytest.fixture
def cluster(engine, monkeypatch):
    # That process asks cloud metadata addresses where it runs, even with usage statistics off.
    monkeypatch.setattr(Node, "start_api_server", lambda *_, **__: None)
    cluster = Cluster()
    try:
        for _ in range(2):
            cluster.add_node(num_cpus=1, node_ip_address="127.0.0.1", object_store_memory=100 << 20)
        ray.init(address=cluster.address, _node_ip_address="127.0.0.1")
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


def batch(model, scripts, **fields):
    return [request(model, f"a:b:w{n}", script.task, **fields) for n, script in enumerate(scripts)]


def test_a_lost_node_costs_only_its_running_trials_and_none_is_sent_again(cluster, model):
    scripts = [model.script(answer(), held=n < 4) for n in range(10)]
    lines = pier_bridge.ray.run(batch(model, scripts), model.options, jobs=2)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(next, lines)
        try:
            # Four at once, with two jobs a node, shows both nodes at work.
            for script in scripts[:4]:
                script.await_call()
            [worker] = cluster.worker_nodes
            cluster.remove_node(worker, allow_graceful=False)
            lost = [first.result(120), next(lines)]
        finally:
            model.release_all()
    rest = list(lines)

    for result in map(wire.TrialResult.model_validate, lost):
        assert result.outcome.detail.startswith("agent loop stopped: sandbox_failure: its node or bridge was lost")
        assert (result.usage.cost_usd, result.effective.teardown_completed) == (None, False)
    assert list(map(verdict, rest)) == ["candidate"] * 8
    assert sorted(line["cell_id"] for line in lost + rest) == [f"a:b:w{n}" for n in range(10)]
    assert [len(script.calls) for script in scripts] == [1] * 10


def test_when_no_node_is_left_the_rest_is_reported_as_unsent(cluster, model):
    worker = cluster.add_node(num_cpus=0, resources={"engine": 1}, node_ip_address="127.0.0.1")
    scripts = [model.script(answer(), held=True) for _ in range(3)]
    with ThreadPoolExecutor() as pool:
        lines = pool.submit(list, pier_bridge.ray.run(batch(model, scripts), model.options, jobs=1, resource="engine"))
        scripts[0].await_call()
        cluster.remove_node(worker, allow_graceful=False)
        results = [wire.TrialResult.model_validate(line) for line in lines.result(120)]
    assert [result.usage is None for result in results] == [False, True, True]
    assert [len(script.calls) for script in scripts] == [1, 0, 0]


def test_the_cap_is_for_the_whole_cluster(cluster, model):
    scripts = [model.script(answer()) for _ in range(24)]
    requests = batch(model, scripts, agent={"max_output_tokens": 16})
    lines = list(pier_bridge.ray.run(requests, model.options, jobs=2, max_cost="0.012"))
    paid = sum(len(script.calls) for script in scripts)
    # More than one node's share, and no more than the cap.
    assert 0.006 < paid * COST <= 0.012
    assert list(map(verdict, lines)).count("candidate") == paid
    assert sum("run_budget" in line["outcome"].get("detail", "") for line in lines) == 24 - paid


def test_nothing_lets_a_cell_or_a_cap_count_twice(cluster, model):
    script = model.script(answer())
    lines = list(pier_bridge.ray.run([*batch(model, [script]) * 2, {}], model.options))
    assert {verdict(line): line.get("line") for line in lines} == {
        "candidate": None,
        "duplicate_cell": 2,
        "invalid_request": 3,
    }
    assert len(script.calls) == 1
    for options in (["--max-cost=5"], ["--output-dir", "out"]):
        with pytest.raises(ValueError, match="cannot be used on Ray"):
            next(pier_bridge.ray.run([{}], options))
