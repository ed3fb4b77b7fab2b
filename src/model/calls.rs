//! One trial's model calls: limited, reserved, journaled, sent or replayed, booked and judged.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};

use rust_decimal::Decimal;
use serde::Serialize;
use serde_json::Value;
use tokio::sync::{Mutex, MutexGuard};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::budget::Reservation;
use super::guard::{Verdict, blames_request, judge};
use super::replay::Replay;
use super::{Api, Budget, Models, Route, transport, usd};
use crate::clock::Clock;
use crate::contract::{CallLimits, CellId, Fault, GaveUp, ModelFailure, OurFailure, Ref, Request, Stop};
use crate::evidence::{Answer, Call, Record, Recording};

pub struct Model {
    pub route: Arc<Route>,
    pub limits: CallLimits,
    pub record: Arc<Record>,
    cell: CellId,
    clock: Arc<Clock>,
    own_budget: Arc<Budget>,
    run_budget: Arc<Budget>,
    replay: Option<(Arc<Replay>, Mutex<Option<Recording>>)>,
    turns: AtomicU32,
    in_flight: TaskTracker,
    cancelled: CancellationToken,
    late_fault: OnceLock<Stop>,
    first_divergence: OnceLock<u32>,
}

pub struct Reply {
    /// The call's index in the trajectory.
    pub call: usize,
    pub response: Result<Value, Stop>,
    /// The status and body of a response that blames the request.
    pub bad_request: Option<(u16, String)>,
}

impl Model {
    pub fn new(
        models: &Models,
        route: Arc<Route>,
        request: &Request,
        record: Arc<Record>,
        clock: Arc<Clock>,
        cancelled: CancellationToken,
    ) -> Arc<Self> {
        let limits = request.agent.calls;
        Arc::new(Self {
            route,
            limits,
            record,
            cell: request.cell.clone(),
            clock,
            own_budget: Budget::new(usd(limits.max_cost_usd), Decimal::ZERO),
            run_budget: models.budget.clone(),
            replay: models.replay.clone().map(|replay| (replay, Mutex::default())),
            turns: 0.into(),
            in_flight: TaskTracker::new(),
            cancelled,
            late_fault: OnceLock::new(),
            first_divergence: OnceLock::new(),
        })
    }

    /// Once a call is sent, dropping this future does not abandon it: `settle` still waits for its cost.
    pub async fn call(self: &Arc<Self>, api: Api, body: impl Serialize, max_output_tokens: u32) -> Result<Reply, Stop> {
        let body = api.pinned(body, &self.route, max_output_tokens);
        let turn = self.turns.fetch_add(1, Ordering::Relaxed) + 1;
        if turn > self.limits.max_turns {
            return Err(GaveUp::TurnLimit.into());
        }
        if body.len() > self.limits.max_request_bytes {
            return Err(GaveUp::RequestLimit.into());
        }
        let worst_case = self.route.worst_case(body.len(), max_output_tokens);
        let own = self.own_budget.reserve(worst_case, &self.clock).await.map_err(|_| GaveUp::CostLimit)?;
        let digest = Ref::of(&body);
        log::debug!("{}: call {turn}, {} bytes, at most ${worst_case}", self.cell, body.len());
        if let Some((replay, recording)) = &self.replay {
            let recorded = self.next_recorded(replay, recording.lock().await, turn, &digest).await?;
            let late = recorded.late;
            let reply = self.conclude(api, Call { request_digest: digest, ..recorded }, worst_case, vec![own]);
            return if late { Err(Stop::Model(ModelFailure::Deadline)) } else { Ok(reply) };
        }

        let run = self.run_budget.reserve(worst_case, &self.clock).await;
        let run = match (self.route.closed.get(), run) {
            (None, Ok(run)) => run,
            (Some(why), _) => return Ok(self.refuse(api, digest, Fault::RouteClosed, why.clone())),
            (None, Err(left)) => {
                let why =
                    format!("the next call can cost ${worst_case}, and --max-cost has ${} left", left.normalize());
                return Ok(self.refuse(api, digest, Fault::RunBudget, why));
            }
        };
        let (sender, receiver) = tokio::sync::oneshot::channel();
        let model = self.clone();
        self.in_flight.spawn(async move {
            let reply = model.send(api, body, digest, worst_case, vec![own, run], || sender.is_closed()).await;
            let _ = sender.send(reply);
        });
        receiver
            .await
            .unwrap_or_else(|_| Err(Stop::Ours(OurFailure::Exception("panic", "a model call panicked".into()))))
    }

    /// Waits for the calls that the agent left behind, and returns the first guard fault among them.
    pub async fn settle(&self) -> Option<Stop> {
        self.in_flight.close();
        self.in_flight.wait().await;
        self.late_fault.get().cloned()
    }

    /// The number of the first replayed call whose request differed from the recorded one.
    pub fn first_divergence(&self) -> Option<u32> {
        self.first_divergence.get().copied()
    }

    async fn send(
        &self,
        api: Api,
        body: Vec<u8>,
        digest: Ref,
        worst_case: Decimal,
        mut reservations: Vec<Reservation>,
        abandoned: impl Fn() -> bool,
    ) -> Result<Reply, Stop> {
        let entry = self.journal(worst_case).await?;
        if self.cancelled.is_cancelled() {
            self.book(entry, Some(Decimal::ZERO));
            return Err(Stop::Ours(OurFailure::Cancelled));
        }
        reservations.iter_mut().for_each(Reservation::commit);
        let generation_id = OnceLock::new();
        let post = transport::post(&self.route, api, body, &self.limits, &generation_id);
        let answer = self.cancelled.run_until_cancelled(post).await.unwrap_or_else(|| Answer::Broken {
            fault: Fault::TransportFailure,
            why: "the trial was cancelled during the call".into(),
        });
        let late = abandoned();
        let call = Call { generation_id: generation_id.into_inner(), late, ..Call::new(0, digest, answer) };
        let reply = self.conclude(api, call, worst_case, reservations);

        let cost = self.record.trajectory().responses[reply.call].cost_usd;
        self.book(entry, cost);
        if let Err(Stop::Ours(OurFailure::Fault(Fault::ProviderIdentity | Fault::UnexpectedField, why))) =
            &reply.response
        {
            // Such calls are billed, so a broken pin must not get to burn a whole batch.
            self.route.closed.get_or_init(|| format!("an earlier call closed this route: {why}"));
        }
        Ok(reply)
    }

    async fn journal(&self, worst_case: Decimal) -> Result<Option<u64>, Stop> {
        if self.record.attempt.is_none() {
            return Ok(None);
        }
        let record = self.record.clone();
        let write = move || record.attempt.as_ref().map(|attempt| attempt.reserve(worst_case)).transpose();
        let written = tokio::task::spawn_blocking(write).await.unwrap_or_else(|error| Err(error.to_string()));
        written.map_err(|why| Stop::Ours(OurFailure::Exception("output_directory", why)))
    }

    /// A call of unknown cost keeps its reservation in the ledger.
    fn book(&self, entry: Option<u64>, cost: Option<Decimal>) {
        if let (Some(attempt), Some(entry), Some(cost)) = (&self.record.attempt, entry, cost) {
            attempt.book(entry, cost);
        }
    }

    fn refuse(&self, api: Api, digest: Ref, fault: Fault, why: String) -> Reply {
        self.conclude(api, Call::new(0, digest, Answer::Refused { fault, why }), Decimal::ZERO, Vec::new())
    }

    /// Judges an answer, charges for it and records it.
    fn conclude(&self, api: Api, call: Call, worst_case: Decimal, reservations: Vec<Reservation>) -> Reply {
        let Verdict { tokens, cost, response } = judge(api, &self.route, &call.answer);
        reservations.into_iter().for_each(|reservation| reservation.settle(cost.unwrap_or(worst_case)));
        let bad_request = match &call.answer {
            Answer::Http { status, body } if blames_request(*status, body) => Some((*status, body.clone())),
            _ => None,
        };
        if let (true, None, Err(stop @ Stop::Ours(OurFailure::Fault(..)))) = (call.late, &bad_request, &response) {
            self.late_fault.get_or_init(|| {
                if self.cancelled.is_cancelled() { Stop::Ours(OurFailure::Cancelled) } else { stop.clone() }
            });
        }
        let cost_usd = if self.replay.is_some() { Some(Decimal::ZERO) } else { cost };
        Reply { call: self.record.call(Call { tokens, cost_usd, message: None, ..call }), response, bad_request }
    }

    async fn next_recorded(
        &self,
        replay: &Arc<Replay>,
        mut recording: MutexGuard<'_, Option<Recording>>,
        turn: u32,
        digest: &Ref,
    ) -> Result<Call, Stop> {
        let missing = |why| Fault::ProviderResponse.because(why);
        let recording = match &mut *recording {
            Some(recording) => recording,
            unread => {
                let (replay, cell) = (replay.clone(), self.cell.clone());
                let loaded = tokio::task::spawn_blocking(move || replay.load(&cell)).await;
                unread.insert(loaded.map_err(|error| missing(error.to_string()))?.map_err(missing)?)
            }
        };
        if recording.responses.is_empty() {
            let why = format!("--replay has no response for call {turn} of {}", self.cell);
            return Err(if recording.timed_out { Stop::Model(ModelFailure::Deadline) } else { missing(why) });
        }
        // Calls that overlap can come in another order than they ended in.
        let same = recording.responses.iter().position(|call| call.request_digest == *digest);
        if same.is_none() {
            self.first_divergence.get_or_init(|| turn);
            // Later calls differ whenever a tool's output does.
            if turn == 1 {
                log::warn!("{}: even the first request differs from the one in --replay", self.cell);
            }
        }
        let call = recording.responses.remove(same.unwrap_or(0));
        Ok(Call { late: call.late && recording.timed_out, ..call })
    }
}
