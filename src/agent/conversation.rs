//! The part of the conversation that the model still sees: what the user said, and the latest turns that fit.

use std::collections::VecDeque;

use super::prompt;
use super::reply::FullReply;
use crate::chat::{Message, ToolCall};
use crate::contract::{GaveUp, RepositoryOptions, Stop};
use crate::evidence::ToolReply;
use crate::model::{Encoded, Model, Route};

/// Below this, a conversation that overflows the model's context is not worth shortening.
const LEAST_USEFUL_BYTES: usize = 32 << 10;

/// Messages are kept encoded, since every call sends them all again.
pub struct Conversation<'a> {
    model: &'a Model,
    /// The opening, and the follow-ups whose turns before them were dropped.
    pinned: Vec<Encoded>,
    /// Tells the model what was dropped.
    notice: Option<Encoded>,
    entries: VecDeque<Kept>,
    /// Of the turns among `entries`.
    bytes: usize,
    /// What the other messages leave of `max_conversation_bytes`.
    room: usize,
    dropped: usize,
    /// Each drop changes the prefix, which empties the provider's cache. Assay's loop drops as little as it can.
    drops_in_bulk: bool,
    max_reply_bytes: usize,
}

enum Kept {
    /// An assistant message with what answered it.
    Turn {
        messages: Vec<Encoded>,
        bytes: usize,
    },
    FollowUp(Encoded),
}

/// What is never dropped, as a JSON array.
pub fn pinned_bytes(opening: &[Message], options: &RepositoryOptions, route: &Route) -> usize {
    let follow_ups: Vec<_> = options.dialogue.follow_ups.iter().map(Message::user).collect();
    let items: usize = opening.iter().chain(&follow_ups).map(|message| route.encode(message).size()).sum();
    1 + items
}

impl<'a> Conversation<'a> {
    pub fn new(opening: Vec<Message>, options: &RepositoryOptions, drops_in_bulk: bool, model: &'a Model) -> Self {
        let mut reserved = pinned_bytes(&opening, options, model.route());
        if drops_in_bulk {
            reserved += model.encode(&Message::user(prompt::dropped_turns(usize::MAX))).size();
        }
        let mut conversation = Self {
            model,
            pinned: Vec::new(),
            notice: None,
            entries: VecDeque::new(),
            bytes: 0,
            room: options.max_conversation_bytes.saturating_sub(reserved),
            dropped: 0,
            drops_in_bulk,
            max_reply_bytes: options.max_tool_output_bytes,
        };
        conversation.pinned = opening.into_iter().map(|message| conversation.say(message)).collect();
        conversation
    }

    pub fn messages(&self) -> Vec<&Encoded> {
        let mut messages: Vec<_> = self.pinned.iter().chain(&self.notice).collect();
        for entry in &self.entries {
            match entry {
                Kept::Turn { messages: own, .. } => messages.extend(own),
                Kept::FollowUp(message) => messages.push(message),
            }
        }
        messages
    }

    /// Records the replies as the model will see them. They share the largest limit with which the turn fits.
    pub fn add_replies(&mut self, said: &Message, replies: &[FullReply]) -> Result<(), Stop> {
        let mut messages = vec![self.model.encode(said)];
        let room = self.room.saturating_sub(messages[0].size());
        let render = |limit| self.render(&said.tool_calls, replies, limit);
        let fits = |rendered: &[(ToolReply, Encoded)]| rendered.iter().map(|(_, it)| it.size()).sum::<usize>() <= room;

        let mut rendered = render(self.max_reply_bytes);
        if !fits(&rendered) {
            rendered = render(largest_below(self.max_reply_bytes, |limit| fits(&render(limit))));
        }
        for (call, (reply, encoded)) in said.tool_calls.iter().zip(rendered) {
            self.model.record().tool_reply(&call.id, reply);
            messages.push(encoded);
        }
        self.add_turn(messages)
    }

    /// For a message without a tool call.
    pub fn add_words(&mut self, said: &Message, answer: Option<&str>) -> Result<(), Stop> {
        let mut messages = vec![self.model.encode(said)];
        messages.extend(answer.map(|answer| self.say(Message::user(answer))));
        self.add_turn(messages)
    }

    pub fn add_follow_up(&mut self, text: &str) {
        let follow_up = self.say(Message::user(text));
        self.entries.push_back(Kept::FollowUp(follow_up));
    }

    /// After the provider has refused the conversation as too long. Returns whether it is worth asking again.
    pub fn shorten(&mut self) -> bool {
        // The conversation without the latest turn is what the model took last.
        let taken_before = self.bytes - self.turn_sizes().last().unwrap_or(0);
        if !self.drops_in_bulk || taken_before < LEAST_USEFUL_BYTES {
            return false;
        }
        self.room = taken_before;
        self.drop_down_to(self.room / 2);
        true
    }

    fn say(&self, message: Message) -> Encoded {
        let encoded = self.model.encode(&message);
        self.model.record().message(message, None);
        encoded
    }

    fn render(&self, calls: &[ToolCall], replies: &[FullReply], limit: usize) -> Vec<(ToolReply, Encoded)> {
        let mut rendered = Vec::new();
        for (call, reply) in calls.iter().zip(replies) {
            let reply = reply.render(limit);
            let encoded = self.model.encode(&Message::tool_reply(&call.id, &reply.text));
            rendered.push((reply, encoded));
        }
        rendered
    }

    fn add_turn(&mut self, messages: Vec<Encoded>) -> Result<(), Stop> {
        let bytes = messages.iter().map(Encoded::size).sum();
        if bytes > self.room {
            return Err(GaveUp::ConversationLimit.into());
        }
        self.entries.push_back(Kept::Turn { messages, bytes });
        self.bytes += bytes;
        if self.bytes > self.room {
            self.drop_down_to(if self.drops_in_bulk { self.room / 2 } else { self.room });
        }
        Ok(())
    }

    fn turn_sizes(&self) -> impl Iterator<Item = usize> {
        self.entries.iter().filter_map(|entry| match entry {
            Kept::Turn { bytes, .. } => Some(*bytes),
            Kept::FollowUp(_) => None,
        })
    }

    fn drop_down_to(&mut self, target: usize) {
        let count = turns_to_drop(&self.turn_sizes().collect::<Vec<_>>(), target);
        let dropped_then = self.dropped + count;
        while self.dropped < dropped_then {
            match self.entries.pop_front().expect("the turns were counted") {
                Kept::FollowUp(message) => self.pinned.push(message),
                Kept::Turn { bytes, .. } => {
                    self.bytes -= bytes;
                    self.dropped += 1;
                }
            }
        }
        self.model.record().event("turns_dropped", count.into());
        if self.drops_in_bulk {
            self.notice = Some(self.say(Message::user(prompt::dropped_turns(self.dropped))));
        }
        // Thinking is signed together with all that came before it.
        for entry in &mut self.entries {
            if let Kept::Turn { messages, .. } = entry {
                messages[0].forget_thinking();
            }
        }
    }
}

/// The fewest of the oldest whose loss leaves `target` bytes. The latest always stays.
fn turns_to_drop(sizes: &[usize], target: usize) -> usize {
    let mut bytes: usize = sizes.iter().sum();
    let mut count = 0;
    while bytes > target && count + 1 < sizes.len() {
        bytes -= sizes[count];
        count += 1;
    }
    count
}

/// The largest number below `too_large` that fits, or 0.
fn largest_below(mut too_large: usize, fits: impl Fn(usize) -> bool) -> usize {
    let mut fitting = 0;
    while too_large - fitting > 1 {
        let middle = fitting.midpoint(too_large);
        if fits(middle) {
            fitting = middle;
        } else {
            too_large = middle;
        }
    }
    fitting
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_turns_go_and_the_latest_stays() {
        let cases: [(&[usize], usize, usize); 5] =
            [(&[], 0, 0), (&[5, 5], 10, 0), (&[5, 5, 5], 10, 1), (&[1, 1, 9, 2], 10, 3), (&[5, 20], 10, 1)];
        for (sizes, target, count) in cases {
            assert_eq!(turns_to_drop(sizes, target), count, "{sizes:?}");
        }
    }

    #[test]
    fn the_largest_limit_that_fits_is_found() {
        for most in [0, 1, 37, 99] {
            assert_eq!(largest_below(100, |limit| limit <= most), most);
        }
    }
}
