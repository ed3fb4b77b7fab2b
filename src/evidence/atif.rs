//! The trajectory as ATIF v1.7, which Pier and Harbor read.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::trajectory::{Trajectory, to_float};

pub fn transcript(trajectory: &Trajectory, session_id: &str, agent: &str, model: &str) -> Value {
    let calls: HashMap<_, _> = trajectory.responses.iter().filter_map(|call| Some((call.message?, call))).collect();
    let mut steps: Vec<Value> = Vec::new();
    // Ids can repeat across turns, so a result belongs to the latest step that used its id.
    let mut step_of_tool_call = HashMap::new();
    for (index, message) in trajectory.messages.iter().enumerate() {
        let text = text_of(&message["content"]);
        let answered = message["tool_call_id"].as_str().and_then(|id| Some((id, *step_of_tool_call.get(id)?)));
        if let Some((id, step)) = answered {
            let step: &mut Value = &mut steps[step];
            push(&mut step["observation"]["results"], json!({"source_call_id": id, "content": text}));
            continue;
        }
        let source = match message["role"].as_str() {
            Some("assistant") => "agent",
            Some("system" | "developer") => "system",
            _ => "user",
        };
        let mut step = json!({"step_id": steps.len() + 1, "source": source, "message": text});
        if source == "agent" {
            step["model_name"] = model.into();
            if let Some(reasoning) = message["reasoning"].as_str() {
                step["reasoning_content"] = reasoning.into();
            }
            if let Some(refusal) = message["refusal"].as_str().filter(|_| text.is_empty()) {
                step["message"] = refusal.into();
            }
            for tool_call in message["tool_calls"].as_array().into_iter().flatten() {
                let id = tool_call["id"].as_str().unwrap_or_default();
                step_of_tool_call.insert(id, steps.len());
                push(&mut step["tool_calls"], describe_tool_call(id, &tool_call["function"]));
            }
            if let Some(call) = calls.get(&index) {
                step["metrics"] = json!(call.tokens);
                step["metrics"]["cost_usd"] = json!(call.cost_usd.and_then(to_float));
            }
        }
        steps.push(step);
    }
    if steps.is_empty() {
        steps.push(json!({"step_id": 1, "source": "system", "message": "The trial ended before any message."}));
    }
    json!({
        "schema_version": "ATIF-v1.7",
        "session_id": session_id,
        "agent": {"name": agent, "version": env!("CARGO_PKG_VERSION"), "model_name": model},
        "final_metrics": {
            "total_prompt_tokens": trajectory.total(|tokens| tokens.prompt_tokens),
            "total_completion_tokens": trajectory.total(|tokens| tokens.completion_tokens),
            "total_cached_tokens": trajectory.total(|tokens| tokens.cached_tokens),
            "total_cost_usd": trajectory.usage().map_or(Some(0.0), |usage| usage.cost_usd),
            "total_steps": steps.len(),
        },
        "steps": steps,
    })
}

fn describe_tool_call(id: &str, function: &Value) -> Value {
    let raw = &function["arguments"];
    let parsed = raw.as_str().and_then(|text| serde_json::from_str::<Value>(text).ok()).filter(Value::is_object);
    json!({
        "tool_call_id": id,
        "function_name": function["name"].as_str().unwrap_or_default(),
        "arguments": parsed.unwrap_or_else(|| json!({"raw": raw})),
    })
}

fn push(list: &mut Value, item: Value) {
    match list.as_array_mut() {
        Some(items) => items.push(item),
        None => *list = Value::Array(vec![item]),
    }
}

/// A message's content can be null, a string or a list of parts.
pub fn text_of(content: &Value) -> String {
    match content {
        Value::String(text) => text.clone(),
        Value::Array(parts) => {
            let text = |part: &Value| match part["text"].as_str().or(part["refusal"].as_str()).or(part.as_str()) {
                Some(text) => text.to_owned(),
                None => format!("[{}]", part["type"].as_str().unwrap_or("content")),
            };
            parts.iter().map(text).collect::<Vec<_>>().join("\n")
        }
        _ => String::new(),
    }
}
