"""Stand-ins for the parts of Assay that face a bridge, written from its behaviour and sharing no code with it."""

import asyncio
import hashlib
import json
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import wire

SUCCESS_NEEDS = {"raw_trajectory", "candidate", "patch", "tree_digest", "result", "configuration"}
# By layout: what the model is told, and the files that come with the task.
LAYOUTS = {
    "repository-agent": ("Change the files in /workspace, where you are.", {}),
    "submission-worktree": (
        "Change the copy in /submission/worktree.",
        {"submission/CONTRACT.md": "Submit once. To change nothing, submit an empty source.\n"},
    ),
}


def tree_digest(files):
    records = (path.encode() + b"\0" + b"100644\0" + files[path] + b"\0" for path in sorted(files, key=str.encode))
    return "sha256:" + hashlib.sha256(b"".join(records)).hexdigest()


def coordinate(repeat=0):
    return wire.Coordinate(subject_id="cart", arm_id="plain", worker_repeat=repeat, realization_ref=wire.ref(b"cart"))


class Store:
    def __init__(self, root):
        self.objects = {}

    def publish_json(self, value):
        content = json.dumps(value, sort_keys=True, allow_nan=False).encode()
        self.objects[wire.ref(content)] = content
        return wire.ref(content)


class AdmissionHalt(Exception):
    def __init__(self, code, message, *, accounting=None, trace=None):
        assert code in ("budget_exhausted", "identity_uncertain", "billing_uncertain")
        super().__init__(message)
        self.code, self.accounting, self.trace = code, accounting, trace


@dataclass
class Settled:
    outcome: object
    artifacts: dict
    accounting: float | None
    """The cost, or None if it is uncertain."""
    trace: dict


@dataclass(kw_only=True)
class Adapter:
    store: Store
    bridge: object
    binding: wire.Binding
    model_route: dict
    trial_limits: dict
    package_layout: str = "submission-worktree"

    def configuration(self, arm_id):
        return {"route": self.model_route, "limits": self.trial_limits, "binding": self.binding.model_dump()}

    async def run_cell(self, *, input_value, coordinate):
        where, extra_files = LAYOUTS[self.package_layout]
        package = {"instruction.md": f"{input_value['task']}\n\n{where}\n", **extra_files}
        package |= {f"workspace/{path}": text for path, text in input_value["repository"].items()}
        exchange = wire.Exchange(
            coordinate=coordinate,
            binding=self.binding.model_copy(update={"package_digest": wire.package_digest(package)}),
            trial_name=f"{coordinate.subject_id}-{coordinate.arm_id}-w{coordinate.worker_repeat}",
        )
        handle = self.bridge.create(exchange=exchange, package=package)
        result = await asyncio.to_thread(handle.run)
        teardown = await asyncio.to_thread(handle.teardown)

        assert result.exchange == exchange
        assert isinstance(result.outcome, wire.Candidate | wire.CandidateFailure | wire.InfrastructureFailure)
        if isinstance(result.outcome, wire.Candidate):
            check_candidate(exchange, result.outcome, result.artifacts)
        left = teardown.containers_remaining + teardown.child_processes_remaining
        trace = {"cleanup_incomplete": left > 0 or not teardown.teardown_completed}
        return Settled(result.outcome, result.artifacts, wire.Usage(**result.usage).cost_usd, trace)


def check_candidate(exchange, outcome, artifacts):
    manifest = wire.Manifest.model_validate_json(artifacts["manifest.json"])
    assert manifest.exchange == exchange
    assert {entry.kind for entry in manifest.entries} >= SUCCESS_NEEDS
    assert manifest.aggregate_bytes == sum(entry.size_bytes for entry in manifest.entries)
    for entry in manifest.entries:
        assert (entry.size_bytes, entry.checksum) == (len(artifacts[entry.path]), wire.ref(artifacts[entry.path]))
    assert json.loads(artifacts["result.json"])["exit_status"] == "Submitted"

    declared = {entry.path for entry in manifest.entries if entry.kind == "candidate"} - {"candidate-index.json"}
    files = {path: artifacts[f"candidate_files/{path}"] for path in json.loads(artifacts["candidate-index.json"])}
    assert declared == {f"candidate_files/{path}" for path in files}
    assert tree_digest(files) == outcome.tree_digest == artifacts["tree-digest.txt"].decode()
    assert wire.ref(artifacts["candidate.patch"]) == outcome.patch_ref


def install(monkeypatch):
    """Makes the stand-ins importable under Assay's names."""
    modules = {
        "assay": {},
        "assay.adapters": {},
        "assay.adapters.pier": {"PierAdapter": Adapter},
        "assay.execution": {"AdmissionHalt": AdmissionHalt},
        "assay.pier_protocol": {
            "CandidateFailure": wire.CandidateFailure,
            "CandidateSubmission": wire.Candidate,
            "InfrastructureFailure": wire.InfrastructureFailure,
            "RuntimeBinding": wire.Binding,
        },
        "assay.store": {"ObjectStore": Store},
    }
    for name, members in modules.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(**members))
