//! What a trial's calls have in common, wherever their answers come from.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rust_decimal::Decimal;

use crate::contract::{AgentKind, CallLimits, CellId, GaveUp, Request, Stop};
use crate::evidence::{Answer, Call, Record, Tokens};
use crate::model::account::Allowance;
use crate::model::budget::Reservation;
use crate::model::errors::Trouble;
use crate::model::estimate::Estimator;
use crate::model::guard::{Accepted, Bill, Failure, Guard, Judgement, Standing};
use crate::model::money::usd;
use crate::model::outgoing::{Outgoing, Release};
use crate::model::route::Route;

pub struct Shared {
    pub cell: CellId,
    pub route: Arc<Route>,
    pub limits: CallLimits,
    pub record: Arc<Record>,
    pub release: Release,
    pub forgives: bool,
    /// The agent is a program of the image, with timeouts and retries of its own.
    pub is_relayed: bool,
    pub allowance: Allowance,
    /// The first failure of ours in a call that the agent had left behind.
    pub late_fault: OnceLock<Stop>,
    estimator: Mutex<Estimator>,
    has_answered: AtomicBool,
}

/// A call that is about to be made.
pub struct Pending {
    pub turn: u32,
    pub request: Outgoing,
    pub worst_case: Decimal,
}

/// How a call ended, if the trial goes on.
pub struct Answered {
    pub turn: u32,
    /// The last attempt's index in the trajectory.
    pub call: usize,
    pub tokens: Tokens,
    pub reply: Reply,
}

pub enum Reply {
    Accepted(Box<Accepted>),
    /// The provider refuses what a relayed agent asked. It cost nothing, and it counts as a turn.
    BadRequest {
        status: u16,
        body: String,
    },
}

impl Shared {
    pub fn new(request: &Request, route: Arc<Route>, record: Arc<Record>, release: Release) -> Self {
        let limits = request.agent.calls;
        Self {
            cell: request.cell.clone(),
            route,
            limits,
            record,
            release,
            forgives: request.rules.forgives,
            is_relayed: matches!(request.agent.kind, AgentKind::Command { .. }),
            allowance: Allowance::new(usd(limits.max_cost_usd)),
            late_fault: OnceLock::new(),
            estimator: Mutex::default(),
            has_answered: false.into(),
        }
    }

    pub fn has_answered(&self) -> bool {
        self.has_answered.load(Ordering::Relaxed)
    }

    pub fn worst_case(&self, request: &Outgoing) -> Decimal {
        let prompt_tokens = self.estimator.lock().most_tokens(&request.size);
        let prices = self.route.prices().unwrap_or_default();
        prices.worst_case(prompt_tokens, request.cache_life, request.max_output_tokens)
    }

    pub fn check_size(&self, pending: &Pending) -> Result<(), Stop> {
        if pending.request.bytes.len() > self.limits.max_request_bytes {
            return Err(GaveUp::RequestLimit.into());
        }
        Ok(())
    }

    /// Holds the call's worst case in the trial's own cap.
    pub async fn reserve(&self, pending: &Pending) -> Result<Reservation, Stop> {
        // The model cannot yet have run up any cost.
        let is_blameless = self.forgives && !self.has_answered();
        self.allowance.reserve(pending.worst_case, is_blameless).await
    }

    /// `pinned_model` is the first model name that came back.
    pub fn judge(&self, pending: &Pending, call: &Call, pinned_model: &OnceLock<String>) -> Judgement {
        let guard = Guard { route: &self.route, api: pending.request.api, model: pinned_model, release: self.release };
        let judgement = guard.judge(&call.answer);
        if judgement.ruling.is_ok() {
            self.has_answered.store(true, Ordering::Relaxed);
            // The tokens of an answer to another request say nothing of this one's.
            if call.request_digest == pending.request.digest {
                self.estimator.lock().learn(&pending.request.size, judgement.bill.tokens);
            }
        }
        judgement
    }

    pub fn reply(&self, ruling: Result<Accepted, Failure>, answer: &Answer) -> Result<Reply, Stop> {
        let failure = match ruling {
            Ok(accepted) => return Ok(Reply::Accepted(Box::new(accepted))),
            Err(failure) => failure,
        };
        let has_answered = self.has_answered();
        // Once the route has worked, a refused request is of the agent's making, and must not be a way to turn
        // its failure into ours.
        let is_the_agents = self.is_relayed && has_answered && failure.trouble == Trouble::BadRequest;
        if is_the_agents && let Answer::Http { status: status @ 400.., body } = answer {
            return Ok(Reply::BadRequest { status: *status, body: body.clone() });
        }
        Err(failure.stop(Standing { has_answered, forgives: self.forgives }))
    }

    /// Puts the call into the trajectory, and returns its index there.
    pub fn record_billed(&self, call: Call, bill: Bill, worst_case: Decimal) -> usize {
        let reserved_usd = (bill.cost.is_none() && !worst_case.is_zero()).then_some(worst_case);
        self.record.call(Call {
            tokens: bill.tokens,
            cost_usd: bill.cost,
            cost_computed: bill.is_computed,
            reserved_usd,
            message: None,
            ..call
        })
    }
}
