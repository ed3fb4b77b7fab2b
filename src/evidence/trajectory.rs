//! `trajectory.json`: the conversation, and every raw response. It is also the recording that `--replay` reads.

use std::sync::{Mutex, MutexGuard, PoisonError};

use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Attempt;
use super::call::{Answer, Call, Tokens};
use super::cut::{Cut, json_to_fit};
use crate::contract::{Fault, Outcome, Ref, Usage};

pub const FORMAT: &str = "pier-bridge-trajectory/1";

#[derive(Default, Serialize)]
pub struct Trajectory {
    /// In chat format, each once.
    pub messages: Vec<Value>,
    /// In the order in which they ended.
    pub responses: Vec<Call>,
    pub events: Vec<Value>,
    /// `timeout_s` ended the trial.
    pub timed_out: bool,
}

/// The part of a stored trajectory that a replay needs.
#[derive(Deserialize)]
pub struct Recording {
    pub format: String,
    pub responses: Vec<Call>,
    #[serde(default)]
    pub timed_out: bool,
}

impl Recording {
    pub fn parse(json: &str) -> Result<Self, String> {
        let recording: Self = serde_json::from_str(json).map_err(|error| error.to_string())?;
        if recording.format == FORMAT {
            return Ok(recording);
        }
        Err(format!("its format is {:?}, and this bridge reads {FORMAT}", recording.format))
    }
}

/// What the trajectory adds to `result.json`.
#[derive(Serialize)]
pub struct TrajectoryFacts {}

impl Trajectory {
    pub fn facts(&self) -> TrajectoryFacts {
        TrajectoryFacts {}
    }

    /// `trajectory.json`, cut to fit.
    pub fn to_json(&self, _outcome: &Outcome, max_bytes: usize) -> String {
        let mut document = json!(self);
        document["format"] = FORMAT.into();
        let cuts =
            [Cut::Text("messages"), Cut::Items("events", 0), Cut::Items("messages", 0), Cut::Items("responses", 0)];
        json_to_fit(document, max_bytes, "cut", &cuts)
    }

    pub fn sent_calls(&self) -> impl Iterator<Item = &Call> {
        self.responses.iter().filter(|call| !matches!(call.answer, Answer::Refused { .. }))
    }

    pub fn usage(&self) -> Option<Usage> {
        self.sent_calls().next()?;
        Some(Usage {
            prompt_tokens: self.total(|tokens| tokens.prompt_tokens),
            completion_tokens: self.total(|tokens| tokens.completion_tokens),
            cost_usd: self.sent_calls().map(|call| call.cost_usd).sum::<Option<Decimal>>().and_then(to_float),
            requests: self.sent_calls().count() as u64,
        })
    }

    pub fn total(&self, count: impl Fn(&Tokens) -> Option<u64>) -> Option<u64> {
        self.sent_calls().try_fold(0, |sum: u64, call| sum.checked_add(count(&call.tokens)?))
    }
}

/// Through text, which gives the nearest float.
pub fn to_float(money: Decimal) -> Option<f64> {
    money.to_string().parse().ok()
}

/// A trajectory as it grows. With an output directory, each addition goes to disk too.
pub struct Record {
    trajectory: Mutex<Trajectory>,
    pub attempt: Option<Attempt>,
}

impl Record {
    pub fn new(attempt: Option<Attempt>) -> Self {
        Self { trajectory: Mutex::default(), attempt }
    }

    pub fn trajectory(&self) -> MutexGuard<'_, Trajectory> {
        self.trajectory.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `from_call` is the call that produced an assistant message.
    pub fn message(&self, message: Value, from_call: Option<usize>) {
        self.journal(|| json!({"message": message}));
        let mut trajectory = self.trajectory();
        let index = trajectory.messages.len();
        trajectory.messages.push(message);
        if let Some(call) = from_call.and_then(|call| trajectory.responses.get_mut(call)) {
            call.message = Some(index);
        }
    }

    /// Returns the call's index.
    pub fn call(&self, call: Call) -> usize {
        self.journal(|| json!({"response": call}));
        let mut trajectory = self.trajectory();
        trajectory.responses.push(call);
        trajectory.responses.len() - 1
    }

    pub fn event(&self, kind: &str, detail: Value) {
        let mut trajectory = self.trajectory();
        let event = json!({"kind": kind, "after_messages": trajectory.messages.len(), "detail": detail});
        self.journal(|| json!({"event": event}));
        trajectory.events.push(event);
    }

    fn journal(&self, entry: impl FnOnce() -> Value) {
        if let Some(attempt) = &self.attempt {
            attempt.journal(&entry());
        }
    }
}
