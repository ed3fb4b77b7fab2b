"""One trial of an Assay study, and what all of a study's trials share."""

import functools
import json
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Generic, Literal, Protocol, TypeVar

from ._bridge import Bridge
from ._process import BridgeError, Json, Options, arguments, identity

# Assay gives `teardown` 5 s, and the bridge ends a cancelled trial within 2.
_TEARDOWN_WAIT_S = 4
# The bridge's exit status when it refuses its options, which is before it reads a request.
_BAD_OPTIONS = 2
# Assay books a missing usage as an unknown charge.
_NOTHING_SPENT = {"prompt_tokens": 0, "completion_tokens": 0, "cost_usd": 0.0, "requests": 0}

Halt = Literal["budget_exhausted", "billing_uncertain"]


class Exchange(Protocol):
    def model_dump(self, *, mode: Literal["json"]) -> Json: ...


ExchangeT = TypeVar("ExchangeT", bound=Exchange)
OutcomeT = TypeVar("OutcomeT")


@dataclass(frozen=True)
class TrialResult(Generic[ExchangeT, OutcomeT]):
    exchange: ExchangeT
    outcome: OutcomeT
    usage: Json
    artifacts: dict[str, bytes]
    effective: Json | None
    """What was observed of the sandbox; None if the trial never started."""


@dataclass(frozen=True)
class Teardown:
    containers_remaining: int
    child_processes_remaining: int
    teardown_completed: bool


class Study:
    """One child process, and so one spend cap and one halt."""

    def __init__(self, options: Options) -> None:
        self.options = arguments(options)
        for flag in ("--halt", "--repeat-cells"):
            if flag not in self.options:
                self.options.append(flag)
        self.bridge = Bridge(self.options)
        self.halt: Halt | None = None
        self.running_cells: set[str] = set()
        self.changed = threading.Condition()
        """Guards `halt`, `running_cells` and the state of every handle."""

    @functools.cached_property
    def image(self) -> str:
        return str(identity(self.options)["bridge_image_digest"])


class TrialHandle(Generic[ExchangeT, OutcomeT]):
    """One trial. Nothing is sent before `run`, and it is sent at most once."""

    def __init__(self, study: Study, request: Json, exchange: ExchangeT, outcome: Callable[[Json], OutcomeT]) -> None:
        self._study = study
        self._request = request
        self._cell: str = request["cell_id"]
        self._exchange = exchange
        self._build_outcome = outcome
        self._cancelled = False
        self._answer: Future[Json] | None = None

    def run(self) -> TrialResult[ExchangeT, OutcomeT]:
        """Blocks until the trial ends. Raises `BridgeError` if the child dies meanwhile, since the cost is unknown."""
        line = self._send_once().result()
        outcome = self._build_outcome(line["outcome"])
        usage = line["usage"] or dict(_NOTHING_SPENT)
        return TrialResult(self._exchange, outcome, usage, self.partial_artifacts(), line["effective"])

    def cancel(self) -> None:
        study = self._study
        with study.changed:
            self._cancelled = True
            study.changed.notify_all()
            # Once this trial has ended, its cell may be running again under another handle.
            if self._answer is not None and not self._answer.done():
                study.bridge.cancel(self._cell)

    def teardown(self) -> Teardown:
        """Cancels the trial if it still runs. Claims completion only if the engine confirmed it or nothing started."""
        self.cancel()
        if self._answer is None:
            return Teardown(0, 0, teardown_completed=True)
        wait([self._answer], _TEARDOWN_WAIT_S)
        line = self._line()
        if line is None:
            return Teardown(0, 0, teardown_completed=False)
        seen = line["effective"]
        if seen is None:
            return Teardown(0, 0, teardown_completed=True)
        return Teardown(seen["containers_remaining"], seen["child_processes_remaining"], seen["teardown_completed"])

    def partial_artifacts(self) -> dict[str, bytes]:
        """The artifacts of a trial that has ended, however it did; empty before that."""
        artifacts: dict[str, str] = (self._line() or {}).get("artifacts", {})
        return {path: text.encode() for path, text in artifacts.items()}

    def _line(self) -> Json | None:
        answer = self._answer
        return answer.result() if answer is not None and answer.done() and not answer.exception() else None

    def _send_once(self) -> Future[Json]:
        study = self._study
        with study.changed:
            # The wire names a trial by its cell, so two trials of one cell take turns.
            study.changed.wait_for(lambda: self._answer or self._cancelled or self._cell not in study.running_cells)
            if self._answer is not None:
                return self._answer
            answer: Future[Json] = Future()
            if refusal := self._refusal():
                answer.set_result(refusal)
                self._answer = answer
                return answer
            sent = study.bridge.submit(self._request)
            study.running_cells.add(self._cell)
            self._answer = answer
            sent.add_done_callback(functools.partial(self._settle, answer))
            return answer

    def _refusal(self) -> Json | None:
        if self._cancelled:
            return _never_started("cancelled", "the trial was cancelled before it was sent")
        if halt := self._study.halt:
            return _never_started("enforcement", f"agent loop stopped: {halt}: the study had halted before this trial")
        if error := self._study.bridge.error:
            return _never_started("container_start", str(error))
        return None

    def _settle(self, answer: Future[Json], sent: Future[Json]) -> None:
        """Records a halt before anyone can see the result that brought it."""
        study = self._study
        with study.changed:
            study.running_cells.remove(self._cell)
            study.changed.notify_all()
            try:
                line = _as_result(sent)
            except BridgeError as error:
                study.halt = "billing_uncertain"
                answer.set_exception(error)
                return
            # An unknown charge is the graver of the two, so nothing replaces it.
            if study.halt != "billing_uncertain":
                study.halt = _halt_in(line) or study.halt
            answer.set_result(line)


def _halt_in(line: Json) -> Halt | None:
    # A verdict can come from the output directory, with the halt of an earlier run. The trial that halts has none.
    if line["outcome"]["kind"] != "infrastructure_failure":
        return None
    halt: Halt | None = json.loads(line["artifacts"].get("result.json", "{}")).get("halt")
    return halt


def _as_result(sent: Future[Json]) -> Json:
    """Assay books any exception as an unknown charge, so what spent nothing becomes a result."""
    try:
        line = sent.result()
    except BridgeError as error:
        if error.status == _BAD_OPTIONS:
            return _never_started("container_start", str(error))
        raise
    outcome = line["outcome"]
    if outcome["kind"] == "rejected":
        return _never_started("enforcement", f"rejected: {outcome['cause']}: {outcome['detail']}")
    return line


def _never_started(cause: str, detail: str) -> Json:
    outcome = {"kind": "infrastructure_failure", "cause": cause, "detail": detail[:2000], "exception_type": None}
    return {"outcome": outcome, "usage": None, "effective": None, "artifacts": {}}
