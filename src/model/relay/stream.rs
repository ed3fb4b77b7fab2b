//! Retells a whole response as the server-sent events that a streaming client expects.
//!
//! The provider is asked without streaming, so that the guard has passed all of a response before the agent sees any.

use std::fmt::Write;

use serde_json::{Value, json};

use crate::model::Api;

pub fn events(api: Api, response: &Value) -> String {
    let mut text = String::new();
    let events = match api {
        Api::Chat => chat(response),
        Api::Messages => messages(response),
        Api::Responses => responses(response),
    };
    for (number, mut event) in events.into_iter().enumerate() {
        if api == Api::Responses {
            event["sequence_number"] = number.into();
        }
        if let Some(name) = event["type"].as_str().filter(|_| api != Api::Chat) {
            let _ = writeln!(text, "event: {name}");
        }
        let _ = write!(text, "data: {event}\n\n");
    }
    if api == Api::Chat {
        text.push_str("data: [DONE]\n\n");
    }
    text
}

/// A copy of an object with some members replaced.
fn with<const N: usize>(object: &Value, members: [(&str, Value); N]) -> Value {
    let mut copy = object.as_object().cloned().unwrap_or_default();
    copy.extend(members.map(|(name, value)| (name.to_owned(), value)));
    copy.into()
}

fn numbered(list: &Value) -> impl Iterator<Item = (usize, &Value)> {
    list.as_array().into_iter().flatten().enumerate()
}

fn chat(response: &Value) -> Vec<Value> {
    let choice = &response["choices"][0];
    let mut delta = choice["message"].clone();
    if delta["tool_calls"].is_array() {
        let calls = numbered(&delta["tool_calls"]).map(|(index, call)| with(call, [("index", index.into())]));
        delta["tool_calls"] = calls.collect();
    }
    let chunk = |delta: Value, finish_reason: &Value, usage: &Value| {
        let choices = json!([{"index": 0, "delta": delta, "finish_reason": finish_reason}]);
        with(response, [("object", "chat.completion.chunk".into()), ("choices", choices), ("usage", usage.clone())])
    };
    vec![chunk(delta, &Value::Null, &Value::Null), chunk(json!({}), &choice["finish_reason"], &response["usage"])]
}

fn messages(response: &Value) -> Vec<Value> {
    let opening = with(response, [("content", json!([])), ("stop_reason", Value::Null)]);
    let mut events = vec![json!({"type": "message_start", "message": opening})];
    for (index, block) in numbered(&response["content"]) {
        let (empty, deltas) = match block["type"].as_str() {
            Some("text") => {
                (with(block, [("text", "".into())]), vec![json!({"type": "text_delta", "text": block["text"]})])
            }
            Some("tool_use") => (
                with(block, [("input", json!({}))]),
                vec![json!({"type": "input_json_delta", "partial_json": block["input"].to_string()})],
            ),
            Some("thinking") => (
                with(block, [("thinking", "".into()), ("signature", "".into())]),
                vec![
                    json!({"type": "thinking_delta", "thinking": block["thinking"]}),
                    json!({"type": "signature_delta", "signature": block["signature"].as_str().unwrap_or_default()}),
                ],
            ),
            _ => (block.clone(), Vec::new()),
        };
        events.push(json!({"type": "content_block_start", "index": index, "content_block": empty}));
        events.extend(
            deltas.into_iter().map(|delta| json!({"type": "content_block_delta", "index": index, "delta": delta})),
        );
        events.push(json!({"type": "content_block_stop", "index": index}));
    }
    let delta = json!({"stop_reason": response["stop_reason"], "stop_sequence": response["stop_sequence"]});
    events.push(json!({"type": "message_delta", "delta": delta, "usage": response["usage"]}));
    events.push(json!({"type": "message_stop"}));
    events
}

fn responses(response: &Value) -> Vec<Value> {
    let opening = with(response, [("status", "in_progress".into()), ("output", json!([])), ("usage", Value::Null)]);
    let mut events = vec![json!({"type": "response.created", "response": opening})];
    for (index, item) in numbered(&response["output"]) {
        let event = |name: &str, members: Value| {
            let name = format!("response.{name}").into();
            with(&members, [("type", name), ("output_index", index.into()), ("item_id", item["id"].clone())])
        };
        let mut inner = Vec::new();
        let empty = match item["type"].as_str() {
            Some("message") => {
                for (at, part) in numbered(&item["content"]) {
                    let empty = with(part, [("text", "".into())]);
                    inner.push(event("content_part.added", json!({"content_index": at, "part": empty})));
                    if let Some(text) = part["text"].as_str() {
                        inner.push(event(
                            "output_text.delta",
                            json!({"content_index": at, "delta": text, "logprobs": []}),
                        ));
                        inner.push(event(
                            "output_text.done",
                            json!({"content_index": at, "text": text, "logprobs": []}),
                        ));
                    }
                    inner.push(event("content_part.done", json!({"content_index": at, "part": part})));
                }
                with(item, [("content", json!([]))])
            }
            Some("function_call") => {
                inner.push(event("function_call_arguments.delta", json!({"delta": item["arguments"]})));
                inner.push(event("function_call_arguments.done", json!({"arguments": item["arguments"]})));
                with(item, [("arguments", "".into())])
            }
            _ => item.clone(),
        };
        events.push(event("output_item.added", json!({"item": empty})));
        events.extend(inner);
        events.push(event("output_item.done", json!({"item": item})));
    }
    let ending = if response["status"] == "incomplete" { "response.incomplete" } else { "response.completed" };
    events.push(json!({"type": ending, "response": response}));
    events
}
