//! Why a trial did not end as a candidate. The model's failures and ours are different types.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

use super::result::{CandidateCause, InfrastructureCause, Outcome, clip_detail, wire_name};

#[derive(Clone, Debug, PartialEq)]
pub enum Stop {
    Model(ModelFailure),
    Ours(OurFailure),
}

/// The model's doing. It is scored.
#[derive(Clone, Debug, PartialEq)]
pub enum ModelFailure {
    /// It stopped without submitting.
    GaveUp(GaveUp),
    /// `timeout_s` ran out.
    Deadline,
    /// It broke a rule, or ran into a limit of the sandbox.
    Offence(CandidateCause, String),
}

/// The doing of the bridge, the engine, the provider or the task. It is never scored.
#[derive(Clone, Debug, PartialEq)]
pub enum OurFailure {
    /// The guard or the sandbox failed.
    Fault(Fault, String),
    ContainerStart(String),
    Cancelled,
    /// `timeout_s` ran out, though only the provider can have used it.
    Deadline,
    /// The kind of exception, and its message.
    Exception(&'static str, String),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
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
    /// A reply was over `max_response_bytes`.
    OutputSizeLimit,
    /// The provider's filter stopped the conversation that the model had made.
    ContentFilter,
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
    /// `max_cost_usd` ran out, though not through the model's answers.
    TrialBudget,
    /// One of OpenRouter's plugins touched a call.
    ProviderPlugin,
    /// Under `--halt`, in place of `RunBudget`.
    BudgetExhausted,
    /// Under `--halt`, a call's cost was unknown or above its worst case.
    BillingUncertain,
    SandboxFailure,
    /// The verifier gives no reward on the untouched task either.
    VerifierFailure,
}

impl Fault {
    pub fn because(self, words: impl Display) -> Stop {
        OurFailure::Fault(self, words.to_string()).into()
    }
}

impl CandidateCause {
    pub fn because(self, detail: impl Display) -> Stop {
        ModelFailure::Offence(self, detail.to_string()).into()
    }
}

impl From<GaveUp> for Stop {
    fn from(reason: GaveUp) -> Self {
        ModelFailure::GaveUp(reason).into()
    }
}

impl From<ModelFailure> for Stop {
    fn from(failure: ModelFailure) -> Self {
        Self::Model(failure)
    }
}

impl From<OurFailure> for Stop {
    fn from(failure: OurFailure) -> Self {
        Self::Ours(failure)
    }
}

const TOO_LATE: &str = "limits.timeout_s ran out";
const GAVE_UP: &str = "agent stopped without submitting: ";
const LOOP_STOPPED: &str = "agent loop stopped: ";

impl Stop {
    /// Reads an outcome's `detail` back, if that is of a `GaveUp` or a `Fault`.
    pub fn from_detail(detail: &str) -> Option<Self> {
        if let Some(reason) = detail.strip_prefix(GAVE_UP) {
            let reason: GaveUp = serde_json::from_value(reason.into()).ok()?;
            return Some(reason.into());
        }
        let (fault, words) = detail.strip_prefix(LOOP_STOPPED)?.split_once(": ")?;
        let fault: Fault = serde_json::from_value(fault.into()).ok()?;
        Some(fault.because(words))
    }

    pub fn into_outcome(self) -> Outcome {
        match self {
            Self::Model(failure) => failure.into_outcome(),
            Self::Ours(failure) => failure.into_outcome(),
        }
    }
}

impl ModelFailure {
    pub fn into_outcome(self) -> Outcome {
        let (cause, detail) = match self {
            Self::GaveUp(reason) => (CandidateCause::NoSubmission, format!("{GAVE_UP}{}", wire_name(&reason))),
            Self::Deadline => (CandidateCause::AgentDeadline, TOO_LATE.into()),
            Self::Offence(cause, detail) => (cause, detail),
        };
        Outcome::CandidateFailure { cause, detail: clip_detail(detail), exception_type: () }
    }
}

impl OurFailure {
    pub fn into_outcome(self) -> Outcome {
        use InfrastructureCause::{Cancelled, ContainerStart, Enforcement, HarnessDeadline, UnexpectedException};
        let (cause, detail, exception_type) = match self {
            Self::Fault(fault, words) => (Enforcement, format!("{LOOP_STOPPED}{}: {words}", wire_name(&fault)), None),
            Self::ContainerStart(detail) => (ContainerStart, detail, None),
            Self::Cancelled => (Cancelled, "the trial was cancelled".into(), None),
            Self::Deadline => (HarnessDeadline, TOO_LATE.into(), None),
            Self::Exception(kind, detail) => (UnexpectedException, detail, Some(kind.into())),
        };
        Outcome::InfrastructureFailure { cause, detail: clip_detail(detail), exception_type }
    }
}
