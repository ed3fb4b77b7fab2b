//! `turns.jsonl`: an attempt as it happens, from which a later attempt can go on.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, Write};
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::chat::{Message, Role};
use crate::contract::Ref;
use crate::evidence::call::{Answer, Call};
use crate::evidence::trajectory::Event;

/// One line.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum JournalLine<'a> {
    /// The first line, which the first release did not write.
    Start(Cow<'a, Cell>),
    Message(Cow<'a, Message>),
    Response(Cow<'a, Call>),
    Event(Cow<'a, Event>),
    /// How much of `timeout_s` is gone.
    Used(Duration),
    Ended(AgentEnding),
}

/// What an attempt or a stored result is of. It is also `cell.json`.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Cell {
    #[serde(flatten)]
    pub fingerprint: Fingerprint,
    /// False for a session of `exec`, which a later run replaces.
    pub resumable: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Fingerprint {
    #[serde(rename = "fingerprint")]
    pub whole: Ref,
    /// `None` if the request has no verifier.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub without_verifier: Option<Ref>,
}

impl Fingerprint {
    /// An agent never sees the verifier, so its work holds for any.
    pub(super) fn is_same_for_the_agent(&self, other: &Self) -> bool {
        self.without_verifier.as_ref().unwrap_or(&self.whole) == other.without_verifier.as_ref().unwrap_or(&other.whole)
    }
}

/// An ending that was the agent's own doing, so that it stands whatever fails afterwards.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AgentEnding {
    Submitted,
    Failed,
    TimedOut,
}

/// Lines wait in memory, so that the async thread never waits for the disk.
pub(super) struct Journal {
    unwritten: Mutex<Vec<u8>>,
    file: Mutex<File>,
}

impl Journal {
    pub fn new(file: File) -> Self {
        Self { unwritten: Mutex::default(), file: Mutex::new(file) }
    }

    pub fn push(&self, line: &JournalLine) {
        let mut unwritten = self.unwritten.lock();
        serde_json::to_writer(&mut *unwritten, line).expect("a line is plain data");
        unwritten.push(b'\n');
    }

    /// Blocks.
    pub fn flush(&self) -> io::Result<()> {
        let mut file = self.file.lock();
        let lines = std::mem::take(&mut *self.unwritten.lock());
        file.write_all(&lines)
    }
}

/// What a journal holds, as a later attempt needs it.
#[derive(Default)]
pub(super) struct Journaled {
    pub cell: Option<Cell>,
    pub calls: Vec<Call>,
    pub progress: ConversationSoFar,
    pub ending: Option<AgentEnding>,
}

/// How far the conversation of a built-in agent had come.
#[derive(Default)]
pub struct ConversationSoFar {
    /// The messages before the first call.
    pub opening: Vec<Message>,
    /// One for each tool call that had ended, in order.
    pub replies: VecDeque<ToolReply>,
    pub time_used: Duration,
}

/// A tool's reply as the model sees it.
#[derive(Debug, PartialEq)]
pub struct ToolReply {
    pub text: String,
    pub truncated: bool,
}

impl Journaled {
    /// Reads as far as the lines are whole, since a crash or a full disk can tear one.
    pub fn read(journal: impl BufRead) -> io::Result<Self> {
        let mut journaled = Self::default();
        for bytes in journal.split(b'\n') {
            let Ok(line) = serde_json::from_slice(&bytes?) else { break };
            journaled.add(line);
        }
        // An agent that was left waiting for a call that then failed did not end of its own accord.
        let failed_late = |call: &Call| call.late && !matches!(call.answer, Answer::Http { status: 200, .. });
        if journaled.calls.iter().any(failed_late) {
            journaled.ending = None;
        }
        Ok(journaled)
    }

    /// If not, it holds no more than the attempt that it was continuing.
    pub fn has_a_call_of_its_own(&self) -> bool {
        self.calls.iter().any(|call| !call.earlier)
    }

    fn add(&mut self, line: JournalLine) {
        let progress = &mut self.progress;
        match line {
            JournalLine::Start(cell) => self.cell = Some(cell.into_owned()),
            JournalLine::Response(call) => self.calls.push(call.into_owned()),
            JournalLine::Message(message) if self.calls.is_empty() => progress.opening.push(message.into_owned()),
            JournalLine::Message(message) if message.role == Role::Tool => {
                progress.replies.push_back(ToolReply { text: message.text().into_owned(), truncated: false });
            }
            JournalLine::Event(event) if event.kind == Event::TOOL_OUTPUT_TRUNCATED => {
                if let Some(reply) = progress.replies.back_mut() {
                    reply.truncated = true;
                }
            }
            JournalLine::Message(_) | JournalLine::Event(_) => {}
            JournalLine::Used(time) => progress.time_used = time,
            JournalLine::Ended(ending) => self.ending = Some(ending),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn response(status: u16, late: bool) -> Value {
        json!({"response": {"request_digest": Ref::of(""), "kind": "http", "status": status, "body": "", "late": late}})
    }

    fn reply(text: &str) -> Value {
        json!({"message": {"role": "tool", "tool_call_id": "c", "content": text}})
    }

    fn read(lines: &[Value], tail: &str) -> Journaled {
        let text: String = lines.iter().map(|line| format!("{line}\n")).collect();
        Journaled::read((text + tail).as_bytes()).unwrap()
    }

    #[test]
    fn a_journal_is_read_up_to_a_torn_line() {
        let truncated = json!({"event": {"kind": "tool_output_truncated", "after_messages": 3, "detail": null}});
        let used = json!(JournalLine::Used(Duration::from_secs(7)));
        let lines = [reply("of a prefix"), response(200, false), reply("a"), truncated, reply("b"), used];
        let journaled = read(&lines, &format!("{{\"mess\n{}\n", reply("lost")));

        let expected = [("a", true), ("b", false)].map(|(text, truncated)| ToolReply { text: text.into(), truncated });
        assert_eq!(journaled.progress.replies, expected);
        assert_eq!(journaled.progress.opening.len(), 1);
        assert_eq!(journaled.progress.time_used.as_secs(), 7);
        assert!(journaled.has_a_call_of_its_own());
    }

    #[test]
    fn an_ending_stands_unless_the_provider_had_let_the_agent_down() {
        let cases = [(200, false, true), (200, true, true), (503, false, true), (503, true, false)];
        for (status, late, stands) in cases {
            let journaled = read(&[json!({"ended": "timed_out"}), response(status, late)], "");
            assert_eq!(journaled.ending.is_some(), stands, "{status}, late: {late}");
        }
    }
}
