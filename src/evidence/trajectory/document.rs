//! `trajectory.json`. It is also the recording that `--replay` reads.

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::history::{Event, Trajectory, usage_of, was_sent};
use super::turns::{UserTurn, user_turns};
use crate::chat::Message;
use crate::contract::{Outcome, Usage};
use crate::evidence::call::{Answer, Call};
use crate::evidence::cut::Cut::{Items, Text};
use crate::evidence::cut::json_to_fit;

pub const TRAJECTORY_FORMAT: &str = "pier-bridge-trajectory/2";

#[derive(Serialize)]
struct Document<'a> {
    format: &'static str,
    messages: &'a [Message],
    responses: &'a [Call],
    events: Vec<Listed<'a>>,
    turns: Vec<UserTurn<'a>>,
    actual_usage: ActualUsage,
    timed_out: bool,
}

#[derive(Serialize)]
struct ActualUsage {
    #[serde(flatten)]
    usage: Usage,
    tool_calls: usize,
    /// Assay's name for calls of a tool that this bridge does not have.
    codeintel_queries: u64,
}

#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
enum Listed<'a> {
    /// One for each attempt, so those of a call that was sent again share their turn.
    ModelRequest {
        turn: u32,
        prompt_tokens: Option<u64>,
        completion_tokens: Option<u64>,
        finish_reason: Option<String>,
        tool_calls: Option<usize>,
        generation_id: Option<&'a str>,
        http_status: Option<u16>,
        billing: &'static str,
    },
    Stopped {
        turn: u32,
        cause: &'a str,
        requests: u64,
    },
    #[serde(untagged)]
    Recorded(&'a Event),
}

impl Trajectory {
    /// Cut to fit.
    pub fn to_json(&self, outcome: &Outcome, max_bytes: usize) -> String {
        let stop_cause = stop_cause(outcome);
        let usage = usage_of(&self.responses);
        let mut turns = user_turns(self);
        let tool_calls = turns.iter().map(|turn| turn.tool_calls.len()).sum();
        let mut events = list_events(self);
        if let (Some(cause), Some(last_turn)) = (stop_cause.as_deref(), turns.last_mut()) {
            last_turn.stop_cause = Some(cause);
            let turn = self.responses.last().map_or(0, |call| call.turn);
            events.push(Listed::Stopped { turn, cause, requests: usage.requests });
        }
        let document = Document {
            format: TRAJECTORY_FORMAT,
            messages: &self.messages,
            responses: &self.responses,
            events,
            turns,
            actual_usage: ActualUsage { usage, tool_calls, codeintel_queries: 0 },
            timed_out: self.timed_out,
        };
        let whole = serde_json::to_string(&document).expect("a trajectory is plain data");
        if whole.len() <= max_bytes {
            return whole;
        }
        drop(whole);
        // The text in `turns` is a copy. `responses` is all that a replay has, but a part of it is of no use.
        let mut cuts = vec![Text("turns"), Text("events"), Text("messages")];
        cuts.extend([Items("messages", 0), Items("events", 0), Items("turns", 0)]);
        let can_be_replayed = json!(self.responses).to_string().len() < max_bytes;
        cuts.insert(if can_be_replayed { cuts.len() } else { 1 }, Items("responses", 0));
        json_to_fit(json!(document), max_bytes, "cut", &cuts)
    }
}

/// The most exact name of a failure, such as `turn_limit`. The wire has those at the start of `detail`.
pub fn stop_cause(outcome: &Outcome) -> Option<String> {
    let (cause, detail) = outcome.failure()?;
    let openings = ["agent stopped without submitting: ", "agent loop stopped: "];
    let reason = openings.iter().find_map(|opening| detail.strip_prefix(opening)?.split(':').next());
    Some(reason.map_or(cause, str::to_owned))
}

/// The recorded events, with the model's requests in their places among them.
fn list_events(trajectory: &Trajectory) -> Vec<Listed<'_>> {
    let mut listed = Vec::new();
    let mut recorded = trajectory.events.iter().peekable();
    for (index, call) in trajectory.responses.iter().enumerate() {
        while let Some(event) = recorded.next_if(|event| event.after_responses <= index) {
            listed.push(Listed::Recorded(event));
        }
        if was_sent(call) {
            listed.push(model_request(call, &trajectory.messages));
        }
    }
    listed.extend(recorded.map(Listed::Recorded));
    listed
}

fn model_request<'a>(call: &'a Call, messages: &[Message]) -> Listed<'a> {
    let (http_status, finish_reason) = match &call.answer {
        Answer::Http { status, body } => (Some(*status), finish_reason(body)),
        _ => (None, None),
    };
    Listed::ModelRequest {
        turn: call.turn,
        prompt_tokens: call.tokens.prompt_tokens,
        completion_tokens: call.tokens.completion_tokens,
        finish_reason,
        tool_calls: call.message.map(|index| messages[index].tool_calls.len()),
        generation_id: call.generation_id.as_deref(),
        http_status,
        billing: if call.cost_usd.is_some() { "measured" } else { "uncertain" },
    }
}

/// In the words of the response's own API.
fn finish_reason(body: &str) -> Option<String> {
    #[derive(Deserialize)]
    struct Finished {
        #[serde(default)]
        choices: Vec<Choice>,
        stop_reason: Option<String>,
    }
    #[derive(Deserialize)]
    struct Choice {
        finish_reason: Option<String>,
    }

    let mut response: Finished = serde_json::from_str(body).ok()?;
    response.choices.pop().map_or(response.stop_reason, |choice| choice.finish_reason)
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::chat::{Role, ToolCall};
    use crate::contract::{GaveUp, Ref, Stop};

    /// Ten turns, each with a response and a tool's reply of these sizes.
    fn cut_to(max_bytes: usize, response_bytes: usize, reply_bytes: usize) -> Value {
        let mut trajectory = Trajectory::default();
        for turn in 1..=10 {
            let call = Call::new(turn, Ref::of(""), Answer::Http { status: 200, body: "b".repeat(response_bytes) });
            trajectory.responses.push(Call { message: Some(trajectory.messages.len()), ..call });
            let tool_calls = vec![ToolCall::new("c", "run_command", "{}")];
            trajectory.messages.push(Message { role: Role::Assistant, tool_calls, ..Message::default() });
            trajectory.messages.push(Message::tool_reply("c", "r".repeat(reply_bytes)));
        }
        let text = trajectory.to_json(&Stop::from(GaveUp::TurnLimit).into_outcome(), max_bytes);
        assert!(text.len() <= max_bytes);
        serde_json::from_str(&text).unwrap()
    }

    #[test]
    fn what_is_cut_is_what_is_least_missed() {
        // The sizes of a response and a reply; then the responses left, and whether the messages are whole.
        let cases = [(100, 100, 10, true), (100, 6000, 10, true), (100, 60_000, 10, false), (20_000, 100, 4, true)];
        for (response_bytes, reply_bytes, responses, has_whole_messages) in cases {
            let document = cut_to(100_000, response_bytes, reply_bytes);
            assert_eq!(document["responses"].as_array().unwrap().len(), responses);
            assert_eq!(document["messages"][19]["content"].as_str().unwrap().len() == reply_bytes, has_whole_messages);
            assert_eq!(document["turns"][0]["tool_calls"].as_array().unwrap().len(), 10);
            assert_eq!(document["turns"][0]["stop_cause"], "turn_limit");
            assert_eq!(document["actual_usage"]["requests"], 10);
        }
    }
}
