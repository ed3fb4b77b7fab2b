//! Lets an agent that speaks Chat use Anthropic's own API, which caches prompts only through Messages.

use serde_json::{Value, json};

use crate::chat::{Message, Reasoning};
use crate::model::api::{Api, is_listed};
use crate::model::convert::{blocks, items, request_messages};
use crate::model::guard::Accepted;
use crate::model::prompt::{Turns, thinking_options};
use crate::model::response::{Finish, StatedUsage};

/// The fields of a Chat request that Messages has a place for.
pub fn carries(field: &str) -> bool {
    is_listed("messages tools tool_choice stop reasoning reasoning_effort temperature top_k top_p cache_control", field)
}

pub fn request(chat: &Value) -> Value {
    let effort = chat["reasoning_effort"].as_str().or(chat["reasoning"]["effort"].as_str());
    let mut request = effort.map_or(json!({}), thinking_options);

    let messages = request_messages(Api::Chat, chat);
    let spoken = messages.iter().flat_map(|message| blocks(message).into_iter().map(|block| (message.role, block)));
    let Turns { system, turns } = Turns::of(spoken);
    request["messages"] = turns.into_iter().map(|(role, content)| json!({"role": role, "content": content})).collect();
    if !system.is_empty() {
        request["system"] = system.into();
    }
    if chat["tools"].is_array() {
        request["tools"] = items(&chat["tools"]).map(|tool| self::tool(&tool["function"])).collect();
    }
    if let Some(choice) = tool_choice(&chat["tool_choice"]) {
        request["tool_choice"] = choice;
    }
    if let Some(stop) = chat.get("stop") {
        request["stop_sequences"] = if stop.is_string() { json!([stop]) } else { stop.clone() };
    }
    for name in ["temperature", "top_k", "top_p", "cache_control"] {
        if let Some(value) = chat.get(name) {
            request[name] = value.clone();
        }
    }
    request
}

fn tool(function: &Value) -> Value {
    let schema = function.get("parameters").cloned().unwrap_or_else(|| json!({"type": "object"}));
    json!({"name": function["name"], "description": function["description"].as_str().unwrap_or_default(), "input_schema": schema})
}

fn tool_choice(choice: &Value) -> Option<Value> {
    match choice.as_str() {
        Some("required") => Some(json!({"type": "any"})),
        Some(other) => Some(json!({"type": other})),
        None => Some(json!({"type": "tool", "name": choice["function"].get("name")?})),
    }
}

pub fn response(Accepted { message, finish, json }: &Accepted) -> Value {
    let finish_reason = match finish {
        Finish::TokenCap => "length",
        Finish::Filter => "content_filter",
        _ if message.tool_calls.is_empty() => "stop",
        _ => "tool_calls",
    };
    // Signed blocks stay here: one that came back after the agent had edited its history would be refused.
    let reasoning = Reasoning { content: message.reasoning.text(), ..Reasoning::default() };
    let tokens = StatedUsage::read(Api::Messages, &json["usage"]).tokens;
    let prompt_tokens = tokens.prompt_tokens.unwrap_or(0);
    let completion_tokens = tokens.completion_tokens.unwrap_or(0);
    json!({
        "id": json["id"],
        "object": "chat.completion",
        "created": 0,
        "model": json["model"],
        "choices": [{"index": 0, "finish_reason": finish_reason, "message": Message { reasoning, ..message.clone() }}],
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens.saturating_add(completion_tokens),
            "prompt_tokens_details": {"cached_tokens": tokens.cached_tokens.unwrap_or(0)},
        },
    })
}
