//! The model, as one trial's agent sees it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use tokio_util::sync::CancellationToken;

use super::earlier::Journaled;
use super::live::Live;
use super::replayed::Replayed;
use super::shared::{Answered, Pending, Reply, Shared};
use crate::chat::{Message, ToolCall};
use crate::clock::Clock;
use crate::contract::{CallLimits, GaveUp, OurFailure, Request, Stop};
use crate::evidence::{Attempt, Record, Spend};
use crate::model::models::Models;
use crate::model::outgoing::{Outgoing, Release};
use crate::model::prompt::{Encoded, Prompt};
use crate::model::response::Finish;
use crate::model::route::Route;

pub struct Model {
    shared: Arc<Shared>,
    source: Source,
    turns: AtomicU32,
    cancelled: CancellationToken,
}

/// Where the answers come from.
enum Source {
    Replay(Box<Replayed>),
    /// What an interrupted attempt has paid for comes first.
    Provider {
        earlier: Journaled,
        live: Arc<Live>,
    },
}

/// The model's reply to a built-in agent.
pub struct Turn {
    /// The call's index in the trajectory.
    pub call: usize,
    /// From 1.
    pub number: u32,
    pub message: Message,
    /// By the token cap. Its tool calls must then be neither run nor repaired.
    pub is_cut_off: bool,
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
        let release = if models.recorded_by_first_release(&request.cell) { Release::First } else { Release::Current };
        let shared = Arc::new(Shared::new(request, route, record, release));
        let source = match &models.replay {
            Some(file) => Source::Replay(Box::new(Replayed::new(shared.clone(), file.clone()))),
            None => Source::Provider {
                earlier: Journaled::new(shared.clone()),
                live: Live::new(shared.clone(), models, request, clock, cancelled.clone()),
            },
        };
        Arc::new(Self { shared, source, turns: 0.into(), cancelled })
    }

    pub fn route(&self) -> &Route {
        &self.shared.route
    }

    pub fn limits(&self) -> &CallLimits {
        &self.shared.limits
    }

    pub fn record(&self) -> &Record {
        &self.shared.record
    }

    pub(in crate::model) fn release(&self) -> Release {
        self.shared.release
    }

    pub fn has_answered(&self) -> bool {
        self.shared.has_answered()
    }

    pub fn encode(&self, message: &Message) -> Encoded {
        Encoded::new(self.route().kind.api(), message, self.release())
    }

    /// Records the call. The message is the agent's to record, unless a filter ends the trial with it.
    pub async fn ask(&self, prompt: &Prompt<'_>) -> Result<Turn, Stop> {
        let Shared { route, limits, record, release, forgives, .. } = &*self.shared;
        let request = prompt.body(route, limits.max_output_tokens).into_outgoing(route, *release);
        let Answered { turn, call, tokens, reply } = self.call(request).await?;
        let Reply::Accepted(accepted) = reply else { unreachable!("only a relayed agent is told of a bad request") };
        let (message, finish) = (accepted.message, accepted.finish);
        if finish == Finish::Filter && message.tool_calls.is_empty() && *forgives {
            record.message(message, Some(call));
            return Err(GaveUp::ContentFilter.into());
        }
        // Some servers say `tool_calls` and nothing else of a call that they cut.
        let reached_cap = tokens.completion_tokens >= Some(limits.max_output_tokens.into());
        let ends_unfinished = message.tool_calls.last().is_some_and(is_unfinished);
        let is_cut_silently = *release == Release::Current && reached_cap && ends_unfinished;
        Ok(Turn { call, number: turn, message, is_cut_off: finish == Finish::TokenCap || is_cut_silently })
    }

    /// Once an attempt is sent, dropping this future does not abandon it: `settle` still waits for its cost.
    pub(in crate::model) async fn call(&self, request: Outgoing) -> Result<Answered, Stop> {
        let turn = self.turns.fetch_add(1, Ordering::Relaxed) + 1;
        if turn > self.limits().max_turns {
            return Err(GaveUp::TurnLimit.into());
        }
        let worst_case = self.shared.worst_case(&request);
        log::debug!("{}: call {turn}, {} bytes, at most ${worst_case}", self.shared.cell, request.bytes.len());
        let pending = Pending { turn, request, worst_case };

        match &self.source {
            Source::Replay(replayed) => replayed.serve(pending).await,
            Source::Provider { earlier, live } => match earlier.serve(&pending, live.pinned_model())? {
                Some(answered) => Ok(answered),
                None => live.send_until_answered(pending).await,
            },
        }
    }

    /// The relayed agent has this call's reply.
    pub(in crate::model) fn note_heard(&self, turn: u32) {
        if let Source::Provider { live, .. } = &self.source {
            live.note_heard(turn);
        }
    }

    /// Waits for the calls that the agent left behind. Returns the first way in which they let the agent down.
    pub async fn settle(&self) -> Option<Stop> {
        let mut unheard_delay = None;
        if let Source::Provider { earlier, live } = &self.source {
            live.finish().await;
            earlier.record_the_rest();
            unheard_delay = live.first_unheard_delay();
        }
        let fault = self.shared.late_fault.get().cloned().or(unheard_delay)?;
        Some(if self.cancelled.is_cancelled() { OurFailure::Cancelled.into() } else { fault })
    }

    /// Of all attempts at this trial, discarded ones included.
    pub fn spend(&self) -> Spend {
        if let Source::Replay(_) = self.source {
            return Spend::default();
        }
        self.record().attempt.as_ref().map_or_else(|| self.shared.allowance.budget.spend(), Attempt::spend)
    }

    /// Whether calls of an interrupted attempt are left to serve.
    pub fn is_catching_up(&self) -> bool {
        matches!(&self.source, Source::Provider { earlier, .. } if earlier.has_more())
    }

    /// The number of the first replayed call whose request differed from the recorded one.
    pub fn first_divergence(&self) -> Option<u32> {
        let Source::Replay(replayed) = &self.source else { return None };
        replayed.first_divergence.get().copied()
    }
}

fn is_unfinished(call: &ToolCall) -> bool {
    // A server that parses the arguments itself leaves them empty.
    call.arguments.trim() == "{}" || serde_json::from_str::<serde::de::IgnoredAny>(&call.arguments).is_err()
}
