//! The trajectory as ATIF v1.7, which Pier and Harbor read.

use std::borrow::Cow;
use std::collections::HashMap;

use serde::Serialize;
use serde_json::{Value, json};

use super::call::{Call, Tokens};
use super::trajectory::{Trajectory, arguments_object, to_float};
use crate::chat::{Message, Role, ToolCall};

#[derive(Default, Serialize)]
struct Step<'a> {
    step_id: usize,
    source: &'static str,
    message: Cow<'a, str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    model_name: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<StepCall<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    metrics: Option<Metrics>,
    #[serde(skip_serializing_if = "Option::is_none")]
    observation: Option<Observation<'a>>,
}

#[derive(Serialize)]
struct StepCall<'a> {
    tool_call_id: &'a str,
    function_name: &'a str,
    arguments: Value,
}

#[derive(Serialize)]
struct Metrics {
    prompt_tokens: Option<u64>,
    completion_tokens: Option<u64>,
    cached_tokens: Option<u64>,
    cost_usd: Option<f64>,
}

#[derive(Default, Serialize)]
struct Observation<'a> {
    results: Vec<CallResult<'a>>,
}

#[derive(Serialize)]
struct CallResult<'a> {
    source_call_id: &'a str,
    content: Cow<'a, str>,
}

pub fn transcript(trajectory: &Trajectory, session_id: &str, agent: &str, model: &str) -> Value {
    let steps = steps(trajectory, model);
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

/// Never empty, as ATIF demands.
fn steps<'a>(trajectory: &'a Trajectory, model: &'a str) -> Vec<Step<'a>> {
    let calls: HashMap<_, _> = trajectory.responses.iter().filter_map(|call| Some((call.message?, call))).collect();
    let mut steps: Vec<Step> = Vec::new();
    // Ids can repeat across turns, so a result belongs to the latest step that used its id.
    let mut step_of_tool_call: HashMap<&str, usize> = HashMap::new();
    for (index, message) in trajectory.messages.iter().enumerate() {
        if let Some(id) = message.tool_call_id.as_deref()
            && let Some(&step) = step_of_tool_call.get(id)
        {
            let result = CallResult { source_call_id: id, content: message.text() };
            steps[step].observation.get_or_insert_default().results.push(result);
            continue;
        }
        let step = match message.role {
            Role::Assistant => agent_step(message, calls.get(&index).copied(), model),
            Role::System | Role::Developer => Step { source: "system", ..Step::default() },
            Role::User | Role::Tool => Step { source: "user", ..Step::default() },
        };
        for call in &step.tool_calls {
            step_of_tool_call.insert(call.tool_call_id, steps.len());
        }
        steps.push(Step { step_id: steps.len() + 1, message: message.text(), ..step });
    }
    if steps.is_empty() {
        let message = "The trial ended before any message.".into();
        steps.push(Step { step_id: 1, source: "system", message, ..Step::default() });
    }
    steps
}

fn agent_step<'a>(message: &'a Message, call: Option<&Call>, model: &'a str) -> Step<'a> {
    Step {
        source: "agent",
        model_name: Some(model),
        reasoning_content: message.reasoning.text(),
        tool_calls: message.tool_calls.iter().map(step_call).collect(),
        metrics: call.map(metrics),
        ..Step::default()
    }
}

fn step_call(call: &ToolCall) -> StepCall<'_> {
    let arguments = arguments_object(&call.arguments).unwrap_or_else(|| json!({"raw": call.arguments}));
    StepCall { tool_call_id: &call.id, function_name: &call.name, arguments }
}

fn metrics(call: &Call) -> Metrics {
    let Tokens { prompt_tokens, completion_tokens, cached_tokens, .. } = call.tokens;
    Metrics { prompt_tokens, completion_tokens, cached_tokens, cost_usd: call.cost_usd.and_then(to_float) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn steps_of(messages: Value) -> Value {
        let trajectory = Trajectory { messages: serde_json::from_value(messages).unwrap(), ..Trajectory::default() };
        json!(steps(&trajectory, "m"))
    }

    #[test]
    fn a_result_belongs_to_the_latest_step_with_its_id() {
        let asks = |arguments| {
            let call = ToolCall::new("c", "f", arguments);
            json!({"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [call]})
        };
        let reply = |id, text| json!({"role": "tool", "tool_call_id": id, "content": text});
        let steps = steps_of(json!([asks("{}"), reply("c", "1"), asks("["), reply("c", "2"), reply("other", "3")]));

        assert_eq!(steps[0]["observation"]["results"], json!([{"source_call_id": "c", "content": "1"}]));
        assert_eq!(steps[1]["observation"]["results"], json!([{"source_call_id": "c", "content": "2"}]));
        assert_eq!(steps[1]["tool_calls"][0]["arguments"], json!({"raw": "["}));
        assert_eq!(steps[1]["reasoning_content"], "Hm.");
        assert_eq!(steps[2], json!({"step_id": 3, "source": "user", "message": "3"}));
        assert_eq!(steps_of(json!([]))[0]["source"], "system");
    }
}
