//! Serves calls from the journal of an interrupted attempt at the same trial. Nothing is sent or paid.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::shared::{Answered, Pending, Shared};
use crate::contract::{ModelFailure, Stop};
use crate::evidence::Call;
use crate::model::guard::Judgement;
use crate::model::recording::Recorded;

pub struct Journaled {
    shared: Arc<Shared>,
    /// What that attempt has paid for.
    calls: Mutex<Recorded>,
    /// It ended during a call that then gave nothing.
    was_let_down: AtomicBool,
}

impl Journaled {
    pub fn new(shared: Arc<Shared>) -> Self {
        let calls = Recorded(shared.record.take_earlier_calls().into());
        Self { shared, calls: Mutex::new(calls), was_let_down: false.into() }
    }

    pub fn has_more(&self) -> bool {
        !self.calls.lock().0.is_empty()
    }

    /// `None` once there are no more answers, and the call may be sent.
    pub fn serve(&self, pending: &Pending, pinned_model: &OnceLock<String>) -> Result<Option<Answered>, Stop> {
        let shared = &self.shared;
        while let Some(call) = self.next(pending) {
            let Judgement { bill, ruling } = shared.judge(pending, &call, pinned_model);
            let reply = shared.reply(ruling, &call.answer);
            let gave_nothing = matches!(reply, Err(Stop::Ours(_)));
            // The agent had run out of time before this answer came, and must not act on it now.
            let is_too_late = call.late && !gave_nothing && self.ending() == Some(ModelFailure::Deadline.into());
            if call.late && gave_nothing {
                self.was_let_down.store(true, Ordering::Relaxed);
            }
            let cost = call.cost_usd.unwrap_or_default();
            let index = shared.record.call(Call {
                turn: pending.turn,
                earlier: true,
                late: is_too_late,
                resent: gave_nothing,
                message: None,
                ..call
            });
            if is_too_late {
                return Err(ModelFailure::Deadline.into());
            }
            // What gave nothing is not charged again, or a trial that it had ended could never go on.
            if !gave_nothing {
                shared.allowance.budget.charge(cost);
                return Ok(Some(Answered { turn: pending.turn, call: index, tokens: bill.tokens, reply: reply? }));
            }
        }
        self.ending().map_or(Ok(None), Err)
    }

    /// They were paid for, though the trial did not get as far again.
    pub fn record_the_rest(&self) {
        for call in std::mem::take(&mut self.calls.lock().0) {
            self.shared.record.call(Call { earlier: true, message: None, ..call });
        }
    }

    fn next(&self, pending: &Pending) -> Option<Call> {
        self.calls.lock().take(&pending.request.digest)
    }

    /// An ending that came while the provider was failing was not the agent's, and does not bind it.
    fn ending(&self) -> Option<Stop> {
        self.shared.record.forbids_new_calls().filter(|_| !self.was_let_down.load(Ordering::Relaxed))
    }
}
