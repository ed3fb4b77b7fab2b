//! A trajectory as it grows. With an output directory, each addition is journaled too.

use std::borrow::Cow;
use std::sync::OnceLock;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use serde_json::Value;

use super::directory::Attempt;
use super::journal::{AgentEnding, ConversationSoFar, JournalLine, Journaled, ToolReply};
use super::trial::Earlier;
use crate::chat::Message;
use crate::contract::{Fault, ModelFailure, Stop};
use crate::evidence::call::Call;
use crate::evidence::trajectory::{Event, Start, Trajectory};

pub struct Record {
    trajectory: Mutex<Trajectory>,
    pub attempt: Option<Attempt>,
    /// The attempt that this one continues; empty if there is none.
    earlier: Mutex<Journaled>,
    ending: OnceLock<AgentEnding>,
}

impl Record {
    pub fn new(mut attempt: Option<Attempt>) -> Self {
        let earlier = attempt.as_mut().map(|attempt| std::mem::replace(&mut attempt.earlier, Earlier::Nothing));
        let (start, earlier) = match earlier {
            None | Some(Earlier::Nothing) => (Start::Fresh, Journaled::default()),
            Some(Earlier::Discarded) => (Start::Restarted, Journaled::default()),
            Some(Earlier::Usable(journaled)) => (Start::Continued, *journaled),
        };
        let trajectory = Mutex::new(Trajectory { start, ..Trajectory::default() });
        Self { trajectory, attempt, earlier: Mutex::new(earlier), ending: OnceLock::new() }
    }

    pub fn trajectory(&self) -> MutexGuard<'_, Trajectory> {
        self.trajectory.lock()
    }

    /// `from_call` is the call that produced an assistant message.
    pub fn message(&self, message: Message, from_call: Option<usize>) {
        self.journal(&JournalLine::Message(Cow::Borrowed(&message)));
        let mut trajectory = self.trajectory();
        let index = trajectory.messages.len();
        trajectory.messages.push(message);
        if let Some(call) = from_call.and_then(|call| trajectory.responses.get_mut(call)) {
            call.message = Some(index);
        }
    }

    pub fn tool_reply(&self, call_id: &str, reply: ToolReply) {
        self.message(Message::tool_reply(call_id, reply.text), None);
        if reply.truncated {
            self.event(Event::TOOL_OUTPUT_TRUNCATED, Value::Null);
        }
    }

    /// Returns the call's index.
    pub fn call(&self, call: Call) -> usize {
        self.journal(&JournalLine::Response(Cow::Borrowed(&call)));
        let mut trajectory = self.trajectory();
        trajectory.responses.push(call);
        trajectory.responses.len() - 1
    }

    pub fn event(&self, kind: &'static str, detail: Value) {
        let mut trajectory = self.trajectory();
        let event = Event {
            kind: kind.into(),
            turn: trajectory.responses.last().map_or(0, |call| call.turn),
            after_messages: trajectory.messages.len(),
            after_responses: trajectory.responses.len(),
            detail,
        };
        self.journal(&JournalLine::Event(Cow::Borrowed(&event)));
        trajectory.events.push(event);
    }

    /// Only the journal gets this, so that a trajectory holds no clock reading.
    pub fn time_used(&self, time: Duration) {
        self.journal(&JournalLine::Used(time));
    }

    /// The first ending stands.
    pub fn agent_ended(&self, ending: AgentEnding) {
        if self.ending.set(ending).is_ok() {
            self.journal(&JournalLine::Ended(ending));
        }
    }

    /// Waits until all that was journaled would survive the death of this process.
    pub async fn flushed(&self) -> Result<(), String> {
        match &self.attempt {
            Some(attempt) => attempt.flush().await,
            None => Ok(()),
        }
    }

    /// The calls of the attempt that this one continues, in order, failed ones too.
    pub fn take_earlier_calls(&self) -> Vec<Call> {
        std::mem::take(&mut self.earlier.lock().calls)
    }

    pub fn take_earlier_progress(&self) -> ConversationSoFar {
        std::mem::take(&mut self.earlier.lock().progress)
    }

    /// How the trial ends if it wants more than the earlier calls. An agent that had ended gets no second chance.
    pub fn forbids_new_calls(&self) -> Option<Stop> {
        match self.earlier.lock().ending? {
            AgentEnding::TimedOut => Some(ModelFailure::Deadline.into()),
            AgentEnding::Submitted => Some(Fault::ProviderResponse.because(
                "the agent had submitted in an earlier attempt, and now asks for more than its recorded answers; send \
                 the cell again, or move its directory away to pay for a new trial",
            )),
            // The verdict may have laid that failure at the door of the engine or the provider.
            AgentEnding::Failed => None,
        }
    }

    fn journal(&self, line: &JournalLine) {
        if let Some(attempt) = &self.attempt {
            attempt.journal(line);
        }
    }
}
