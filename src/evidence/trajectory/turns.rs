//! The trajectory as Assay's metrics read it: tool calls by turn of the user's. One such turn spans many model calls.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use serde::{Serialize, Serializer};
use serde_json::Value;

use super::history::{Event, Start, Trajectory, arguments_object, usage_of};
use crate::chat::{Message, ToolCall};
use crate::contract::Usage;

#[derive(Serialize)]
pub(super) struct UserTurn<'a> {
    /// `T1` is the task, and the later ones are follow-ups.
    turn: String,
    pub tool_calls: Vec<ToolUse<'a>>,
    submission: Option<&'a Value>,
    usage: Usage,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stop_cause: Option<&'a str>,
}

#[derive(Serialize)]
pub(super) struct ToolUse<'a> {
    id: &'a str,
    name: &'a str,
    #[serde(serialize_with = "as_object")]
    arguments: &'a str,
    /// `None` if the trial ended first.
    returned_text: Option<Cow<'a, str>>,
    exit_code: Option<i32>,
    truncated: bool,
}

/// What the trajectory adds to `result.json`. From `submissions` on, the names are Assay's.
#[derive(Serialize)]
pub struct TrajectoryFacts {
    continued: bool,
    restarted: bool,
    rebuild_divergences: usize,
    submissions: Vec<Value>,
    run_command_calls: usize,
    /// Neither bridge works out which files a command touches, so these are all of them.
    run_command_scope_unclassified: usize,
    run_command_scope_unclassified_rate: Option<f64>,
    read_calls: usize,
    truncated_reads: usize,
    truncated_read_rate: Option<f64>,
}

impl Trajectory {
    pub fn facts(&self) -> TrajectoryFacts {
        let turns = user_turns(self);
        let uses_of = |name| turns.iter().flat_map(|turn| &turn.tool_calls).filter(move |tool| tool.name == name);
        let commands = uses_of("run_command").count();
        let reads = uses_of("read_file").count();
        let truncated_reads = uses_of("read_file").filter(|read| read.truncated).count();
        TrajectoryFacts {
            continued: self.start == Start::Continued,
            restarted: self.start == Start::Restarted,
            rebuild_divergences: self.events_of(Event::REBUILD_DIVERGED).count(),
            submissions: turns.iter().filter_map(|turn| turn.submission.cloned()).collect(),
            run_command_calls: commands,
            run_command_scope_unclassified: commands,
            run_command_scope_unclassified_rate: (commands > 0).then_some(1.0),
            read_calls: reads,
            truncated_reads,
            truncated_read_rate: (reads > 0).then(|| truncated_reads as f64 / reads as f64),
        }
    }
}

/// Never empty.
pub(super) fn user_turns(trajectory: &Trajectory) -> Vec<UserTurn<'_>> {
    let marks = Marks::of(trajectory);
    let mut starts = vec![(0, 0)];
    for follow_up in trajectory.events_of(Event::FOLLOW_UP) {
        starts.push((follow_up.after_messages, follow_up.after_responses));
    }
    let end = (trajectory.messages.len(), trajectory.responses.len());
    let mut submissions = trajectory.events_of(Event::SUBMITTED);

    let mut turns = Vec::new();
    for (index, &(first_message, first_response)) in starts.iter().enumerate() {
        let (message_end, response_end) = starts.get(index + 1).copied().unwrap_or(end);
        let messages = trajectory.messages[..message_end].iter().enumerate().skip(first_message);
        let mut tool_calls = tool_uses(messages, &marks);
        let submission = submissions.next().map(|event| &event.detail);
        let last_is_unanswered = |tool: &&mut ToolUse| tool.name == "submit_output" && tool.returned_text.is_none();
        if let (Some(_), Some(submit)) = (submission, tool_calls.last_mut().filter(last_is_unanswered)) {
            submit.returned_text = Some("submitted".into());
            submit.exit_code = Some(0);
        }
        let usage = usage_of(&trajectory.responses[first_response..response_end]);
        turns.push(UserTurn { turn: format!("T{}", index + 1), tool_calls, submission, usage, stop_cause: None });
    }
    turns
}

/// Indexes of messages.
struct Marks {
    /// The model wrote these, and their calls were meant to run. Those of a message prefix were not.
    acted_on: HashSet<usize>,
    truncated: HashSet<usize>,
}

impl Marks {
    fn of(trajectory: &Trajectory) -> Self {
        let marked = |kind| trajectory.events_of(kind).filter_map(|event| event.after_messages.checked_sub(1));
        let mut acted_on: HashSet<_> = trajectory.responses.iter().filter_map(|call| call.message).collect();
        for cut_off in marked(Event::OUTPUT_CUT_OFF) {
            acted_on.remove(&cut_off);
        }
        Self { acted_on, truncated: marked(Event::TOOL_OUTPUT_TRUNCATED).collect() }
    }
}

fn tool_uses<'a>(messages: impl Iterator<Item = (usize, &'a Message)>, marks: &Marks) -> Vec<ToolUse<'a>> {
    let mut uses = Vec::new();
    // Ids can repeat, even within a message. Each list has the next one to be answered last.
    let mut unanswered: HashMap<&str, Vec<usize>> = HashMap::new();
    for (index, message) in messages {
        if marks.acted_on.contains(&index) {
            for (position, call) in message.tool_calls.iter().enumerate().rev() {
                unanswered.entry(&call.id).or_default().push(uses.len() + position);
            }
            uses.extend(message.tool_calls.iter().map(ToolUse::unanswered));
        }
        let Some(id) = message.tool_call_id.as_deref() else { continue };
        let Some(answered) = unanswered.get_mut(id).and_then(Vec::pop) else { continue };
        let tool = &mut uses[answered];
        let text = message.text();
        tool.exit_code = exit_code(&text);
        tool.returned_text = Some(text);
        tool.truncated = marks.truncated.contains(&index);
    }
    uses
}

impl<'a> ToolUse<'a> {
    fn unanswered(call: &'a ToolCall) -> Self {
        let ToolCall { id, name, arguments, .. } = call;
        Self { id, name, arguments, returned_text: None, exit_code: None, truncated: false }
    }
}

fn exit_code(reply: &str) -> Option<i32> {
    reply.lines().next()?.strip_prefix("exit=")?.parse().ok()
}

fn as_object<S: Serializer>(arguments: &&str, serializer: S) -> Result<S::Ok, S::Error> {
    arguments_object(arguments).serialize(serializer)
}
