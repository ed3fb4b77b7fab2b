//! The part of the conversation that the model still sees: the task, and the latest turns that fit.

use std::collections::VecDeque;

use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use super::reply::Reply;
use super::turn::{ToolCall, Turn};
use crate::contract::{GaveUp, RepositoryOptions, Stop};
use crate::evidence::Record;

/// Messages are kept serialized, since every call sends them all again.
pub struct Conversation {
    opening: Vec<Box<RawValue>>,
    /// An assistant message with its tool replies, and their size.
    turns: VecDeque<(Vec<Box<RawValue>>, usize)>,
    /// What the opening leaves of `max_conversation_bytes`.
    room: usize,
    max_reply_bytes: usize,
}

impl Conversation {
    pub fn new(opening: &[Value], options: &RepositoryOptions) -> Self {
        let room = options.max_conversation_bytes.saturating_sub(1 + opening.iter().map(size).sum::<usize>());
        let opening = opening.iter().map(serialized).collect();
        Self { opening, turns: VecDeque::new(), room, max_reply_bytes: options.max_tool_output_bytes }
    }

    pub fn messages(&self) -> Vec<&RawValue> {
        self.opening.iter().chain(self.turns.iter().flat_map(|(messages, _)| messages)).map(Box::as_ref).collect()
    }

    /// Records the turn's replies as the model will see them, and drops old turns to make room.
    pub fn add(&mut self, turn: Turn, replies: &[Reply], record: &Record) -> Result<(), Stop> {
        let own_bytes = size(&turn.message);
        let (messages, reply_bytes) = self.render(&turn.calls, replies, self.room.saturating_sub(own_bytes));
        let kept = [&turn.message].into_iter().chain(&messages).map(serialized).collect();
        messages.into_iter().for_each(|message| record.message(message, None));
        if own_bytes + reply_bytes > self.room {
            return Err(GaveUp::ConversationLimit.into());
        }
        self.turns.push_back((kept, own_bytes + reply_bytes));
        let mut bytes: usize = self.turns.iter().map(|(_, bytes)| bytes).sum();
        let before = self.turns.len();
        while bytes > self.room {
            bytes -= self.turns.pop_front().map_or(bytes, |(_, bytes)| bytes);
        }
        if self.turns.len() < before {
            record.event("turns_dropped", (before - self.turns.len()).into());
        }
        Ok(())
    }

    /// The replies as tool messages, and their size. They share the largest limit with which they fit `room`.
    pub fn render(&self, calls: &[ToolCall], replies: &[Reply], room: usize) -> (Vec<Value>, usize) {
        let with_limit = |limit| {
            let message = |(call, reply): (&ToolCall, &Reply)| json!({"role": "tool", "tool_call_id": call.id, "content": reply.render(limit)});
            let messages: Vec<_> = calls.iter().zip(replies).map(message).collect();
            let bytes = messages.iter().map(size).sum();
            (messages, bytes)
        };
        let whole = with_limit(self.max_reply_bytes);
        if whole.1 <= room {
            return whole;
        }
        let (mut fits, mut too_large) = (0, self.max_reply_bytes);
        while too_large - fits > 1 {
            let middle = fits.midpoint(too_large);
            *(if with_limit(middle).1 <= room { &mut fits } else { &mut too_large }) = middle;
        }
        with_limit(fits)
    }
}

pub fn serialized(value: &Value) -> Box<RawValue> {
    to_raw_value(value).expect("JSON serializes")
}

/// As an item of a JSON array.
fn size(message: &Value) -> usize {
    message.to_string().len() + 1
}
