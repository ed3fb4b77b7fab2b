//! Judges a provider's answer, failing closed. No I/O: a replayed answer goes through the same code.

use rust_decimal::Decimal;
use serde_json::{Value, json};

use super::api::{Api, is_listed};
use super::budget::usd;
use super::routes::{Kind, Route};
use crate::contract::Fault::{self, ProviderError, ProviderIdentity, ProviderResponse, ProviderUsage, UnexpectedField};
use crate::contract::{GaveUp, Stop};
use crate::evidence::{Answer, Tokens};

const CHOICE_KEYS: &str = "index message finish_reason native_finish_reason logprobs error";
const MESSAGE_KEYS: &str =
    "role content refusal reasoning reasoning_details tool_calls annotations images audio name model";
const TOOL_CALL_KEYS: &str = "id type index function";
/// How OpenRouter, the providers behind it, vLLM and llama.cpp word a prompt that is too long.
const OVERFLOW_PHRASES: [&str; 7] = [
    "maximum context length",
    "context size",
    "context window",
    "prompt is too long",
    "input is too long",
    "exceeded model token limit",
    "input token count",
];
/// How llama.cpp words output of the model's that it cannot parse.
const UNPARSABLE_OUTPUT: &str = "Failed to parse input at pos";

pub struct Verdict {
    pub tokens: Tokens,
    /// `None` when it is not known.
    pub cost: Option<Decimal>,
    pub response: Result<Value, Stop>,
}

pub fn judge(api: Api, route: &Route, answer: &Answer) -> Verdict {
    let (free, body, response) = match answer {
        Answer::Unreachable { why } => (
            true,
            Value::Null,
            Err(Fault::TransportFailure.because(format!("cannot connect to {}: {why}", route.endpoint))),
        ),
        Answer::Refused { fault, why } => (true, Value::Null, Err(fault.because(why))),
        Answer::Broken { fault, why } => (false, Value::Null, Err(fault.because(why))),
        Answer::Oversized { outline } if was_cut_off(outline) => {
            (false, outline.clone(), Err(GaveUp::OutputTokenLimit.into()))
        }
        Answer::Oversized { outline } => {
            (false, outline.clone(), Err(Fault::ResponseLimit.because("the response is over agent.max_response_bytes")))
        }
        Answer::Http { status, body: text } => {
            let body = parse(text);
            let response = if *status == 200 { Ok(()) } else { Err(refusal(route, *status, &body, text)) };
            // No tokens were made, unless the request timed out on the way.
            ((400..500).contains(status) && *status != 408, body, response)
        }
    };
    // The cost comes first: the provider bills for malformed replies too.
    let (tokens, cost) = (tokens(api, &body["usage"]), cost(&body["usage"]));
    let response = response.and_then(|()| check(api, route, &body, &tokens, cost)).map(|()| body);
    let (tokens, cost) = match cost {
        None if free => {
            (Tokens { prompt_tokens: Some(0), completion_tokens: Some(0), cached_tokens: Some(0) }, Some(Decimal::ZERO))
        }
        _ => (tokens, cost),
    };
    Verdict { tokens, cost: cost.filter(|_| route.kind == Kind::OpenRouter), response }
}

/// What `judge` needs of a response that is too large to keep.
pub fn outline(text: &str) -> Value {
    let body = parse(text);
    let choice = &body["choices"][0];
    let usage = Some(&body["usage"]).filter(|usage| usage.to_string().len() < 4096);
    let reason = |key: &str| choice[key].as_str().filter(|reason| reason.len() < 100);
    json!({"usage": usage, "finish_reason": reason("finish_reason"), "native_finish_reason": reason("native_finish_reason")})
}

/// Arguments that the token cap cut off come with `finish_reason: "tool_calls"`; only the native reason tells.
pub fn was_cut_off(choice: &Value) -> bool {
    let is_cap = |reason| is_listed("length max_tokens max_output_tokens MAX_TOKENS", reason);
    ["finish_reason", "native_finish_reason"].iter().any(|key| choice[key].as_str().is_some_and(is_cap))
}

/// Null if it is not JSON. JSON allows half of a surrogate pair, which a model can produce and Rust cannot hold.
fn parse(text: &str) -> Value {
    serde_json::from_str(text).or_else(|_| serde_json::from_str(&without_lone_surrogates(text))).unwrap_or_default()
}

fn without_lone_surrogates(text: &str) -> String {
    let unit = |text: &str| u16::from_str_radix(text.strip_prefix("\\u")?.get(..4)?, 16).ok();
    let (mut mended, mut rest) = (String::new(), text);
    while let Some(backslash) = rest.find('\\') {
        let (plain, escape) = rest.split_at(backslash);
        let (length, replacement) = match (unit(escape), escape.get(6..).and_then(unit)) {
            (Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => (12, None),
            (Some(0xd800..0xe000), _) => (6, Some("\u{fffd}")),
            _ => (if escape.starts_with("\\\\") { 2 } else { 1 }, None),
        };
        mended.extend([plain, replacement.unwrap_or(&escape[..length])]);
        rest = &escape[length..];
    }
    mended + rest
}

fn tokens(api: Api, usage: &Value) -> Tokens {
    let shape = api.shape();
    let count = |pointer: &str| usage.pointer(pointer)?.as_u64();
    let add = |sum: u64, pointer: &&str| sum.checked_add(count(pointer).unwrap_or(0));
    Tokens {
        prompt_tokens: count(shape.prompt_tokens).and_then(|own| shape.more_prompt_tokens.iter().try_fold(own, add)),
        completion_tokens: count(shape.completion_tokens),
        cached_tokens: count(shape.cached_tokens),
    }
}

fn cost(usage: &Value) -> Option<Decimal> {
    let own = usd(usage["cost"].as_f64()?)?;
    match usage["is_byok"] {
        // The provider's bill then goes to the user directly, and `cost` is only OpenRouter's fee.
        Value::Bool(true) => Some(own + usd(usage["cost_details"]["upstream_inference_cost"].as_f64()?)?),
        Value::Bool(false) | Value::Null => Some(own),
        _ => None,
    }
}

fn refusal(route: &Route, status: u16, body: &Value, text: &str) -> Stop {
    let message = error_message(&body["error"]).unwrap_or_else(|| text.trim().chars().take(300).collect());
    let hint = match status {
        300..400 => return ProviderResponse.because(format!("HTTP {status}: the guard follows no redirect")),
        400 if is_overflow(text) => return GaveUp::ConversationLimit.into(),
        500 if route.kind == Kind::OpenAi && message.starts_with(UNPARSABLE_OUTPUT) => {
            return GaveUp::InvalidToolCall.into();
        }
        401 => "; check the API key",
        402 => "; the account is out of credit, or has too many calls in flight",
        404 => "; the model may be retired, or no endpoint meets the route's provider, prices and data policy",
        429 => "; try fewer --jobs",
        _ => "",
    };
    ProviderError.because(format!("HTTP {status}: {}{hint}", message.trim_end_matches('.')))
}

/// A 404 is an outage or a retired model, unless it says that no endpoint supports something in the request.
pub fn blames_request(status: u16, body: &str) -> bool {
    let lacks_feature = ["found that support", "found that can handle"].iter().any(|phrase| body.contains(phrase));
    matches!(status, 400 | 413 | 422) || (status == 404 && lacks_feature)
}

fn is_overflow(error: &str) -> bool {
    let error = error.to_lowercase();
    OVERFLOW_PHRASES.iter().any(|phrase| error.contains(phrase))
}

/// Every member of an error is optional.
fn error_message(error: &Value) -> Option<String> {
    let message = error["message"].as_str().map_or_else(|| error.to_string(), str::to_owned);
    let upstream = error["metadata"]["raw"].as_str().map(|raw| format!(" ({raw})")).unwrap_or_default();
    (!error.is_null()).then(|| message.chars().chain(upstream.chars()).take(1000).collect())
}

fn check(api: Api, route: &Route, body: &Value, tokens: &Tokens, cost: Option<Decimal>) -> Result<(), Stop> {
    if !body.is_object() {
        return Err(ProviderResponse.because("the response is not a JSON object"));
    }
    let choice = &body["choices"][0];
    let malformed_call = choice["native_finish_reason"] == "MALFORMED_FUNCTION_CALL";
    if !malformed_call {
        check_errors(body, choice)?;
    }
    check_answer(api, body)?;
    check_identity(api, route, body)?;
    if malformed_call {
        return Err(GaveUp::InvalidToolCall.into());
    }
    if tokens.prompt_tokens.is_none() || tokens.completion_tokens.is_none() {
        return Err(ProviderUsage.because("the response's token counts are missing or invalid"));
    }
    match route.kind {
        Kind::OpenAi => Ok(()),
        Kind::OpenRouter if cost.is_none() => Err(ProviderUsage.because("the response's cost is missing or invalid")),
        Kind::OpenRouter => check_keys(api, route, body),
    }
}

fn check_errors(body: &Value, choice: &Value) -> Result<(), Stop> {
    for error in [&body["error"], &choice["error"]] {
        match error_message(error) {
            Some(message) if error["code"] == 400 && is_overflow(&message) => {
                return Err(GaveUp::ConversationLimit.into());
            }
            Some(message) => return Err(ProviderError.because(format!("an error inside HTTP 200: {message}"))),
            None => {}
        }
    }
    if choice["finish_reason"] == "error" || body["status"] == "failed" {
        return Err(ProviderError.because("the generation ended with an error"));
    }
    Ok(())
}

fn check_answer(api: Api, body: &Value) -> Result<(), Stop> {
    let name = api.shape().answer;
    let Some(items) = body[name].as_array().filter(|items| items.iter().all(Value::is_object)) else {
        return Err(ProviderResponse.because(format!("the response has no list of `{name}`")));
    };
    if api != Api::Chat {
        return Ok(());
    }
    let [choice] = &items[..] else {
        return Err(ProviderResponse.because(format!("the response has {} choices, not one", items.len())));
    };
    let (message, calls) = (&choice["message"], &choice["message"]["tool_calls"]);
    let calls_are_sound = calls.is_null() || calls.as_array().is_some_and(|calls| calls.iter().all(Value::is_object));
    if message.is_object() && calls_are_sound {
        return Ok(());
    }
    Err(ProviderResponse.because("the response's message or its tool calls are malformed"))
}

fn check_identity(api: Api, route: &Route, body: &Value) -> Result<(), Stop> {
    let model = &body["model"];
    if *model != *route.model && !route.model_aliases.iter().any(|alias| model == alias) {
        return Err(ProviderIdentity.because(format!(
            "the response is from model {model}, not {:?}; if that is its dated name, add it to the route's model_aliases",
            route.model
        )));
    }
    let (provider, pinned) = (api.provider(body), route.provider_name.as_deref());
    if route.kind == Kind::OpenRouter && provider != pinned {
        let (provider, pinned) = (provider.unwrap_or("nobody"), pinned.unwrap_or_default());
        return Err(ProviderIdentity.because(format!("the response is from provider {provider:?}, not {pinned:?}")));
    }
    Ok(())
}

fn check_keys(api: Api, route: &Route, body: &Value) -> Result<(), Stop> {
    let (shape, choice) = (api.shape(), &body["choices"][0]);
    let tool_calls = choice["message"]["tool_calls"].as_array().into_iter().flatten();
    let levels = [
        ("top level", body, shape.top_keys),
        ("usage", &body["usage"], shape.usage_keys),
        ("choice", choice, CHOICE_KEYS),
        ("message", &choice["message"], MESSAGE_KEYS),
    ];
    for (level, object, known) in levels.into_iter().chain(tool_calls.map(|call| ("tool call", call, TOOL_CALL_KEYS))) {
        let mut keys = object.as_object().into_iter().flat_map(|members| members.keys());
        if let Some(key) = keys.find(|key| !is_listed(known, key) && !route.extra_fields.contains(key)) {
            return Err(UnexpectedField.because(format!(
                "the response's {level} has the unknown key {key:?}; if it is harmless, add it to the route's extra_fields"
            )));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::contract::ModelFailure;

    #[test]
    fn output_that_llama_cpp_cannot_parse_is_the_models_failure() {
        let blames_model = |kind: &str, message: &str| {
            let route = json!({"endpoint": "http://127.0.0.1/v1", "model": "m", "provider": "p", "kind": kind});
            let route = serde_json::from_value(route).expect("the route is well formed");
            let answer = Answer::Http { status: 500, body: json!({"error": {"message": message}}).to_string() };
            matches!(
                judge(Api::Chat, &route, &answer).response,
                Err(Stop::Model(ModelFailure::GaveUp(GaveUp::InvalidToolCall)))
            )
        };
        assert!(blames_model("openai", "Failed to parse input at pos 22: ?"));
        assert!(!blames_model("openai", "Compute error."));
        assert!(!blames_model("openrouter", "Failed to parse input at pos 22: ?"));
    }
}
