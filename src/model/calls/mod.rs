//! One trial's model calls: limited, reserved, sent or replayed, judged, booked and recorded.

mod live;
mod recorded;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rust_decimal::Decimal;
use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::account::{Allowance, Funds};
use super::errors::Trouble;
use super::estimate::Estimator;
use super::guard::{Accepted, Bill, Failure, Guard, Standing, Verdict};
use super::models::{Models, Provider};
use super::money::usd;
use super::outgoing::{Outgoing, Release};
use super::prompt::{Encoded, Prompt};
use super::recording::{Recorded, Recording};
use super::replay::Replay;
use super::response::Finish;
use super::route::Route;
use crate::chat::{Message, ToolCall};
use crate::clock::Clock;
use crate::contract::{AgentKind, CallLimits, CellId, GaveUp, OurFailure, Request, Stop};
use crate::evidence::{Answer, Attempt, Call, Record, Spend, Tokens};

pub struct Model {
    pub route: Arc<Route>,
    pub limits: CallLimits,
    pub record: Arc<Record>,
    pub(super) release: Release,
    cell: CellId,
    forgives: bool,
    resends: bool,
    /// The agent is a program of the image, with timeouts and retries of its own.
    is_relayed: bool,
    clock: Arc<Clock>,
    cancelled: CancellationToken,
    provider: Arc<Provider>,
    funds: Arc<Funds>,
    allowance: Allowance,
    estimator: Mutex<Estimator>,
    replay: Option<Replaying>,
    /// What an interrupted attempt at this trial has paid for.
    earlier: Mutex<Recorded>,
    /// That attempt ended during a call that then gave nothing.
    was_let_down: AtomicBool,
    turns: AtomicU32,
    has_answered: AtomicBool,
    in_flight: TaskTracker,
    late_fault: OnceLock<Stop>,
    /// The calls that we kept waiting and whose answers the agent has not heard, by turn.
    delayed: Mutex<BTreeMap<u32, Stop>>,
}

struct Replaying {
    file: Arc<Replay>,
    recording: OnceCell<Mutex<Recording>>,
    /// Each trial pins its own, so that none depends on the order of the others.
    model: OnceLock<String>,
    first_divergence: OnceLock<u32>,
}

/// The model's reply to a built-in agent.
pub struct Turn {
    /// The call's index in the trajectory.
    pub call: usize,
    /// From 1.
    pub number: u32,
    pub message: Message,
    pub ending: Ending,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Finished,
    /// By the token cap. Its tool calls must be neither run nor repaired.
    CutOff,
}

/// A call that is about to be made.
struct Pending {
    turn: u32,
    request: Outgoing,
    worst_case: Decimal,
}

/// How a call ended, if the trial goes on.
pub(super) struct Exchange {
    pub turn: u32,
    /// The last attempt's index in the trajectory.
    pub call: usize,
    pub tokens: Tokens,
    pub reply: Reply,
}

pub(super) enum Reply {
    Accepted(Box<Accepted>),
    /// The provider refuses what a relayed agent asked. It cost nothing, and it counts as a turn.
    BadRequest {
        status: u16,
        body: String,
    },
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
        let replay = models.replay.clone().map(|file| Replaying {
            file,
            recording: OnceCell::new(),
            model: OnceLock::new(),
            first_divergence: OnceLock::new(),
        });
        let earlier = if replay.is_some() { Vec::new() } else { record.take_earlier_calls() };
        Arc::new(Self {
            limits,
            record,
            release: if models.recorded_by_first_release(&request.cell) { Release::First } else { Release::Current },
            cell: request.cell.clone(),
            forgives: request.rules.forgives,
            resends: request.rules.resends && !matches!(request.agent.kind, AgentKind::Completion { .. }),
            is_relayed: matches!(request.agent.kind, AgentKind::Command { .. }),
            clock,
            cancelled,
            provider: models.provider(&route),
            route,
            funds: models.funds.clone(),
            allowance: Allowance::new(usd(limits.max_cost_usd)),
            estimator: Mutex::default(),
            replay,
            earlier: Mutex::new(Recorded(earlier.into())),
            was_let_down: false.into(),
            turns: 0.into(),
            has_answered: false.into(),
            in_flight: TaskTracker::new(),
            late_fault: OnceLock::new(),
            delayed: Mutex::default(),
        })
    }

    pub fn encode(&self, message: &Message) -> Encoded {
        Encoded::new(self.route.kind.api(), message, self.release)
    }

    /// Records the call. The message is the agent's to record, unless a filter ends the trial with it.
    pub async fn ask(self: &Arc<Self>, prompt: &Prompt<'_>) -> Result<Turn, Stop> {
        let max_output_tokens = self.limits.max_output_tokens;
        let request = prompt.body(&self.route, max_output_tokens).into_outgoing(&self.route, self.release);
        let Exchange { turn, call, tokens, reply } = self.exchange(request).await?;
        let Reply::Accepted(accepted) = reply else { unreachable!("only a relayed agent is told of a bad request") };
        let Accepted { message, finish, .. } = *accepted;
        if finish == Finish::Filter && message.tool_calls.is_empty() && self.forgives {
            self.record.message(message, Some(call));
            return Err(GaveUp::ContentFilter.into());
        }
        // Some servers say `tool_calls` and nothing else of a call that they cut.
        let reached_cap =
            self.release == Release::Current && tokens.completion_tokens >= Some(max_output_tokens.into());
        let is_cut_off =
            finish == Finish::TokenCap || (reached_cap && message.tool_calls.last().is_some_and(is_unfinished));
        Ok(Turn { call, number: turn, message, ending: if is_cut_off { Ending::CutOff } else { Ending::Finished } })
    }

    /// Once an attempt is sent, dropping this future does not abandon it: `settle` still waits for its cost.
    pub(super) async fn exchange(self: &Arc<Self>, request: Outgoing) -> Result<Exchange, Stop> {
        let turn = self.turns.fetch_add(1, Ordering::Relaxed) + 1;
        if turn > self.limits.max_turns {
            return Err(GaveUp::TurnLimit.into());
        }
        let prompt_tokens = self.estimator.lock().most_tokens(&request.size);
        let prices = self.route.prices().unwrap_or_default();
        let worst_case = prices.worst_case(prompt_tokens, request.cache_life, request.max_output_tokens);
        log::debug!("{}: call {turn}, {} bytes, at most ${worst_case}", self.cell, request.bytes.len());
        let pending = Pending { turn, request, worst_case };

        if let Some(replay) = &self.replay {
            return self.replay(replay, pending).await;
        }
        if let Some(exchange) = self.serve_earlier(&pending)? {
            return Ok(exchange);
        }
        self.check_size(&pending)?;
        self.send_until_answered(Arc::new(pending)).await
    }

    /// The relayed agent has this call's reply.
    pub(super) fn note_heard(&self, turn: u32) {
        self.delayed.lock().remove(&turn);
    }

    /// Waits for the calls that the agent left behind. Returns the first way in which they let the agent down.
    pub async fn settle(&self) -> Option<Stop> {
        self.in_flight.close();
        self.in_flight.wait().await;
        // They were paid for, though the trial did not get as far again.
        for call in std::mem::take(&mut self.earlier.lock().0) {
            self.record.call(Call { earlier: true, message: None, ..call });
        }
        let fault = self.late_fault.get().cloned().or_else(|| self.delayed.lock().values().next().cloned())?;
        Some(if self.cancelled.is_cancelled() { OurFailure::Cancelled.into() } else { fault })
    }

    /// Of all attempts at this trial, discarded ones included.
    pub fn spend(&self) -> Spend {
        if self.replay.is_some() {
            return Spend::default();
        }
        self.record.attempt.as_ref().map_or_else(|| self.allowance.budget.spend(), Attempt::spend)
    }

    pub fn has_answered(&self) -> bool {
        self.has_answered.load(Ordering::Relaxed)
    }

    /// Whether calls of an interrupted attempt are left to serve.
    pub fn is_catching_up(&self) -> bool {
        !self.earlier.lock().0.is_empty()
    }

    /// The number of the first replayed call whose request differed from the recorded one.
    pub fn first_divergence(&self) -> Option<u32> {
        self.replay.as_ref()?.first_divergence.get().copied()
    }

    fn check_size(&self, pending: &Pending) -> Result<(), Stop> {
        if pending.request.bytes.len() > self.limits.max_request_bytes {
            return Err(GaveUp::RequestLimit.into());
        }
        Ok(())
    }

    /// Whether the model cannot yet have run up any cost.
    fn is_blameless(&self) -> bool {
        self.forgives && !self.has_answered()
    }

    fn judge(&self, pending: &Pending, call: &Call) -> Verdict {
        let model = self.replay.as_ref().map_or(&self.provider.circuit.model, |replay| &replay.model);
        let guard = Guard { route: &self.route, api: pending.request.api, model, release: self.release };
        let verdict = guard.judge(&call.answer);
        if verdict.ruling.is_ok() {
            self.has_answered.store(true, Ordering::Relaxed);
            if call.request_digest == pending.request.digest || self.replay.is_some() {
                self.estimator.lock().learn(&pending.request.size, verdict.bill.tokens);
            }
        }
        verdict
    }

    fn reply(&self, ruling: Result<Accepted, Failure>, answer: &Answer) -> Result<Reply, Stop> {
        let has_answered = self.has_answered();
        match (ruling, answer) {
            (Ok(accepted), _) => Ok(Reply::Accepted(Box::new(accepted))),
            // Once the route has worked, a refused request is of the agent's making, and must not be a way to turn
            // its failure into ours.
            (Err(Failure { trouble: Trouble::BadRequest, .. }), Answer::Http { status: status @ 400.., body })
                if self.is_relayed && has_answered =>
            {
                Ok(Reply::BadRequest { status: *status, body: body.clone() })
            }
            (Err(failure), _) => Err(failure.stop(Standing { has_answered, forgives: self.forgives })),
        }
    }
}

fn is_unfinished(call: &ToolCall) -> bool {
    // A server that parses the arguments itself leaves them empty.
    call.arguments.trim() == "{}" || serde_json::from_str::<serde::de::IgnoredAny>(&call.arguments).is_err()
}

fn billed(call: Call, bill: Bill, worst_case: Decimal) -> Call {
    let reserved_usd = (bill.cost.is_none() && !worst_case.is_zero()).then_some(worst_case);
    Call {
        tokens: bill.tokens,
        cost_usd: bill.cost,
        cost_computed: bill.is_computed,
        reserved_usd,
        message: None,
        ..call
    }
}
