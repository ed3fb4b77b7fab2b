//! `result.json` and `reward.json`: what a result says of a trial beyond its outcome.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::ledger::Spend;
use super::trajectory::TrajectoryFacts;
use crate::contract::{Fault, ModelFailure, OurFailure, Ref, Stop};

/// The whole of `result.json`.
#[derive(Serialize)]
pub(super) struct ResultDocument<'a> {
    /// `Submitted`, or the cause.
    pub exit_status: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    pub requests: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub baseline_tree_digest: Option<&'a Ref>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tree_digest: Option<&'a Ref>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session: Option<&'a str>,
    #[serde(flatten)]
    pub facts: &'a Facts,
    #[serde(flatten)]
    pub of_trajectory: TrajectoryFacts,
    #[serde(skip_serializing_if = "is_zero")]
    pub files_omitted: usize,
}

/// The members that only the trial knows.
#[derive(Default, Serialize)]
pub struct Facts {
    pub summary: Option<String>,
    pub agent: String,
    pub replayed: bool,
    /// The request has a verifier.
    pub graded: bool,
    /// Of all attempts at the trial.
    pub spend: Spend,
    pub oom_kills: u64,
    pub first_divergence: Option<Divergence>,
    pub left_out: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub halt: Option<Fault>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent_exit_status: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timings: Option<Timings>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peak_memory_bytes: Option<u64>,
}

/// The first replayed call whose request differed from the recorded one.
#[derive(Serialize)]
pub struct Divergence {
    pub call: u32,
}

/// On the wall's clock.
#[derive(Serialize)]
pub struct Timings {
    start_s: f64,
    agent_s: f64,
    capture_s: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    verify_s: Option<f64>,
}

impl Timings {
    pub fn new(start: Duration, agent: Duration, capture: Duration, verify: Option<Duration>) -> Self {
        let seconds = |time: Duration| time.as_millis() as f64 / 1000.0;
        Self {
            start_s: seconds(start),
            agent_s: seconds(agent),
            capture_s: seconds(capture),
            verify_s: verify.map(seconds),
        }
    }
}

/// `reward.json`. Every value is a number.
#[derive(Clone, Serialize, Deserialize)]
pub struct Rewards {
    pub reward: Value,
    #[serde(flatten)]
    pub others: Map<String, Value>,
}

impl Rewards {
    pub fn zero() -> Self {
        Self { reward: 0.into(), others: Map::new() }
    }
}

/// The code that a `no_submission` or an `enforcement` has in its `detail`.
pub fn reason(stop: &Stop) -> Option<String> {
    let code = match stop {
        Stop::Model(ModelFailure::GaveUp(reason)) => json!(reason),
        Stop::Ours(OurFailure::Fault(fault, _)) => json!(fault),
        _ => return None,
    };
    code.as_str().map(str::to_owned)
}

fn is_zero(count: &usize) -> bool {
    *count == 0
}
