//! One attempt at a model call, as the trajectory and the journal keep it.

use std::ops::Not;

use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::contract::{Fault, Ref};

#[derive(Clone, Serialize, Deserialize)]
pub struct Call {
    /// From 1. The attempts at one call share it. The first release wrote none.
    #[serde(default)]
    pub turn: u32,
    pub request_digest: Ref,
    pub generation_id: Option<String>,
    #[serde(flatten)]
    pub answer: Answer,
    /// It arrived after the agent had been stopped, and counts only for its cost.
    #[serde(default)]
    pub late: bool,
    /// It gave nothing, so another attempt was to follow.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub resent: bool,
    /// It was sent before the trial was interrupted, and not again.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub earlier: bool,
    #[serde(flatten)]
    pub tokens: Tokens,
    /// Exact, so a string.
    pub cost_usd: Option<Decimal>,
    /// The cost comes from the tokens and the route's prices, since the provider states none.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub cost_computed: bool,
    /// The worst case, which counts against the caps in place of an unknown cost.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reserved_usd: Option<Decimal>,
    /// The index of the assistant message that it became.
    pub message: Option<usize>,
}

impl Call {
    /// An attempt that has not been judged yet.
    pub fn new(turn: u32, request_digest: Ref, answer: Answer) -> Self {
        Self {
            turn,
            request_digest,
            generation_id: None,
            answer,
            late: false,
            resent: false,
            earlier: false,
            tokens: Tokens::default(),
            cost_usd: None,
            cost_computed: false,
            reserved_usd: None,
            message: None,
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Answer {
    Http {
        status: u16,
        body: String,
    },
    /// Over `max_response_bytes`. Only what says its cost and why it ended is kept.
    Oversized {
        outline: Value,
    },
    /// No connection was made, so nothing was billed.
    Unreachable {
        why: String,
    },
    /// The call was sent, and no whole response came.
    Broken {
        fault: Fault,
        why: String,
    },
    /// The guard did not send it.
    Refused {
        fault: Fault,
        why: String,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tokens {
    /// Cached ones included.
    pub prompt_tokens: Option<u64>,
    pub completion_tokens: Option<u64>,
    pub cached_tokens: Option<u64>,
}

impl Tokens {
    pub const ZERO: Self = Self { prompt_tokens: Some(0), completion_tokens: Some(0), cached_tokens: Some(0) };
}
