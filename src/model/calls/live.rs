//! Sends a call, and sends it again for as long as it gives nothing.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::shared::{Answered, Pending, Shared};
use crate::clock::Clock;
use crate::contract::{AgentKind, Fault, OurFailure, Request, Stop};
use crate::evidence::{Answer, Call};
use crate::model::account::{Funds, LedgerEntry, Refusal};
use crate::model::budget::Reservation;
use crate::model::errors::Trouble;
use crate::model::guard::{Failure, Judgement};
use crate::model::models::{Models, Provider};
use crate::model::resend::Backoff;
use crate::model::transport::Head;

/// By then a call has been failing for some seconds.
const FAILURES_BEFORE_A_WARNING: u32 = 5;

pub struct Live {
    shared: Arc<Shared>,
    resends: bool,
    clock: Arc<Clock>,
    cancelled: CancellationToken,
    provider: Arc<Provider>,
    funds: Arc<Funds>,
    in_flight: TaskTracker,
    /// The calls that we kept waiting and whose answers the agent has not heard, by turn.
    delayed: Mutex<BTreeMap<u32, Stop>>,
}

/// How one attempt ended, if the trial goes on.
enum Attempted {
    Done(Answered),
    GaveNothing { pause: Duration, backoff: Backoff, stop: Stop },
}

/// A call's worst case, held in both caps.
struct Reserved {
    own: Reservation,
    run: Reservation,
}

impl Live {
    pub fn new(
        shared: Arc<Shared>,
        models: &Models,
        request: &Request,
        clock: Arc<Clock>,
        cancelled: CancellationToken,
    ) -> Arc<Self> {
        Arc::new(Self {
            resends: request.rules.resends && !matches!(request.agent.kind, AgentKind::Completion { .. }),
            clock,
            cancelled,
            provider: models.provider(&shared.route),
            funds: models.funds.clone(),
            in_flight: TaskTracker::new(),
            delayed: Mutex::default(),
            shared,
        })
    }

    /// The first model name that came back to any trial on this route.
    pub fn pinned_model(&self) -> &OnceLock<String> {
        &self.provider.circuit.model
    }

    pub fn note_heard(&self, turn: u32) {
        self.delayed.lock().remove(&turn);
    }

    pub fn first_unheard_delay(&self) -> Option<Stop> {
        self.delayed.lock().values().next().cloned()
    }

    /// Waits for every attempt that was sent.
    pub async fn finish(&self) {
        self.in_flight.close();
        self.in_flight.wait().await;
    }

    pub async fn send_until_answered(self: &Arc<Self>, pending: Pending) -> Result<Answered, Stop> {
        self.shared.check_size(&pending)?;
        let pending = Arc::new(pending);
        let mut so_far = Backoff::default();
        loop {
            let reserved = self.reserve(&pending).await?;
            let used_before = self.clock.used();
            match self.spawn_attempt(pending.clone(), reserved, so_far).await? {
                Attempted::Done(answered) => return Ok(answered),
                Attempted::GaveNothing { pause, backoff, stop } => {
                    so_far = backoff;
                    let _stopped = self.clock.hold();
                    self.clock.refund(self.clock.used().saturating_sub(used_before));
                    self.note_delay(pending.turn, stop);
                    self.provider.circuit.pause(pause).await;
                }
            }
        }
    }

    async fn reserve(&self, pending: &Pending) -> Result<Reserved, Stop> {
        let own = self.shared.reserve(pending).await?;
        match self.reserve_in_run(pending).await {
            Ok(run) => Ok(Reserved { own, run }),
            Err(Refusal { fault, why }) => {
                let stop = fault.because(&why);
                let call = Call::new(pending.turn, pending.request.digest.clone(), Answer::Refused { fault, why });
                let bill = self.shared.judge(pending, &call, self.pinned_model()).bill;
                self.shared.record_billed(call, bill, 0.into());
                Err(stop)
            }
        }
    }

    async fn reserve_in_run(&self, pending: &Pending) -> Result<Reservation, Refusal> {
        self.check_open()?;
        let mut _stopped = None;
        if self.funds.budget.is_busy(pending.worst_case) {
            _stopped = Some(self.clock.hold());
            let why = "the agent gave up on a call that waited for --max-cost; raise that, or lower --jobs";
            self.note_delay(pending.turn, Fault::RunBudget.because(why));
        }
        let reserved = self.funds.reserve(pending.worst_case).await;
        self.check_open()?;
        reserved
    }

    fn check_open(&self) -> Result<(), Refusal> {
        if let Some(halt) = self.funds.halt() {
            return Err(halt.clone());
        }
        match self.provider.circuit.why_closed() {
            Some(why) => Err(Refusal { fault: Fault::RouteClosed, why: why.into() }),
            None => Ok(()),
        }
    }

    /// A relayed agent's own timeouts run on while we make it wait. If it gives up, `stop` is how the trial ends.
    fn note_delay(&self, turn: u32, stop: Stop) {
        if self.shared.is_relayed {
            self.delayed.lock().insert(turn, stop);
        }
    }

    /// An attempt is a task of its own, so that no deadline or panic skips its cost.
    async fn spawn_attempt(
        self: &Arc<Self>,
        pending: Arc<Pending>,
        reserved: Reserved,
        backoff: Backoff,
    ) -> Result<Attempted, Stop> {
        let (sender, receiver) = oneshot::channel();
        let live = self.clone();
        self.in_flight.spawn(async move {
            let attempted = live.attempt(&pending, reserved, backoff, || sender.is_closed()).await;
            if let Err(unheard) = sender.send(attempted)
                && let Some(fault) = our_fault_in(unheard)
            {
                live.shared.late_fault.get_or_init(|| fault);
            }
        });
        receiver.await.unwrap_or_else(|_| Err(OurFailure::Exception("panic", "a model call panicked".into()).into()))
    }

    async fn attempt(
        &self,
        pending: &Pending,
        mut reserved: Reserved,
        mut backoff: Backoff,
        is_abandoned: impl Fn() -> bool,
    ) -> Result<Attempted, Stop> {
        let entry = LedgerEntry::reserve(&self.shared.record, pending.worst_case).await?;
        if self.cancelled.is_cancelled() {
            entry.book(Some(0.into())).await;
            return Err(OurFailure::Cancelled.into());
        }
        reserved.own.commit();
        reserved.run.commit();
        let mut head = Head::default();
        let answer = self.post(pending, &mut head).await;

        let mut call = Call::new(pending.turn, pending.request.digest.clone(), answer);
        call.generation_id = head.generation_id;
        call.late = is_abandoned();
        let Judgement { bill, ruling } = self.shared.judge(pending, &call, self.pinned_model());
        let failure = ruling.as_ref().err();
        self.tell_circuit(&call.answer, failure);
        let halt = self.shared.route.prices().and_then(|_| self.funds.audit(bill.cost, pending.worst_case));
        let pause = match failure {
            Some(failure) if !call.late && halt.is_none() => self.pause_after(failure, head.retry_after, &mut backoff),
            _ => None,
        };
        call.resent = pause.is_some();
        if call.resent {
            self.shared.allowance.note_waste(bill.cost.unwrap_or(pending.worst_case));
        }
        // Only now may waiting calls go on, since this one may have closed the route.
        reserved.own.settle(bill.cost);
        reserved.run.settle(bill.cost);

        let reply = self.shared.reply(ruling, &call.answer);
        let index = self.shared.record_billed(call, bill, pending.worst_case);
        // Nothing acts on an answer that a crash could still lose, or it would be paid for twice.
        let journaled = self.shared.record.flushed().await;
        entry.book(bill.cost).await;
        if let Err(why) = journaled {
            log::debug!("{}: call {} is not in the journal: {why}", self.shared.cell, pending.turn);
        }

        let reply = match (reply, pause, halt) {
            (Err(stop), Some(pause), _) => return Ok(Attempted::GaveNothing { pause, backoff, stop }),
            (Err(ours @ Stop::Ours(_)), _, _) => return Err(ours),
            // A bill over the worst case outranks whatever the model did with the call.
            (_, _, Some(halt)) => return Err(halt),
            (reply, _, None) => reply?,
        };
        Ok(Attempted::Done(Answered { turn: pending.turn, call: index, tokens: bill.tokens, reply }))
    }

    async fn post(&self, pending: &Pending, head: &mut Head) -> Answer {
        let client = match self.provider.client().await {
            Ok(client) => client,
            Err(error) => return Answer::Unreachable { why: format!("{error:#}") },
        };
        let post = client.post(&pending.request, &self.shared.limits, head);
        let posted = self.cancelled.run_until_cancelled(post).await;
        posted.unwrap_or_else(|| Answer::Broken {
            fault: Fault::TransportFailure,
            why: "the trial was cancelled during the call".into(),
        })
    }

    fn tell_circuit(&self, answer: &Answer, failure: Option<&Failure>) {
        let circuit = &self.provider.circuit;
        if !matches!(answer, Answer::Unreachable { .. }) {
            circuit.note_reached();
        }
        match failure {
            None => circuit.note_answer(),
            Some(failure) if failure.closes_the_route() => circuit.close(&failure.words),
            Some(_) => {}
        }
    }

    /// `None` if the call is not to be sent again.
    fn pause_after(&self, failure: &Failure, retry_after: Option<Duration>, backoff: &mut Backoff) -> Option<Duration> {
        if !self.resends || failure.trouble != Trouble::Transient || self.cancelled.is_cancelled() {
            return None;
        }
        let circuit = &self.provider.circuit;
        let patience = circuit.patience(self.shared.route.patience());
        let Some(pause) = backoff.after_failure(retry_after, patience) else {
            let is_outage = backoff.first_failure.is_some_and(|since| !circuit.has_answered_since(since));
            // An operator who wants no resending has seen one failure, not an outage.
            if is_outage && !patience.is_zero() {
                circuit.close(&format!("its outage outlasts {} s: {}", patience.as_secs_f64(), failure.words));
            }
            return None;
        };
        let level = if backoff.failures == FAILURES_BEFORE_A_WARNING { log::Level::Warn } else { log::Level::Debug };
        let cell = &self.shared.cell;
        log::log!(level, "{cell}: {:?}; sending again for up to {} s", failure.words, patience.as_secs_f64());
        Some(pause)
    }
}

fn our_fault_in(attempted: Result<Attempted, Stop>) -> Option<Stop> {
    match attempted {
        Ok(Attempted::Done(_)) => None,
        Ok(Attempted::GaveNothing { stop, .. }) => Some(stop),
        Err(Stop::Model(_)) => None,
        Err(ours) => Some(ours),
    }
}
