//! Rebuilds one conversation, in chat format, from requests that each repeat all of it.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::{Value, json};

use crate::evidence::{Record, text_of};
use crate::model::Api;

/// How often each message occurs.
pub type Counts = HashMap<u64, u32>;

#[derive(Default)]
pub struct History {
    recorded: Counts,
}

impl History {
    /// Records the messages that no earlier request or response had.
    pub fn add_request(&mut self, api: Api, request: &Value, record: &Record) -> Counts {
        let mut counts = Counts::new();
        for message in chat_messages(api, request) {
            let key = key(&message);
            let count = counts.entry(key).and_modify(|count| *count += 1).or_insert(1);
            let recorded = self.recorded.entry(key).or_default();
            if *count > *recorded {
                *recorded = *count;
                record.message(message, None);
            }
        }
        counts
    }

    pub fn add_response(&mut self, api: Api, response: &Value, asked: &Counts, call: usize, record: &Record) {
        let mut messages = Vec::new();
        match api {
            Api::Chat => messages.push(response["choices"][0]["message"].clone()),
            Api::Messages => add_blocks(&mut messages, "assistant", &response["content"]),
            Api::Responses => items(&response["output"]).for_each(|item| add_item(&mut messages, item)),
        }
        let mut message = messages.pop().unwrap_or_else(|| json!({"content": ""}));
        message["role"] = "assistant".into();
        // The agent's next request will bring it back.
        let key = key(&message);
        let recorded = self.recorded.entry(key).or_default();
        *recorded = (*recorded).max(asked.get(&key).unwrap_or(&0) + 1);
        record.message(message, Some(call));
    }
}

/// Leaves out what agents change when they send a message back: cache marks, reasoning, the spacing of arguments.
fn key(message: &Value) -> u64 {
    let mut hasher = DefaultHasher::new();
    let call_ids: Vec<_> = items(&message["tool_calls"]).map(|call| call["id"].as_str()).collect();
    (message["role"].as_str(), message["tool_call_id"].as_str(), call_ids).hash(&mut hasher);
    text_of(&message["content"]).trim().hash(&mut hasher);
    hasher.finish()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn chat_messages(api: Api, request: &Value) -> Vec<Value> {
    let mut messages = Vec::new();
    match api {
        Api::Chat => messages.extend(items(&request["messages"]).cloned()),
        Api::Messages => {
            add_blocks(&mut messages, "system", &request["system"]);
            for message in items(&request["messages"]) {
                add_blocks(&mut messages, message["role"].as_str().unwrap_or("user"), &message["content"]);
            }
        }
        Api::Responses => {
            add_blocks(&mut messages, "system", &request["instructions"]);
            items(&request["input"]).for_each(|item| add_item(&mut messages, item));
        }
    }
    messages
}

/// One Messages turn. Each block that is not the assistant's becomes a message, so that one that changes from call
/// to call does not bring the others along.
fn add_blocks(messages: &mut Vec<Value>, role: &str, content: &Value) {
    if let Some(text) = content.as_str() {
        add_text(messages, role, text);
    }
    for block in items(content) {
        match block["type"].as_str() {
            Some("tool_use") => add_call(messages, &block["id"], &block["name"], block["input"].to_string().into()),
            Some("tool_result") => add_result(messages, &block["tool_use_id"], &block["content"]),
            Some("thinking" | "redacted_thinking") => add_reasoning(messages, &block["thinking"]),
            _ => add_text(messages, role, &text_of(&json!([block]))),
        }
    }
}

/// One Responses item.
fn add_item(messages: &mut Vec<Value>, item: &Value) {
    match item["type"].as_str().unwrap_or("message") {
        "message" => add_text(messages, item["role"].as_str().unwrap_or("user"), &text_of(&item["content"])),
        "reasoning" => add_reasoning(messages, &item[if item["content"][0].is_null() { "summary" } else { "content" }]),
        "function_call" => add_call(messages, &item["call_id"], &item["name"], item["arguments"].clone()),
        "agent_message" => add_text(messages, "user", &text_of(&item["content"])),
        kind if kind.ends_with("_output") => add_result(messages, &item["call_id"], &item["output"]),
        kind if kind.ends_with("_call") => {
            let name = item.get("name").cloned().unwrap_or(kind.into());
            let input = ["input", "action", "operation", "arguments"].into_iter().find_map(|key| item.get(key));
            add_call(messages, &item["call_id"], &name, json!({"input": input}).to_string().into());
        }
        // Tool lists, settings and encrypted summaries: nobody said them.
        _ => {}
    }
}

fn add_text(messages: &mut Vec<Value>, role: &str, text: &str) {
    match role {
        "assistant" => append(&mut assistant(messages)["content"], text),
        _ => messages.push(json!({"role": role, "content": text})),
    }
}

fn add_reasoning(messages: &mut Vec<Value>, reasoning: &Value) {
    append(&mut assistant(messages)["reasoning"], &text_of(reasoning));
}

fn add_call(messages: &mut Vec<Value>, id: &Value, name: &Value, arguments: Value) {
    let call = json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
    match &mut assistant(messages)["tool_calls"] {
        Value::Array(calls) => calls.push(call),
        none => *none = json!([call]),
    }
}

fn add_result(messages: &mut Vec<Value>, id: &Value, content: &Value) {
    messages.push(json!({"role": "tool", "tool_call_id": id, "content": text_of(content)}));
}

/// The assistant message that is being put together.
fn assistant(messages: &mut Vec<Value>) -> &mut Value {
    if messages.last().is_none_or(|last| last["role"] != "assistant") {
        messages.push(json!({"role": "assistant", "content": ""}));
    }
    let last = messages.len() - 1;
    &mut messages[last]
}

fn append(slot: &mut Value, text: &str) {
    match slot {
        Value::String(earlier) if !earlier.is_empty() => earlier.extend(["\n", text]),
        _ => *slot = text.into(),
    }
}
