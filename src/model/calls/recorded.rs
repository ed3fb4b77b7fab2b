//! Serves a call from `--replay`, or from the journal of an interrupted attempt. Nothing is sent or paid.

use std::sync::atomic::Ordering;

use parking_lot::Mutex;
use rust_decimal::Decimal;

use super::{Exchange, Model, Pending, Replaying, billed};
use crate::contract::{Fault, ModelFailure, Stop};
use crate::evidence::Call;
use crate::model::guard::{Bill, Verdict};
use crate::model::outgoing::Release;
use crate::model::recording::Recording;

impl Model {
    /// `None` once the interrupted attempt has no more answers, and the call may be sent.
    pub(super) fn serve_earlier(&self, pending: &Pending) -> Result<Option<Exchange>, Stop> {
        while let Some(call) = self.next_earlier(pending) {
            let Verdict { bill, ruling } = self.judge(pending, &call);
            let reply = self.reply(ruling, &call.answer);
            let gave_nothing = matches!(reply, Err(Stop::Ours(_)));
            // The agent had run out of time before this answer came, and must not act on it now.
            let is_too_late =
                call.late && !gave_nothing && self.earlier_ending() == Some(ModelFailure::Deadline.into());
            if call.late && gave_nothing {
                self.was_let_down.store(true, Ordering::Relaxed);
            }
            let cost = call.cost_usd.unwrap_or_default();
            let call = Call {
                turn: pending.turn,
                earlier: true,
                late: is_too_late,
                resent: gave_nothing,
                message: None,
                ..call
            };
            let index = self.record.call(call);
            if is_too_late {
                return Err(ModelFailure::Deadline.into());
            }
            // What gave nothing is not charged again, or a trial that it had ended could never go on.
            if !gave_nothing {
                self.allowance.budget.charge(cost);
                return Ok(Some(Exchange { turn: pending.turn, call: index, tokens: bill.tokens, reply: reply? }));
            }
        }
        self.earlier_ending().map_or(Ok(None), Err)
    }

    fn next_earlier(&self, pending: &Pending) -> Option<Call> {
        self.earlier.lock().take(&pending.request.digest)
    }

    /// An ending that came while the provider was failing was not the agent's, and does not bind it.
    fn earlier_ending(&self) -> Option<Stop> {
        self.record.forbids_new_calls().filter(|_| !self.was_let_down.load(Ordering::Relaxed))
    }

    pub(super) async fn replay(&self, replay: &Replaying, mut pending: Pending) -> Result<Exchange, Stop> {
        if self.release == Release::First {
            // Its limits were reckoned in another way, so the recording says where they ended the trial.
            pending.worst_case = Decimal::ZERO;
        } else {
            self.check_size(&pending)?;
        }
        let mut failed_turn = None;
        loop {
            let reservation = self.allowance.reserve(pending.worst_case, self.is_blameless()).await?;
            let mut recording = self.recording(replay).await?.lock();
            let call = match failed_turn {
                Some(turn) => recording.calls.take_next_attempt(turn),
                None => recording.calls.take(&pending.request.digest),
            };
            let Some(call) = call else { return Err(self.without_a_call(&recording, pending.turn)) };
            self.note_divergence(replay, &pending, &call);

            let Verdict { bill, mut ruling } = self.judge(&pending, &call);
            let is_resent = call.resent && ruling.is_err();
            if !(is_resent && call.earlier) {
                reservation.settle(bill.cost);
            }
            if is_resent && !call.earlier {
                self.allowance.note_waste(bill.cost.unwrap_or(pending.worst_case));
            }
            let overruled = recording.overrule(ruling.as_ref().err(), self.route.kind.is_router());
            if let Err(failure) = &mut ruling {
                failure.trouble = recording.trouble_as_recorded(failure.trouble, &call.answer);
            }
            let reply = match overruled {
                Some(stop) => Err(stop),
                None => self.reply(ruling, &call.answer),
            };

            failed_turn = Some(call.turn);
            let late = call.late && recording.timed_out;
            let call = Call { request_digest: pending.request.digest.clone(), late, ..call };
            let free = Bill { cost: Some(Decimal::ZERO), is_computed: false, ..bill };
            let index = self.record.call(billed(call, free, Decimal::ZERO));
            if late {
                if let Err(stop @ Stop::Ours(_)) = reply {
                    self.late_fault.get_or_init(|| stop);
                }
                return Err(ModelFailure::Deadline.into());
            }
            if !is_resent {
                return Ok(Exchange { turn: pending.turn, call: index, tokens: bill.tokens, reply: reply? });
            }
        }
    }

    async fn recording<'a>(&self, replay: &'a Replaying) -> Result<&'a Mutex<Recording>, Stop> {
        let load = || async {
            let file = replay.file.clone();
            let cell = self.cell.clone();
            tokio::task::spawn_blocking(move || file.load(&cell)).await?.map(Mutex::new)
        };
        let loaded = replay.recording.get_or_try_init(load).await;
        loaded.map_err(|error| Fault::ProviderResponse.because(format!("{error:#}")))
    }

    fn without_a_call(&self, recording: &Recording, turn: u32) -> Stop {
        recording.ending_without_a_call(&self.limits).unwrap_or_else(|| {
            Fault::ProviderResponse.because(format!("--replay has no response for call {turn} of {}", self.cell))
        })
    }

    fn note_divergence(&self, replay: &Replaying, pending: &Pending, recorded: &Call) {
        if recorded.request_digest == pending.request.digest {
            return;
        }
        let is_first = replay.first_divergence.set(pending.turn).is_ok();
        // Later calls differ whenever a tool's output does.
        if is_first && pending.turn == 1 {
            log::warn!("{}: even the first request differs from the one in --replay", self.cell);
        }
    }
}
