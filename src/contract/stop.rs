//! Why a trial did not end as a candidate. The model's failures and ours are different types.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

use super::{CandidateCause, InfrastructureCause, Outcome, clip_detail};

#[derive(Clone, Debug, PartialEq)]
pub enum Stop {
    /// The model stopped without submitting.
    GaveUp(GaveUp),
    Candidate(CandidateCause, String),
    /// `timeout_s` ran out. Whose failure that is depends on the agent.
    Deadline,
    /// The guard or the sandbox failed.
    Fault(Fault, String),
    ContainerStart(String),
    Cancelled,
    /// The kind of exception, and its message.
    Exception(&'static str, String),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum GaveUp {
    TurnLimit,
    CostLimit,
    NoToolCall,
    EmptyReply,
    InvalidToolCall,
    OutputTokenLimit,
    ConversationLimit,
    RequestLimit,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fault {
    TransportFailure,
    ProviderResponse,
    ProviderError,
    ProviderIdentity,
    ProviderUsage,
    UnexpectedField,
    ResponseLimit,
    RouteClosed,
    RunBudget,
    SandboxFailure,
}

impl Fault {
    pub fn because(self, words: impl Display) -> Stop {
        Stop::Fault(self, words.to_string())
    }
}

impl CandidateCause {
    pub fn because(self, detail: impl Display) -> Stop {
        Stop::Candidate(self, detail.to_string())
    }
}

impl From<GaveUp> for Stop {
    fn from(reason: GaveUp) -> Self {
        Self::GaveUp(reason)
    }
}

impl Stop {
    /// `model_sets_the_pace` is false for the `completion` agent, which can only be kept waiting by its provider.
    pub fn into_outcome(self, model_sets_the_pace: bool) -> Outcome {
        use InfrastructureCause::{Cancelled, ContainerStart, Enforcement, HarnessDeadline, UnexpectedException};
        let scored =
            |cause, detail| Outcome::CandidateFailure { cause, detail: clip_detail(detail), exception_type: () };
        let unscored = |cause, detail, exception_type| Outcome::InfrastructureFailure {
            cause,
            detail: clip_detail(detail),
            exception_type,
        };
        let too_late = || "limits.timeout_s ran out".to_owned();
        match self {
            Self::GaveUp(reason) => scored(
                CandidateCause::NoSubmission,
                format!("agent stopped without submitting: {}", wire_name(&reason)),
            ),
            Self::Candidate(cause, detail) => scored(cause, detail),
            Self::Deadline if model_sets_the_pace => scored(CandidateCause::AgentDeadline, too_late()),
            Self::Deadline => unscored(HarnessDeadline, too_late(), None),
            Self::Fault(fault, words) => {
                unscored(Enforcement, format!("agent loop stopped: {}: {words}", wire_name(&fault)), None)
            }
            Self::ContainerStart(detail) => unscored(ContainerStart, detail, None),
            Self::Cancelled => unscored(Cancelled, "the trial was cancelled".into(), None),
            Self::Exception(kind, detail) => unscored(UnexpectedException, detail, Some(kind.into())),
        }
    }
}

pub(super) fn wire_name(variant: &impl Serialize) -> String {
    serde_json::json!(variant).as_str().unwrap_or_default().to_owned()
}
