//! One cell's recorded calls, and how its trial ended.

use std::collections::VecDeque;

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::errors::Trouble;
use super::guard::Failure;
use crate::contract::{CallLimits, Fault, GaveUp, ModelFailure, OurFailure, Ref, Stop};
use crate::evidence::{Answer, Call, TRAJECTORY_FORMAT};

pub const FIRST_FORMAT: &str = "pier-bridge-trajectory/1";

/// Calls that were made before, and are served in place of new ones.
#[derive(Default, Deserialize)]
#[serde(transparent)]
pub struct Recorded(pub VecDeque<Call>);

impl Recorded {
    /// The call with the same request, since calls that overlap can come in another order than they ended in.
    /// Else the next: requests differ whenever a tool's output does.
    pub fn take(&mut self, request: &Ref) -> Option<Call> {
        let same = self.0.iter().position(|call| call.request_digest == *request);
        self.0.remove(same.unwrap_or(0))
    }

    /// The attempt that followed a failed one.
    pub fn take_next_attempt(&mut self, turn: u32) -> Option<Call> {
        let next = self.0.iter().position(|call| call.turn == turn)?;
        self.0.remove(next)
    }
}

pub struct Recording {
    pub calls: Recorded,
    pub timed_out: bool,
    pub is_of_first_release: bool,
    /// If a call or a limit on calls ended the trial.
    ending: Option<Stop>,
    limits: Limits,
}

#[derive(Default, Deserialize)]
struct Limits {
    max_cost_usd: Option<f64>,
    max_request_bytes: Option<usize>,
}

#[derive(Deserialize)]
struct Line {
    outcome: Outcome,
    artifacts: Artifacts,
}

#[derive(Deserialize)]
struct Outcome {
    #[serde(default)]
    detail: String,
}

#[derive(Deserialize)]
struct Artifacts {
    #[serde(rename = "trajectory.json")]
    trajectory: String,
    #[serde(rename = "configuration.json", default)]
    configuration: String,
}

#[derive(Deserialize)]
struct Trajectory {
    format: String,
    responses: Recorded,
    #[serde(default)]
    timed_out: bool,
}

#[derive(Default, Deserialize)]
struct Configuration {
    agent: Limits,
}

impl Recording {
    pub fn parse(line: &[u8]) -> Result<Self> {
        let Line { outcome, artifacts } = serde_json::from_slice(line)?;
        let Trajectory { format, responses, timed_out } = serde_json::from_str(&artifacts.trajectory)?;
        ensure!(
            format == TRAJECTORY_FORMAT || format == FIRST_FORMAT,
            "its format is {format:?}, and this bridge reads up to {TRAJECTORY_FORMAT}"
        );
        let configuration: Configuration = serde_json::from_str(&artifacts.configuration).unwrap_or_default();
        Ok(Self {
            calls: responses,
            timed_out,
            is_of_first_release: format == FIRST_FORMAT,
            ending: Stop::from_detail(&outcome.detail).filter(is_about_calls),
            limits: configuration.agent,
        })
    }

    /// How the trial ends when it asks for more calls than were recorded. `None` if nothing explains that.
    pub fn ending_without_a_call(&self, limits: &CallLimits) -> Option<Stop> {
        if self.timed_out {
            return Some(ModelFailure::Deadline.into());
        }
        let applies = match self.ending.as_ref()? {
            // The first release's worst case was larger, and its requests smaller. A raised limit explains nothing.
            Stop::Model(ModelFailure::GaveUp(GaveUp::CostLimit)) => {
                self.limits.max_cost_usd.is_none_or(|cap| limits.max_cost_usd <= cap)
            }
            Stop::Model(ModelFailure::GaveUp(GaveUp::RequestLimit)) => {
                self.limits.max_request_bytes.is_none_or(|cap| limits.max_request_bytes <= cap)
            }
            Stop::Model(_) => false,
            // The agent gave up on a call that was kept waiting.
            Stop::Ours(_) => !self.is_of_first_release,
        };
        self.ending.clone().filter(|_| applies)
    }

    /// The recorded ending, if it came from the call just taken and the guard alone cannot find it again.
    pub fn overrule(&self, failure: Option<&Failure>, is_router: bool) -> Option<Stop> {
        if self.calls.0.iter().any(|call| !call.late) {
            return None;
        }
        let ending = self.ending.as_ref()?;
        let applies = match ending {
            // These two depend on other trials, and on the run's options.
            Stop::Ours(OurFailure::Fault(Fault::BillingUncertain, _)) => true,
            Stop::Ours(OurFailure::Fault(Fault::ProviderIdentity, _)) => {
                !is_router || (self.is_of_first_release && failure.is_some())
            }
            _ if !self.is_of_first_release => false,
            // The first release read errors by other rules, and could not parse all that a model may write.
            Stop::Ours(OurFailure::Fault(Fault::ProviderResponse, _)) => true,
            Stop::Model(ModelFailure::GaveUp(GaveUp::CostLimit | GaveUp::RequestLimit | GaveUp::TurnLimit)) => false,
            _ => failure.is_some(),
        };
        applies.then(|| ending.clone())
    }

    /// The first release told a relayed agent of any 400, and of some 404s, unless `overrule` says otherwise.
    pub fn trouble_as_recorded(&self, trouble: Trouble, answer: &Answer) -> Trouble {
        match answer {
            Answer::Http { status: 400 | 404 | 413 | 422, .. } if self.is_of_first_release => Trouble::BadRequest,
            _ => trouble,
        }
    }
}

fn is_about_calls(stop: &Stop) -> bool {
    match stop {
        Stop::Ours(OurFailure::Fault(Fault::SandboxFailure | Fault::VerifierFailure, _)) => false,
        // The recording is itself a replay that ran out.
        Stop::Ours(OurFailure::Fault(_, words)) => !words.starts_with("--replay"),
        _ => true,
    }
}
