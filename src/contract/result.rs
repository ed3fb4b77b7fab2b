//! `TrialResult`: the answer to a line that was run.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::cell::CellId;
use super::digest::Ref;
use super::path::SafePath;
use crate::frames::cut;

pub const MAX_ARTIFACTS: usize = 1024;
pub const MAX_ARTIFACT_BYTES: usize = 8_000_000;
pub const MAX_AGGREGATE_BYTES: usize = 32_000_000;

pub type Artifacts = BTreeMap<SafePath, String>;

/// The answer to a line that was run.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TrialResult {
    pub cell_id: CellId,
    pub outcome: Outcome,
    /// Null when no request was sent.
    pub usage: Option<Usage>,
    pub effective: Effective,
    #[schemars(with = "BTreeMap<String, String>")]
    pub artifacts: Artifacts,
}

impl TrialResult {
    /// `None` unless the trial was graded.
    pub fn reward(&self) -> Option<f64> {
        #[derive(Deserialize)]
        struct Rewards {
            reward: f64,
        }
        let rewards: Rewards = serde_json::from_str(self.artifacts.get("reward.json")?).ok()?;
        Some(rewards.reward)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case", deny_unknown_fields)]
pub enum Outcome {
    Candidate {
        patch_ref: Ref,
        tree_digest: Ref,
        baseline_tree_digest: Ref,
    },
    /// The model's doing. It is scored.
    CandidateFailure {
        cause: CandidateCause,
        detail: String,
        exception_type: (),
    },
    /// The bridge's, the engine's or the provider's doing. It is never scored.
    InfrastructureFailure {
        cause: InfrastructureCause,
        detail: String,
        exception_type: Option<String>,
    },
}

impl Outcome {
    /// Whether the cell is done with, as opposed to worth sending again.
    pub fn is_final(&self) -> bool {
        !matches!(self, Self::InfrastructureFailure { .. })
    }

    pub fn kind(&self) -> &'static str {
        match self {
            Self::Candidate { .. } => "candidate",
            Self::CandidateFailure { .. } => "candidate_failure",
            Self::InfrastructureFailure { .. } => "infrastructure_failure",
        }
    }

    /// Empty for a candidate.
    pub fn detail(&self) -> String {
        self.failure().map(|(_, detail)| detail.to_owned()).unwrap_or_default()
    }

    /// The cause as the wire spells it, and the detail.
    pub fn failure(&self) -> Option<(String, &str)> {
        match self {
            Self::Candidate { .. } => None,
            Self::CandidateFailure { cause, detail, .. } => Some((wire_name(cause), detail)),
            Self::InfrastructureFailure { cause, detail, .. } => Some((wire_name(cause), detail)),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum CandidateCause {
    NoSubmission,
    AgentDeadline,
    NonzeroExit,
    MemoryLimit,
    StorageExhausted,
    EscapingSymlink,
    HardLinkSubmission,
    OutOfScopeEdit,
    Traversal,
    NonUtf8Path,
    WorkspaceCapturePermission,
    BinaryPayload,
    OversizedArtifact,
    AggregateArtifactLimit,
    EntryLimit,
    Tampering,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum InfrastructureCause {
    ContainerStart,
    Cancelled,
    HarnessDeadline,
    UnexpectedException,
    Enforcement,
}

/// A count or cost that is not known is null, never 0.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Usage {
    pub prompt_tokens: Option<u64>,
    pub completion_tokens: Option<u64>,
    pub cost_usd: Option<f64>,
    pub requests: u64,
}

/// What was observed of the sandbox. What was not observed is 0, false or `unknown`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Effective {
    pub uid: u32,
    pub gid: u32,
    pub workspace_read_only: bool,
    pub root_read_only: bool,
    /// Always `/submission`: Assay's name for the mount that holds the working copy.
    pub submission_mount: String,
    /// Always `/scratch`, likewise.
    pub scratch_mount: String,
    pub scratch_mount_kind: String,
    pub scratch_quota_mb: u64,
    pub network_policy: String,
    pub cpu_limit: f64,
    pub memory_limit_mb: u64,
    pub pids_limit: u64,
    pub storage_limit_mb: u64,
    pub containers_remaining: u32,
    pub child_processes_remaining: u32,
    /// The engine confirmed that nothing is left.
    pub teardown_completed: bool,
}

impl Default for Effective {
    fn default() -> Self {
        Self {
            uid: 0,
            gid: 0,
            workspace_read_only: false,
            root_read_only: false,
            submission_mount: "/submission".into(),
            scratch_mount: "/scratch".into(),
            scratch_mount_kind: "unknown".into(),
            scratch_quota_mb: 0,
            network_policy: "unknown".into(),
            cpu_limit: 0.0,
            memory_limit_mb: 0,
            pids_limit: 0,
            storage_limit_mb: 0,
            containers_remaining: 0,
            child_processes_remaining: 0,
            teardown_completed: false,
        }
    }
}

/// Stands where evidence was cut.
pub fn cut_mark(bytes: u64) -> String {
    format!("\n[pier-bridge cut {bytes} bytes here]\n")
}

/// Shortens a message to the 2,000 characters that a `detail` may have. The end stays, since it holds the remedy.
pub(super) fn clip_detail(detail: String) -> String {
    if detail.chars().count() <= 2000 {
        return detail;
    }
    let (head, tail) = cut::ends(&detail, &detail, 995);
    format!("{head} [...] {tail}")
}

pub(super) fn wire_name(variant: &impl Serialize) -> String {
    serde_json::json!(variant).as_str().unwrap_or_default().to_owned()
}
