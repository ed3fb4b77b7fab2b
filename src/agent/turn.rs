//! One exchange with the model, for the two agents that the bridge itself prompts.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::contract::{GaveUp, Stop};
use crate::evidence::text_of;
use crate::model::{Api, Model, was_cut_off};

pub struct Turn {
    /// The assistant's message, as it goes back to the provider.
    pub message: Value,
    /// Never empty.
    pub calls: Vec<ToolCall>,
}

pub struct ToolCall {
    pub id: String,
    pub name: String,
    pub arguments: String,
}

/// Records the model's message, and stops the agent unless that calls a tool.
pub async fn ask(model: &Arc<Model>, body: impl serde::Serialize) -> Result<Turn, Stop> {
    let reply = model.call(Api::Chat, body, model.limits.max_output_tokens).await?;
    let choice = reply.response?["choices"][0].take();
    let said = &choice["message"];
    let listed = said["tool_calls"].as_array().into_iter().flatten().enumerate();
    let calls: Vec<_> = listed.map(|(index, call)| ToolCall::new(call, reply.call, index)).collect();

    let mut message = json!({"role": "assistant", "content": said["content"]});
    // Gemini answers 400 unless this comes back unchanged.
    if !said["reasoning_details"].is_null() {
        message["reasoning_details"] = said["reasoning_details"].clone();
    }
    let mut recorded = message.clone();
    for key in ["reasoning", "refusal"].into_iter().filter(|key| !said[key].is_null()) {
        recorded[key] = said[key].clone();
    }
    if !calls.is_empty() {
        recorded["tool_calls"] = calls.iter().map(|call| call.to_json(&call.name, &call.arguments)).collect();
        message["tool_calls"] = calls.iter().map(ToolCall::to_acceptable_json).collect();
    }
    model.record.message(recorded, Some(reply.call));

    if was_cut_off(&choice) {
        return Err(GaveUp::OutputTokenLimit.into());
    }
    if calls.is_empty() {
        let is_silent = [&said["content"], &said["refusal"]].iter().all(|text| text_of(text).trim().is_empty());
        return Err(if is_silent { GaveUp::EmptyReply } else { GaveUp::NoToolCall }.into());
    }
    Ok(Turn { message, calls })
}

impl ToolCall {
    fn new(call: &Value, turn: usize, index: usize) -> Self {
        let id = call["id"].as_str().filter(|id| !id.is_empty());
        Self {
            id: id.map_or_else(|| format!("call_{turn}_{index}"), str::to_owned),
            name: call["function"]["name"].as_str().unwrap_or_default().to_owned(),
            arguments: match &call["function"]["arguments"] {
                Value::String(text) => text.clone(),
                Value::Null => String::new(),
                other => other.to_string(),
            },
        }
    }

    fn to_json(&self, name: &str, arguments: &str) -> Value {
        json!({"id": self.id, "type": "function", "function": {"name": name, "arguments": arguments}})
    }

    /// Providers refuse a history with a malformed call, which would turn the model's mistake into their error.
    fn to_acceptable_json(&self) -> Value {
        let is_name = (1..=64).contains(&self.name.len())
            && self.name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
        let is_object = serde_json::from_str::<Value>(&self.arguments).is_ok_and(|arguments| arguments.is_object());
        self.to_json(if is_name { &self.name } else { "invalid_name" }, if is_object { &self.arguments } else { "{}" })
    }

    pub fn parse<'a, T: serde::Deserialize<'a>>(&'a self) -> Result<T, String> {
        if !self.arguments.trim_start().starts_with('{') {
            return Err("the arguments must be a JSON object".into());
        }
        serde_json::from_str(&self.arguments).map_err(|error| format!("invalid arguments: {error}"))
    }
}
