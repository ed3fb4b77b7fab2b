//! Retells a whole response as the server-sent events that a streaming client expects.
//!
//! The provider is asked without streaming, so that the guard has passed all of a response before the agent sees any.

use std::fmt::Write;

use serde_json::{Value, json};

use crate::model::api::Api;
use crate::model::convert::items;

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
    items(list).enumerate()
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
        let Unfolding { empty, steps } = unfold_block(block);
        events.push(json!({"type": "content_block_start", "index": index, "content_block": empty}));
        for delta in steps {
            events.push(json!({"type": "content_block_delta", "index": index, "delta": delta}));
        }
        events.push(json!({"type": "content_block_stop", "index": index}));
    }
    let delta = json!({"stop_reason": response["stop_reason"], "stop_sequence": response["stop_sequence"]});
    events.push(json!({"type": "message_delta", "delta": delta, "usage": response["usage"]}));
    events.push(json!({"type": "message_stop"}));
    events
}

/// A block or an item as it first appears, and the steps that fill it.
struct Unfolding {
    empty: Value,
    steps: Vec<Value>,
}

fn unfold_block(block: &Value) -> Unfolding {
    match block["type"].as_str() {
        Some("text") => Unfolding {
            empty: with(block, [("text", "".into())]),
            steps: vec![json!({"type": "text_delta", "text": block["text"]})],
        },
        Some("tool_use") => Unfolding {
            empty: with(block, [("input", json!({}))]),
            steps: vec![json!({"type": "input_json_delta", "partial_json": block["input"].to_string()})],
        },
        Some("thinking") => Unfolding {
            empty: with(block, [("thinking", "".into()), ("signature", "".into())]),
            steps: vec![
                json!({"type": "thinking_delta", "thinking": block["thinking"]}),
                json!({"type": "signature_delta", "signature": block["signature"].as_str().unwrap_or_default()}),
            ],
        },
        _ => Unfolding { empty: block.clone(), steps: Vec::new() },
    }
}

fn responses(response: &Value) -> Vec<Value> {
    let opening = with(response, [("status", "in_progress".into()), ("output", json!([])), ("usage", Value::Null)]);
    let mut events = vec![json!({"type": "response.created", "response": opening})];
    for (index, item) in numbered(&response["output"]) {
        let Unfolding { empty, mut steps } = unfold_item(item);
        steps.insert(0, json!({"item": empty, "type": "response.output_item.added"}));
        steps.push(json!({"item": item, "type": "response.output_item.done"}));
        for mut step in steps {
            step["output_index"] = index.into();
            step["item_id"] = item["id"].clone();
            events.push(step);
        }
    }
    let ending = if response["status"] == "incomplete" { "response.incomplete" } else { "response.completed" };
    events.push(json!({"type": ending, "response": response}));
    events
}

fn unfold_item(item: &Value) -> Unfolding {
    match item["type"].as_str() {
        Some("message") => Unfolding {
            empty: with(item, [("content", json!([]))]),
            steps: numbered(&item["content"]).flat_map(|(index, part)| part_steps(index, part)).collect(),
        },
        Some("function_call") => Unfolding {
            empty: with(item, [("arguments", "".into())]),
            steps: vec![
                json!({"delta": item["arguments"], "type": "response.function_call_arguments.delta"}),
                json!({"arguments": item["arguments"], "type": "response.function_call_arguments.done"}),
            ],
        },
        _ => Unfolding { empty: item.clone(), steps: Vec::new() },
    }
}

fn part_steps(index: usize, part: &Value) -> Vec<Value> {
    let empty = with(part, [("text", "".into())]);
    let mut steps = vec![json!({"content_index": index, "part": empty, "type": "response.content_part.added"})];
    if let Some(text) = part["text"].as_str() {
        steps
            .push(json!({"content_index": index, "delta": text, "logprobs": [], "type": "response.output_text.delta"}));
        steps.push(json!({"content_index": index, "text": text, "logprobs": [], "type": "response.output_text.done"}));
    }
    steps.push(json!({"content_index": index, "part": part, "type": "response.content_part.done"}));
    steps
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_api_streams_a_tool_calls_arguments_once() {
        let arguments = r#"{"x":"a\n\ndata: b"}"#;
        let cases = [
            (
                Api::Chat,
                json!({"choices": [{"message": {"tool_calls": [{"id": "c", "function": {"arguments": arguments}}]}}]}),
                "/choices/0/delta/tool_calls/0/function/arguments",
                "data: [DONE]",
            ),
            (
                Api::Messages,
                json!({"content": [{"type": "tool_use", "id": "c", "input": {"x": "a\n\ndata: b"}}]}),
                "/delta/partial_json",
                "event: message_stop",
            ),
            (
                Api::Responses,
                json!({"output": [{"type": "function_call", "call_id": "c", "arguments": arguments}]}),
                "/delta",
                "event: response.completed",
            ),
        ];
        for (api, response, pointer, last) in cases {
            let stream = events(api, &response);
            let data =
                stream.lines().filter_map(|line| serde_json::from_str::<Value>(line.strip_prefix("data: ")?).ok());
            let deltas: Vec<_> = data.filter_map(|event| event.pointer(pointer).cloned()).collect();
            assert_eq!(deltas, [arguments], "{api:?}");
            assert!(stream.split_terminator("\n\n").last().unwrap().starts_with(last), "{stream}");
        }
    }
}
