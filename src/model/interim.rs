//! The old interface, until its users have moved.

use std::sync::Arc;

use rust_decimal::Decimal;
use serde::Serialize;
use serde_json::Value;

use super::api::{Api, is_listed};
use super::budget::Budget;
use super::calls::{Model, Reply};
use super::outgoing::{Body, Release};
use super::route::Route;
use crate::contract::Stop;
use crate::evidence::{Attempt, Call, Record, Spend};

pub struct OldReply {
    pub call: usize,
    pub response: Result<Value, Stop>,
}

impl Model {
    pub async fn call(
        self: &Arc<Self>,
        api: Api,
        members: impl Serialize,
        max_output_tokens: u32,
    ) -> Result<OldReply, Stop> {
        let request =
            Body { api, members, parts: Vec::new(), max_output_tokens }.into_outgoing(&self.route, self.release);
        let exchange = self.exchange(request).await?;
        let Reply::Accepted(accepted) = exchange.reply else { unreachable!() };
        Ok(OldReply { call: exchange.call, response: Ok(accepted.json) })
    }
}

pub fn was_cut_off(choice: &Value) -> bool {
    let is_cap = |reason| is_listed("length max_tokens max_output_tokens MAX_TOKENS", reason);
    ["finish_reason", "native_finish_reason"].iter().any(|key| choice[key].as_str().is_some_and(is_cap))
}

impl Api {
    pub fn pinned(self, members: impl Serialize, route: &Route, max_output_tokens: u32) -> Vec<u8> {
        Body { api: self, members, parts: Vec::new(), max_output_tokens }.pinned(route, Release::Current)
    }
}

impl Route {
    pub fn adapt_tool_choice(&self, body: &mut Value) {
        if !self.kind.is_router() {
            body["tool_choice"] = "required".into();
        }
    }
}

impl Budget {
    pub fn spent(&self) -> Decimal {
        self.spend().total()
    }
}

pub fn recast<T: serde::de::DeserializeOwned>(message: impl Serialize) -> T {
    serde_json::from_value(serde_json::json!(message)).expect("a message")
}

/// Inherent methods win over these as soon as they exist.
#[allow(dead_code)]
pub trait Awaited {
    fn take_earlier_calls(&self) -> Vec<Call> {
        Vec::new()
    }
    fn forbids_new_calls(&self) -> Option<Stop> {
        None
    }
    fn flushed(&self) -> std::future::Ready<Result<(), String>> {
        std::future::ready(Ok(()))
    }
    fn spend(&self) -> Spend {
        Spend::default()
    }
}

impl Awaited for Record {}
impl Awaited for Attempt {}
