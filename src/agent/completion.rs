//! The `completion` agent: one call, whose one tool call is the answer.

use std::fmt::Write;

use serde::Deserialize;
use serde_json::json;

use super::actor::{Actor, Notes};
use super::turn::{self, function, parse_arguments};
use crate::chat::{Message, Tool, ToolChoice};
use crate::contract::CandidateCause::StorageExhausted;
use crate::contract::RejectionCause::InvalidPackage;
use crate::contract::{GaveUp, Rejection, Request, Stop};
use crate::evidence::Event;
use crate::frames::StoreAnswer;
use crate::model::{Encoded, Prompt, Route};

pub const SYSTEM_PROMPT: &str = "You are a careful software engineer. Read the task and the files that come with it, \
    then call submit_output exactly once, with your complete answer as `source`. Nothing else that you write is kept.";
const TOOL: &str = "submit_output";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SubmittedSource {
    source: String,
}

pub async fn run(actor: &Actor<'_>, system_prompt: Option<&str>, notes: &mut Notes) -> Result<(), Stop> {
    let Actor { request, model, sandbox, .. } = *actor;
    let messages = messages(request, system_prompt);
    let encoded = messages.each_ref().map(|message| model.encode(message));
    for message in messages {
        model.record().message(message, None);
    }
    let turn = turn::ask(model, &prompt(request, model.route(), &encoded, &tools()), request.rules).await?;
    let source = source_in(&turn.message)?;
    if source.is_empty() && !request.rules.accepts_empty_answer {
        return Err(GaveUp::InvalidToolCall.into());
    }
    // The answer is an artifact of its own.
    model.record().event(Event::SUBMITTED, json!({}));
    if !source.is_empty() {
        let stored = sandbox.ask(StoreAnswer(source.clone())).await?;
        stored.map_err(|why| StorageExhausted.because(format!("the output does not fit /submission: {why}")))?;
    }
    notes.output = Some(source);
    Ok(())
}

fn source_in(message: &Message) -> Result<String, Stop> {
    match &message.tool_calls[..] {
        [] => Err(turn::without_a_call(message)),
        [call] if call.name == TOOL => match parse_arguments(&call.arguments) {
            Ok(SubmittedSource { source }) => Ok(source),
            Err(_) => Err(GaveUp::InvalidToolCall.into()),
        },
        _ => Err(GaveUp::InvalidToolCall.into()),
    }
}

pub fn tools() -> [Tool; 1] {
    let source = json!({"source": {"type": "string", "description": "The complete answer."}});
    [function(TOOL, "Submit the answer. Call this exactly once.", source)]
}

fn messages(request: &Request, system_prompt: Option<&str>) -> [Message; 2] {
    let mut task = request.agent.task_text(&request.package);
    for (path, text) in text_files(request) {
        let _ = write!(task, "\n\n<file path={}>\n{text}\n</file>", json!(path));
    }
    [Message::system(system_prompt.unwrap_or(SYSTEM_PROMPT)), Message::user(task)]
}

fn prompt<'a>(request: &'a Request, route: &Route, messages: &'a [Encoded], tools: &'a [Tool]) -> Prompt<'a> {
    Prompt {
        messages: messages.iter().collect(),
        tools,
        tool_choice: if route.forces_tool_choice() { ToolChoice::Named(TOOL) } else { ToolChoice::Auto },
        temperature: None,
        reasoning_effort: request.agent.reasoning_effort.as_deref(),
        is_one_of_many: false,
    }
}

/// Or a lower bound that is already over the limit, which spares building a request many times too large.
pub fn first_request_bytes(request: &Request, system_prompt: Option<&str>, route: &Route) -> usize {
    let calls = &request.agent.calls;
    let file_bytes = text_files(request).map(|(_, text)| text.len()).sum();
    if file_bytes > calls.max_request_bytes {
        return file_bytes;
    }
    let encoded = messages(request, system_prompt).map(|message| route.encode(&message));
    route.request_bytes(&prompt(request, route, &encoded, &tools()), calls.max_output_tokens)
}

pub fn check(request: &Request) -> Result<(), Rejection> {
    if request.package.repository.contains_key("output") || request.package.has_directory("output") {
        return Err(InvalidPackage.because(
            "package: workspace/output is where the completion agent's answer goes; rename it or use another agent",
        ));
    }
    Ok(())
}

fn text_files(request: &Request) -> impl Iterator<Item = (&str, &str)> {
    request.package.repository.iter().filter_map(|(path, entry)| Some((&**path, entry.text()?)))
}
