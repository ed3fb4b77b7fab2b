//! Serves calls from `--replay`. Nothing is sent or paid.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rust_decimal::Decimal;
use tokio::sync::OnceCell;

use super::shared::{Answered, Pending, Shared};
use crate::contract::{Fault, ModelFailure, Stop};
use crate::evidence::Call;
use crate::model::guard::{Bill, Judgement};
use crate::model::outgoing::Release;
use crate::model::recording::Recording;
use crate::model::replay::Replay;

pub struct Replayed {
    shared: Arc<Shared>,
    file: Arc<Replay>,
    recording: OnceCell<Mutex<Recording>>,
    /// Each trial pins its own, so that none depends on the order of the others.
    pinned_model: OnceLock<String>,
    /// The number of the first call whose request differed from the recorded one.
    pub first_divergence: OnceLock<u32>,
}

impl Replayed {
    pub fn new(shared: Arc<Shared>, file: Arc<Replay>) -> Self {
        Self {
            shared,
            file,
            recording: OnceCell::new(),
            pinned_model: OnceLock::new(),
            first_divergence: OnceLock::new(),
        }
    }

    pub async fn serve(&self, mut pending: Pending) -> Result<Answered, Stop> {
        let shared = &self.shared;
        if shared.release == Release::First {
            // Its limits were reckoned in another way, so the recording says where they ended the trial.
            pending.worst_case = Decimal::ZERO;
        } else {
            shared.check_size(&pending)?;
        }
        let mut failed_turn = None;
        loop {
            let reservation = shared.reserve(&pending).await?;
            let mut recording = self.recording().await?.lock();
            let call = match failed_turn {
                Some(turn) => recording.calls.take_next_attempt(turn),
                None => recording.calls.take(&pending.request.digest),
            };
            let Some(call) = call else { return Err(self.without_a_call(&recording, pending.turn)) };
            self.note_divergence(&pending, &call);
            let late = call.late && recording.timed_out;
            let call = Call { request_digest: pending.request.digest.clone(), late, ..call };

            let Judgement { bill, mut ruling } = shared.judge(&pending, &call, &self.pinned_model);
            let is_resent = call.resent && ruling.is_err();
            if !(is_resent && call.earlier) {
                reservation.settle(bill.cost);
            }
            if is_resent && !call.earlier {
                shared.allowance.note_waste(bill.cost.unwrap_or(pending.worst_case));
            }
            let overruled = recording.overrule(ruling.as_ref().err(), shared.route.kind.is_router());
            if let Err(failure) = &mut ruling {
                failure.trouble = recording.trouble_as_recorded(failure.trouble, &call.answer);
            }
            let reply = match overruled {
                Some(stop) => Err(stop),
                None => shared.reply(ruling, &call.answer),
            };

            failed_turn = Some(call.turn);
            let free = Bill { cost: Some(Decimal::ZERO), is_computed: false, ..bill };
            let index = shared.record_billed(call, free, Decimal::ZERO);
            if late {
                if let Err(stop @ Stop::Ours(_)) = reply {
                    shared.late_fault.get_or_init(|| stop);
                }
                return Err(ModelFailure::Deadline.into());
            }
            if !is_resent {
                return Ok(Answered { turn: pending.turn, call: index, tokens: bill.tokens, reply: reply? });
            }
        }
    }

    async fn recording(&self) -> Result<&Mutex<Recording>, Stop> {
        let load = || async {
            let file = self.file.clone();
            let cell = self.shared.cell.clone();
            tokio::task::spawn_blocking(move || file.load(&cell)).await?.map(Mutex::new)
        };
        let loaded = self.recording.get_or_try_init(load).await;
        loaded.map_err(|error| Fault::ProviderResponse.because(format!("{error:#}")))
    }

    fn without_a_call(&self, recording: &Recording, turn: u32) -> Stop {
        let Shared { cell, limits, .. } = &*self.shared;
        recording.ending_without_a_call(limits).unwrap_or_else(|| {
            Fault::ProviderResponse.because(format!("--replay has no response for call {turn} of {cell}"))
        })
    }

    fn note_divergence(&self, pending: &Pending, recorded: &Call) {
        if recorded.request_digest == pending.request.digest {
            return;
        }
        let is_first = self.first_divergence.set(pending.turn).is_ok();
        // Later calls differ whenever a tool's output does.
        if is_first && pending.turn == 1 {
            log::warn!("{}: even the first request differs from the one in --replay", self.shared.cell);
        }
    }
}
