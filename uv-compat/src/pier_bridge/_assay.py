"""The client that Assay's adapter drives. It imports nothing of Assay."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, Generic, Literal, Protocol, Self, TypeVar

from ._bridge import Bridge
from ._process import Json, Options

# Assay gives `teardown` 5 s, and the bridge ends a cancelled trial within 2.
_TEARDOWN_WAIT_S = 4


class Exchange(Protocol):
    def model_dump(self, *, mode: Literal["json"]) -> Json: ...


ExchangeT = TypeVar("ExchangeT", bound=Exchange)
OutcomeT = TypeVar("OutcomeT")


class Rejected(ValueError):
    """The bridge refused the request. Nothing ran and nothing was spent."""

    def __init__(self, cause: str, detail: str) -> None:
        super().__init__(cause, detail)
        self.cause = cause
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.cause}: {self.detail}"


@dataclass(frozen=True)
class TrialResult(Generic[ExchangeT, OutcomeT]):
    exchange: ExchangeT
    outcome: OutcomeT
    usage: Json | None
    artifacts: dict[str, bytes]
    effective: Json | None
    """What was observed of the sandbox; None if the trial was cancelled before it was sent."""


@dataclass(frozen=True)
class Teardown:
    containers_remaining: int
    child_processes_remaining: int
    teardown_completed: bool


class TrialHandle(Generic[ExchangeT, OutcomeT]):
    """One trial. Nothing is sent before `run`, and it is sent at most once."""

    def __init__(self, bridge: Bridge, request: Json, exchange: ExchangeT, outcome: Callable[[Json], OutcomeT]) -> None:
        self._bridge = bridge
        self._request = request
        self._exchange = exchange
        self._build_outcome = outcome
        self._lock = threading.Lock()
        self._cancelled = False
        self._answer: Future[Json] | None = None

    def run(self) -> TrialResult[ExchangeT, OutcomeT]:
        """Blocks until the trial ends. Raises `Rejected`, or `BridgeError` if the child ends first."""
        with self._lock:
            if self._answer is None and not self._cancelled:
                self._answer = self._bridge.submit(self._request)
            answer = self._answer
        if answer is None:
            detail = "the trial was cancelled before it was sent"
            outcome = {"kind": "infrastructure_failure", "cause": "cancelled", "detail": detail, "exception_type": None}
            return TrialResult(self._exchange, self._build_outcome(outcome), None, {}, None)
        line = answer.result()
        if line["outcome"]["kind"] == "rejected":
            raise Rejected(line["outcome"]["cause"], line["outcome"]["detail"])
        built = self._build_outcome(line["outcome"])
        return TrialResult(self._exchange, built, line["usage"], self.partial_artifacts(), line["effective"])

    def cancel(self) -> None:
        with self._lock:
            self._cancelled = True
            # Once this trial has ended, its cell may be running again under another handle.
            if self._answer is not None and not self._answer.done():
                self._bridge.cancel(self._request["cell_id"])

    def teardown(self) -> Teardown:
        """Cancels the trial if it still runs. Claims completion only if the engine confirmed it or nothing started."""
        self.cancel()
        if self._answer is not None:
            wait([self._answer], _TEARDOWN_WAIT_S)
            line = self._line()
            if line is None:
                return Teardown(0, 0, False)
            if seen := line.get("effective"):
                return Teardown(
                    seen["containers_remaining"], seen["child_processes_remaining"], seen["teardown_completed"]
                )
        return Teardown(0, 0, True)

    def partial_artifacts(self) -> dict[str, bytes]:
        """The artifacts of a trial that has ended, however it did; empty before that."""
        artifacts: dict[str, str] = (self._line() or {}).get("artifacts", {})
        return {path: text.encode() for path, text in artifacts.items()}

    def _line(self) -> Json | None:
        answer = self._answer
        return answer.result() if answer is not None and answer.done() and not answer.exception() else None


class AssayClient(Generic[OutcomeT]):
    """`agent`, `route` and `limits` are the request's `agent`, `model_route` and `limits`.

    `outcome` turns the wire's `outcome` object into the caller's own class. `options` is the bridge's command line.
    """

    def __init__(
        self,
        *,
        agent: Mapping[str, Any],
        route: Mapping[str, str],
        limits: Mapping[str, float],
        outcome: Callable[[Json], OutcomeT],
        options: Options = (),
    ) -> None:
        self._settings = {"agent": dict(agent), "model_route": dict(route), "limits": dict(limits)}
        self._build_outcome = outcome
        self.bridge = Bridge(options)

    def create(self, *, exchange: ExchangeT, package: Mapping[str, str]) -> TrialHandle[ExchangeT, OutcomeT]:
        wire = exchange.model_dump(mode="json")
        request = {
            "cell_id": "{subject_id}:{arm_id}:w{worker_repeat}".format_map(wire["coordinate"]),
            "package_digest": wire["binding"]["package_digest"],
            "exchange": wire,
            "package": dict(package),
            **self._settings,
        }
        return TrialHandle(self.bridge, request, exchange, self._build_outcome)

    def close(self) -> None:
        self.bridge.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
