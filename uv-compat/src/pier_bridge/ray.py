"""Spreads a batch over a Ray cluster, with one bridge on each node. Needs the `ray` extra."""

import asyncio
import functools
import json
from collections import deque
from collections.abc import Generator, Iterable, Mapping
from decimal import ROUND_DOWN, Decimal
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ._bridge import Bridge
from ._process import Json, Options, arguments, ask, identity

_REFUSED_OPTIONS = {
    "--jobs": "pass jobs=",
    "--max-cost": "every node would get the whole cap; pass max_cost=",
    "--output-dir": "a resumed cell could land on another node and be paid for again; keep the yielded lines",
}


class _Node:
    async def start(self, options: Options) -> Json:
        self._bridge = Bridge(options)
        return identity(options)

    async def run(self, request: Mapping[str, Any]) -> Json:
        return await asyncio.wrap_future(self._bridge.submit(request))

    async def close(self) -> None:
        self._bridge.close()


def run(
    requests: Iterable[Mapping[str, Any]],
    options: Options = (),
    *,
    jobs: int = 8,
    max_cost: Decimal | float | str | None = None,
    resource: str = "CPU",
) -> Generator[Json, None, None]:
    """Yields one line for each request, as it ends. Every live node that has `resource` runs `jobs` trials at once.

    Each node gets an equal share of `max_cost`. No request is ever sent twice.
    """
    queue = deque(enumerate(map(dict, requests), start=1))
    nodes = _place(resource)
    running: dict[Any, tuple[Any, int, Json]] = {}
    try:
        _start(nodes, _node_options(options, jobs, max_cost, len(nodes)))
        free = deque(nodes * jobs)
        usable, homes = set(nodes), dict[str, Any]()
        while queue or running:
            while queue and free:
                number, request = queue.popleft()
                slot = free.popleft()
                # A repeated cell goes where the first one went, since only that bridge knows to refuse it.
                node = homes.setdefault(str(request.get("cell_id")), slot)
                running[node.run.remote(request)] = (slot, number, request)
            if not running:
                yield _lost(queue.popleft()[1], "no node was left to run it", sent=False)
                continue
            [ended], _ = ray.wait(list(running))
            slot, number, request = running.pop(ended)
            node = homes[str(request.get("cell_id"))]
            try:
                line: Json = ray.get(ended)
            except RayError as error:
                line = _lost(request, f"its node or bridge was lost: {str(error)[-1500:]}", sent=True)
                usable.discard(node)
            # A node whose share is spent fails trials at once, and would take the queue from those with money left.
            if _share_is_spent(line) and len(usable) > 1:
                usable.discard(node)
            free = deque(each for each in (*free, slot) if each in usable)
            yield line | {"line": number} if "line" in line else line
    finally:
        ray.wait([node.close.remote() for node in nodes], num_returns=len(nodes), timeout=15)
        for node in nodes:
            ray.kill(node)


def _place(resource: str) -> list[Any]:
    ids = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get(resource)]  # type: ignore[no-untyped-call]
    if not ids:
        raise ValueError(f"no live Ray node has the resource {resource!r}")
    # A restart would begin a new spend cap, and a retry would pay for a trial twice.
    actor: Any = ray.remote(num_cpus=0, max_restarts=0, max_task_retries=0)(_Node)
    return [actor.options(scheduling_strategy=NodeAffinitySchedulingStrategy(id, soft=False)).remote() for id in ids]


def _node_options(options: Options, jobs: int, max_cost: Decimal | float | str | None, nodes: int) -> Options:
    for name in (option.partition("=")[0] for option in arguments(options)):
        if name in _REFUSED_OPTIONS:
            raise ValueError(f"{name} cannot be used on Ray: {_REFUSED_OPTIONS[name]}")
    if max_cost is None:
        return [*options, f"--jobs={jobs}"]
    share = (Decimal(str(max_cost)) / nodes).quantize(Decimal("1e-9"), ROUND_DOWN)
    return [*options, f"--jobs={jobs}", f"--max-cost={share:f}"]


def _start(nodes: list[Any], options: Options) -> None:
    identities = ray.get([node.start.remote(options) for node in nodes])
    if any(each != identities[0] for each in identities):
        raise ValueError(f"the nodes differ in their bridge or image, so results would not compare: {identities}")


def _share_is_spent(line: Json) -> bool:
    facts: Json = json.loads(line.get("artifacts", {}).get("result.json", "{}"))
    return facts.get("reason") == "run_budget"


@functools.cache
def _unobserved() -> Json:
    return ask((), "unobserved")


def _lost(request: Json, why: str, *, sent: bool) -> Json:
    detail = f"agent loop stopped: sandbox_failure: {why}"
    unknown_usage = {"prompt_tokens": None, "completion_tokens": None, "cost_usd": None, "requests": 0}
    return {
        "cell_id": request.get("cell_id"),
        "outcome": {"kind": "infrastructure_failure", "cause": "enforcement", "detail": detail, "exception_type": None},
        "usage": unknown_usage if sent else None,
        "effective": dict(_unobserved()),
        "artifacts": {},
    }
