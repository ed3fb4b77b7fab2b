//! What was said in a trial, every raw response, and what else happened on the way.

use std::borrow::Cow;

use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::chat::Message;
use crate::contract::Usage;
use crate::evidence::call::{Answer, Call, Tokens};

/// Arguments that nest deeper would make the document around them unreadable for most JSON parsers.
const MAX_ARGUMENT_DEPTH: usize = 64;

#[derive(Default)]
pub struct Trajectory {
    /// Each once.
    pub messages: Vec<Message>,
    /// In the order in which they ended.
    pub responses: Vec<Call>,
    pub events: Vec<Event>,
    /// `timeout_s` ended the trial.
    pub timed_out: bool,
    pub start: Start,
}

/// What became of the calls of earlier attempts at the same trial.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Start {
    /// There were none.
    #[default]
    Fresh,
    Continued,
    /// They were thrown away.
    Restarted,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Event {
    pub kind: Cow<'static, str>,
    /// The latest model call's.
    #[serde(default)]
    pub turn: u32,
    pub after_messages: usize,
    #[serde(skip)]
    pub after_responses: usize,
    pub detail: Value,
}

/// The kinds that are read back. The first two are about the message just before them.
impl Event {
    pub const OUTPUT_CUT_OFF: &str = "output_cut_off";
    pub const TOOL_OUTPUT_TRUNCATED: &str = "tool_output_truncated";
    /// Its detail is the submission.
    pub const SUBMITTED: &str = "submitted";
    /// The next message starts a new turn of the user's.
    pub const FOLLOW_UP: &str = "follow_up";
    /// A tool call that was run again did not end as it had before.
    pub const REBUILD_DIVERGED: &str = "rebuild_diverged";
}

impl Trajectory {
    /// `None` if no call was sent.
    pub fn usage(&self) -> Option<Usage> {
        Some(usage_of(&self.responses)).filter(|usage| usage.requests > 0)
    }

    pub fn total(&self, count: impl Fn(&Tokens) -> Option<u64>) -> Option<u64> {
        total(&self.responses, count)
    }

    pub(super) fn events_of(&self, kind: &str) -> impl Iterator<Item = &Event> {
        self.events.iter().filter(move |event| event.kind == kind)
    }
}

pub(super) fn usage_of(calls: &[Call]) -> Usage {
    let cost: Option<Decimal> = sent(calls).map(|call| call.cost_usd).sum();
    Usage {
        prompt_tokens: total(calls, |tokens| tokens.prompt_tokens),
        completion_tokens: total(calls, |tokens| tokens.completion_tokens),
        cost_usd: cost.and_then(to_float),
        requests: sent(calls).count() as u64,
    }
}

pub(super) fn was_sent(call: &Call) -> bool {
    !matches!(call.answer, Answer::Refused { .. })
}

fn sent(calls: &[Call]) -> impl Iterator<Item = &Call> {
    calls.iter().filter(|call| was_sent(call))
}

/// `None` unless every call's count is known.
fn total(calls: &[Call], count: impl Fn(&Tokens) -> Option<u64>) -> Option<u64> {
    sent(calls).try_fold(0, |sum: u64, call| sum.checked_add(count(&call.tokens)?))
}

/// Through text, which gives the nearest float.
pub fn to_float(money: Decimal) -> Option<f64> {
    money.to_string().parse().ok()
}

/// A tool call's arguments, if they are a JSON object that a document can hold.
pub fn arguments_object(arguments: &str) -> Option<Value> {
    let parsed: Value = serde_json::from_str(arguments).ok()?;
    (parsed.is_object() && depth(&parsed) <= MAX_ARGUMENT_DEPTH).then_some(parsed)
}

fn depth(value: &Value) -> usize {
    let deepest = match value {
        Value::Array(items) => items.iter().map(depth).max(),
        Value::Object(members) => members.values().map(depth).max(),
        _ => return 0,
    };
    1 + deepest.unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_shallow_object_counts_as_arguments() {
        let nested = |levels| format!(r#"{{"a":{}{}}}"#, "[".repeat(levels), "]".repeat(levels));
        let cases = [
            (r#"{"a":1}"#.to_owned(), true),
            (nested(63), true),
            (nested(64), false),
            (nested(130), false),
            (format!(r#"{{"a":{}}}"#, "9".repeat(401)), false),
            ("[]".to_owned(), false),
            (String::new(), false),
        ];
        for (arguments, is_object) in cases {
            assert_eq!(arguments_object(&arguments).is_some(), is_object, "{arguments}");
        }
    }
}
