//! A provider's response in any of the three APIs, read into one type.

use rust_decimal::Decimal;
use serde_json::{Value, json};

use super::api::{Api, is_listed};
use super::convert::{items, reply_message};
use super::errors::ProviderError;
use super::mend;
use super::money::usd;
use crate::chat::Message;
use crate::evidence::Tokens;

pub struct Response {
    pub model: Option<String>,
    /// The display name of the provider behind a router.
    pub provider: Option<String>,
    pub usage: StatedUsage,
    pub finish: Finish,
    /// An error in place of a reply.
    pub error: Option<ProviderError>,
    /// An error beside what the model had written by then.
    pub reply_error: Option<ProviderError>,
    pub message: Result<Message, Malformed>,
    /// The first of a router's plugins that touched the call.
    pub plugin: Option<String>,
    /// For the relay to pass on, and for the check of its keys.
    pub json: Value,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Malformed {
    #[error("the response is not a JSON object")]
    NoObject,
    #[error("the response has no list of `{0}`")]
    NoReply(&'static str),
    #[error("the response has {0} choices, not one")]
    Choices(usize),
    #[error("the response's message or its tool calls are malformed")]
    Message,
}

/// Why the model stopped writing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Finish {
    Done,
    TokenCap,
    Filter,
    /// The provider could not make a tool call of the output.
    MalformedCall,
    Error,
    Unstated,
}

#[derive(Debug, Default)]
pub struct StatedUsage {
    pub is_stated: bool,
    pub tokens: Tokens,
    /// The prompt tokens that were written to the cache.
    pub cache_writes: u64,
    /// Those of them that stay for an hour.
    pub long_cache_writes: u64,
    /// Some servers bill reasoning, and count it only in the total.
    pub all_but_prompt: u64,
    /// What a router says that the call cost.
    pub cost: Option<Decimal>,
}

impl Response {
    pub fn read(api: Api, text: &str) -> Self {
        let json = mend::parse(text);
        Self {
            model: json["model"].as_str().map(str::to_owned),
            provider: provider(api, &json).map(str::to_owned),
            usage: StatedUsage::read(api, &json["usage"]),
            finish: Finish::read(&reasons(api, &json)),
            error: ProviderError::read(&json),
            reply_error: ProviderError::read(&json["choices"][0]),
            message: message(api, &json),
            plugin: items(&json["openrouter_metadata"]["pipeline"]).find_map(plugin),
            json,
        }
    }

    /// A cold provider can answer so.
    pub fn is_blank(&self) -> bool {
        let Ok(message) = &self.message else { return false };
        let is_silent = message.text().trim().is_empty() && message.tool_calls.is_empty();
        is_silent && self.finish == Finish::Unstated && self.usage.tokens.completion_tokens.unwrap_or(0) == 0
    }
}

/// What is kept of a response that is too large to keep.
pub struct Outline {
    pub usage: StatedUsage,
    pub finish: Finish,
    /// Without the model's reply, the response would have been within the limit.
    pub is_reply_too_long: bool,
}

impl Outline {
    pub fn write(api: Api, text: &str, max_bytes: usize) -> Value {
        let json = mend::parse(text);
        let usage = Some(&json["usage"]).filter(|usage| usage.to_string().len() < 4096);
        let [reason, native_reason] = reasons(api, &json).map(|reason| reason.filter(|reason| reason.len() < 100));
        let reply = &json[api.reply()];
        let other_bytes = json.to_string().len().saturating_sub(reply.to_string().len());
        json!({
            "usage": usage,
            "finish_reason": reason,
            "native_finish_reason": native_reason,
            "reply_too_long": reply.is_array() && other_bytes <= max_bytes && text.trim().len() > max_bytes,
        })
    }

    pub fn read(api: Api, outline: &Value) -> Self {
        Self {
            usage: StatedUsage::read(api, &outline["usage"]),
            finish: Finish::read(&[outline["finish_reason"].as_str(), outline["native_finish_reason"].as_str()]),
            is_reply_too_long: outline["reply_too_long"] == true,
        }
    }
}

/// The API's own reason, and the more exact one that some give beside it.
fn reasons(api: Api, json: &Value) -> [Option<&str>; 2] {
    let choice = &json["choices"][0];
    match api {
        Api::Chat => [choice["finish_reason"].as_str(), choice["native_finish_reason"].as_str()],
        Api::Messages => [json["stop_reason"].as_str(), None],
        Api::Responses => [json["status"].as_str(), json["incomplete_details"]["reason"].as_str()],
    }
}

impl Finish {
    /// Arguments that the token cap cut off come with `tool_calls`; only the exact reason tells.
    fn read(reasons: &[Option<&str>; 2]) -> Self {
        let is_any = |names| reasons.iter().flatten().any(|reason| is_listed(names, reason));
        if is_any("MALFORMED_FUNCTION_CALL") {
            return Self::MalformedCall;
        }
        if reasons[0].is_some_and(|reason| is_listed("error failed", reason)) {
            return Self::Error;
        }
        if is_any("length max_tokens max_output_tokens MAX_TOKENS model_context_window_exceeded") {
            return Self::TokenCap;
        }
        if is_any("content_filter refusal") {
            return Self::Filter;
        }
        match reasons[0] {
            None | Some("" | "queued" | "in_progress") => Self::Unstated,
            Some(_) => Self::Done,
        }
    }
}

impl StatedUsage {
    pub fn read(api: Api, usage: &Value) -> Self {
        let count = |pointer: &str| usage.pointer(pointer).and_then(Value::as_u64);
        let (prompt, completion, cached, written) = match api {
            Api::Chat => (
                "/prompt_tokens",
                "/completion_tokens",
                "/prompt_tokens_details/cached_tokens",
                "/prompt_tokens_details/cache_write_tokens",
            ),
            Api::Messages => {
                ("/input_tokens", "/output_tokens", "/cache_read_input_tokens", "/cache_creation_input_tokens")
            }
            Api::Responses => (
                "/input_tokens",
                "/output_tokens",
                "/input_tokens_details/cached_tokens",
                "/input_tokens_details/cache_write_tokens",
            ),
        };
        let cached_tokens = count(cached);
        let cache_writes = count(written).unwrap_or(0);
        let mut prompt_tokens = count(prompt);
        if api == Api::Messages {
            // It counts apart what went to or came from the cache.
            prompt_tokens =
                prompt_tokens.and_then(|own| own.checked_add(cached_tokens.unwrap_or(0))?.checked_add(cache_writes));
        }
        Self {
            is_stated: !usage.is_null(),
            tokens: Tokens { prompt_tokens, completion_tokens: count(completion), cached_tokens },
            cache_writes,
            long_cache_writes: count("/cache_creation/ephemeral_1h_input_tokens").unwrap_or(0),
            all_but_prompt: count("/total_tokens").unwrap_or(0).saturating_sub(prompt_tokens.unwrap_or(0)),
            cost: stated_cost(usage),
        }
    }
}

fn stated_cost(usage: &Value) -> Option<Decimal> {
    let own = usd(usage["cost"].as_f64()?)?;
    match usage["is_byok"] {
        // The provider's bill then goes to the user directly, and `cost` is only OpenRouter's fee.
        Value::Bool(true) => Some(own + usd(usage["cost_details"]["upstream_inference_cost"].as_f64()?)?),
        Value::Bool(false) | Value::Null => Some(own),
        _ => None,
    }
}

fn provider(api: Api, json: &Value) -> Option<&str> {
    if api != Api::Responses {
        return json["provider"].as_str();
    }
    let mut endpoints = items(&json["openrouter_metadata"]["endpoints"]["available"]);
    endpoints.find(|endpoint| endpoint["selected"] == true)?["provider"].as_str()
}

/// A guardrail that looked at the call and found nothing has changed nothing.
fn plugin(stage: &Value) -> Option<String> {
    let flagged = stage["data"]["flagged"].as_bool().unwrap_or(stage["name"] != "moderation");
    if stage["type"] == "guardrail" && !flagged {
        return None;
    }
    let name = stage["name"].as_str().or(stage["type"].as_str()).unwrap_or("unnamed");
    Some(name.chars().take(100).collect())
}

fn message(api: Api, json: &Value) -> Result<Message, Malformed> {
    let is_list_of_objects = |list: &Value| list.is_array() && items(list).all(Value::is_object);
    if !json.is_object() {
        return Err(Malformed::NoObject);
    }
    let reply = &json[api.reply()];
    if !is_list_of_objects(reply) {
        return Err(Malformed::NoReply(api.reply()));
    }
    if api == Api::Chat {
        if items(reply).len() != 1 {
            return Err(Malformed::Choices(items(reply).len()));
        }
        let message = &reply[0]["message"];
        let calls = &message["tool_calls"];
        if !message.is_object() || !(calls.is_null() || is_list_of_objects(calls)) {
            return Err(Malformed::Message);
        }
    }
    Ok(reply_message(api, reply))
}
