//! The `completion` agent: one call, whose one tool call is the answer.

use std::fmt::Write;

use serde::Deserialize;
use serde_json::{Value, json};

use super::{Actor, Notes, function, request_too_large, task_text, turn};
use crate::contract::CandidateCause::StorageExhausted;
use crate::contract::RejectionCause::InvalidPackage;
use crate::contract::{GaveUp, Rejection, Request, Stop, as_text};
use crate::frames;
use crate::model::Route;

pub const SYSTEM_PROMPT: &str = "You are a careful software engineer. Read the task and the files that come with it, \
    then call submit_output exactly once, with your complete answer as `source`. Nothing else that you write is kept.";
const TOOL: &str = "submit_output";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Arguments {
    source: String,
}

pub async fn run(agent: &Actor<'_>, system_prompt: Option<&str>, notes: &mut Notes) -> Result<(), Stop> {
    let body = request(agent.request, system_prompt, &agent.model.route);
    for message in body["messages"].as_array().into_iter().flatten() {
        agent.model.record.message(message.clone(), None);
    }
    let turn = turn::ask(agent.model, body).await?;
    let arguments = match &turn.calls[..] {
        [call] if call.name == TOOL => call.parse::<Arguments>().ok(),
        _ => None,
    };
    let source = arguments.map(|it| it.source).filter(|source| !source.is_empty()).ok_or(GaveUp::InvalidToolCall)?;
    let stored = agent.sandbox.ask(frames::StoreAnswer(source.clone())).await?;
    stored.map_err(|why| StorageExhausted.because(format!("the output does not fit /submission: {why}")))?;
    notes.output = Some(source);
    Ok(())
}

pub fn tools() -> Value {
    let source = json!({"source": {"type": "string", "description": "The complete answer."}});
    json!([function(TOOL, "Submit the answer. Call this exactly once.", source)])
}

pub fn request(request: &Request, system_prompt: Option<&str>, route: &Route) -> Value {
    let mut task = task_text(&request.package);
    for (path, text) in text_files(request) {
        let _ = write!(task, "\n\n<file path={}>\n{text}\n</file>", json!(path));
    }
    let system = json!({"role": "system", "content": system_prompt.unwrap_or(SYSTEM_PROMPT)});
    let mut body = json!({"messages": [system, {"role": "user", "content": task}], "tools": tools()});
    if route.forced_tool_choice {
        body["tool_choice"] = json!({"type": "function", "function": {"name": TOOL}});
        route.adapt_tool_choice(&mut body);
    }
    body
}

pub fn check(request: &Request) -> Result<(), Rejection> {
    if request.package.repository.contains_key("output") || request.package.has_directory("output") {
        return Err(InvalidPackage.because(
            "package: workspace/output is where the completion agent's answer goes; rename it or use another agent",
        ));
    }
    // Spares building a request many times too large.
    match text_files(request).map(|(_, text)| text.len()).sum() {
        bytes if bytes > request.agent.calls.max_request_bytes => Err(request_too_large(request, bytes)),
        _ => Ok(()),
    }
}

fn text_files(request: &Request) -> impl Iterator<Item = (&str, &str)> {
    request.package.repository.iter().filter_map(|(path, content)| Some((&**path, as_text(content)?)))
}
