"""The client that Assay's adapter drives. It imports nothing of Assay."""

import copy
import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any, Generic, Self

from ._bridge import Bridge
from ._handle import ExchangeT, Halt, OutcomeT, Study, TrialHandle
from ._process import Json, Options, ask, encode

_PER_CELL = ("cell_id", "package_digest")


class Rejected(ValueError):
    """The bridge refuses the client's agent, route or limits."""

    def __init__(self, cause: str, detail: str) -> None:
        super().__init__(cause, detail)
        self.cause = cause
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.cause}: {self.detail}"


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
        self._settings = _snapshot({"agent": agent, "model_route": route, "limits": limits})
        self._configuration: Json | None = None
        self._build_outcome = outcome
        self._study = Study(options)

    @property
    def bridge(self) -> Bridge:
        return self._study.bridge

    @property
    def image(self) -> str:
        """The digest of the sandbox's image, which every exchange must name."""
        return self._study.image

    @property
    def halt(self) -> Halt | None:
        """Why this client and its variants spend no more, as the code of Assay's `AdmissionHalt`."""
        return self._study.halt

    def variant(
        self,
        *,
        agent: Mapping[str, Any] | None = None,
        route: Mapping[str, str] | None = None,
        limits: Mapping[str, float] | None = None,
    ) -> Self:
        """A client with these settings in place of this one's, and the same child process, spend cap and halt."""
        settings = {"agent": agent, "model_route": route, "limits": limits}
        given = {name: value for name, value in settings.items() if value is not None}
        variant = copy.copy(self)
        variant._settings = self._settings | _snapshot(given)
        variant._configuration = None
        return variant

    def configuration(self) -> Json:
        """What the `configuration.json` of all this client's trials share. Raises `Rejected` if none could run."""
        if self._configuration is None:
            answer = ask(self._study.options, "configuration", [encode(self._example_request())])
            if rejection := answer.get("outcome"):
                raise Rejected(rejection["cause"], rejection["detail"])
            self._configuration = {name: value for name, value in answer.items() if name not in _PER_CELL}
        return copy.deepcopy(self._configuration)

    def adapter_arguments(self) -> Json:
        """The arguments of Assay's `PierAdapter` that have to agree with this client."""
        configuration = self.configuration()
        edits_in_place = configuration["agent"]["kind"] == "repository"
        return {
            "bridge": self,
            "model_route": {name: configuration["route"][name] for name in ("endpoint", "model", "provider")},
            "trial_limits": configuration["limits"],
            "package_layout": "repository-agent" if edits_in_place else "submission-worktree",
        }

    def create(self, *, exchange: ExchangeT, package: Mapping[str, str]) -> TrialHandle[ExchangeT, OutcomeT]:
        request = self._request(exchange.model_dump(mode="json"), package)
        return TrialHandle(self._study, request, exchange, self._build_outcome)

    def close(self) -> None:
        """Ends the child process, for this client's variants too."""
        self.bridge.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _request(self, exchange: Json, package: Mapping[str, str]) -> Json:
        return {
            "cell_id": "{subject_id}:{arm_id}:w{worker_repeat}".format_map(exchange["coordinate"]),
            "package_digest": exchange["binding"]["package_digest"],
            "exchange": exchange,
            "package": dict(package),
            **self._settings,
        }

    def _example_request(self) -> Json:
        """Bound like a real one, since a bound trial has its own prompt and tools. It is never run."""
        task = "Any task."
        digest = _ref(f'[["instruction.md","{_ref(task)}"]]')
        coordinate = {"subject_id": "a", "arm_id": "b", "worker_repeat": 0, "realization_ref": digest}
        binding = {
            "runtime_version": "any",
            "image_digest": self.image,
            "configuration_ref": digest,
            "package_digest": digest,
        }
        exchange = {"coordinate": coordinate, "binding": binding, "trial_name": "a-b-w0"}
        return self._request(exchange, {"instruction.md": task})


def _snapshot(settings: Mapping[str, Any]) -> Json:
    """A copy that later changes by the caller cannot reach. What JSON cannot hold raises now, not in a trial."""
    return dict(json.loads(json.dumps(settings, default=dict, allow_nan=False)))


def _ref(text: str) -> str:
    return "sha256:" + hashlib.sha256(text.encode()).hexdigest()
