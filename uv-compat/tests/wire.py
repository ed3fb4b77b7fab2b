"""The wire as strict, closed models. They are written from the contract, not generated from the bridge's schema."""

import hashlib
import json
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

Ref = Annotated[str, Field(pattern=r"^sha256:[0-9a-f]{64}$")]
Count = Annotated[int, Field(ge=0)]


def ref(content):
    return "sha256:" + hashlib.sha256(content).hexdigest()


def package_digest(package):
    pairs = [[path, ref(package[path].encode())] for path in sorted(package, key=str.encode)]
    return ref(json.dumps(pairs, separators=(",", ":"), ensure_ascii=False).encode())


class Closed(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)


class Coordinate(Closed):
    subject_id: str
    arm_id: str
    worker_repeat: Count
    realization_ref: Ref


class Binding(Closed):
    runtime_id: Literal["pier"] = "pier"
    runtime_version: str
    image_digest: Ref
    configuration_ref: Ref
    package_digest: Ref


class Exchange(Closed):
    coordinate: Coordinate
    binding: Binding
    trial_name: str


class Candidate(Closed):
    kind: Literal["candidate"]
    patch_ref: Ref
    tree_digest: Ref
    baseline_tree_digest: Ref


class CandidateFailure(Closed):
    kind: Literal["candidate_failure"]
    cause: Literal[
        "no_submission", "agent_deadline", "nonzero_exit", "memory_limit", "storage_exhausted", "escaping_symlink",
        "hard_link_submission", "out_of_scope_edit", "traversal", "non_utf8_path", "workspace_capture_permission",
        "binary_payload", "oversized_artifact", "aggregate_artifact_limit", "entry_limit", "tampering",
    ]  # fmt: skip
    detail: str
    exception_type: None


class InfrastructureFailure(Closed):
    kind: Literal["infrastructure_failure"]
    cause: Literal["container_start", "cancelled", "harness_deadline", "unexpected_exception", "enforcement"]
    detail: Annotated[str, Field(max_length=2000)]
    exception_type: str | None


Outcome = Annotated[Candidate | CandidateFailure | InfrastructureFailure, Field(discriminator="kind")]
parse_outcome = TypeAdapter(Outcome).validate_python


class Usage(Closed):
    prompt_tokens: Count | None
    completion_tokens: Count | None
    cost_usd: Annotated[float, Field(ge=0)] | None
    requests: Count


class Effective(Closed):
    uid: Count
    gid: Count
    workspace_read_only: bool
    root_read_only: bool
    submission_mount: Literal["/submission"]
    scratch_mount: Literal["/scratch"]
    scratch_mount_kind: Literal["tmpfs", "unknown"]
    scratch_quota_mb: Count
    network_policy: Literal["network-none-no-egress-allowlist", "unknown"]
    cpu_limit: float
    memory_limit_mb: Count
    pids_limit: Count
    storage_limit_mb: Count
    containers_remaining: Count
    child_processes_remaining: Count
    teardown_completed: bool


class TrialResult(Closed):
    cell_id: str
    outcome: Outcome
    usage: Usage | None
    effective: Effective
    artifacts: Annotated[dict[str, str], Field(max_length=1024)]


class ManifestEntry(Closed):
    path: str
    kind: Literal["patch", "candidate", "tree_digest", "result", "configuration", "raw_trajectory", "transcript"]
    size_bytes: Count
    checksum: Ref
    utf8: bool


class Manifest(Closed):
    schema_version: Literal["assay-pier-artifact-manifest/0.2.0"]
    exchange: Exchange
    entries: list[ManifestEntry]
    aggregate_bytes: Count


class BridgeIdentity(Closed):
    pier_revision: str
    mini_swe_agent_revision: Annotated[str, Field(pattern=r"^[0-9a-f]{40}$")]
    lock_digest: Ref
    bridge_image_digest: Ref
