//! The `repository` agent: the loop runs here, and its tools in the sandbox.

use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::conversation::Conversation;
use super::reply::Reply;
use super::tools::{self, Tool};
use super::{Actor, Notes, task_text, turn};
use crate::contract::RejectionCause::PackageTooLarge;
use crate::contract::{GaveUp, Rejection, RepositoryOptions, Request, Stop};
use crate::model::Route;

pub const SYSTEM_PROMPT: &str = "You are a software engineer working on a repository in a sandbox that has no network. \
    Your working copy is /submission/worktree: commands start there, and paths are relative to it. /workspace is a \
    read-only copy of the original and never changes. Keep temporary files in /scratch, since all that is left in the \
    working copy is submitted, and it may hold no new binary file, symlink or hard link. Call a tool in every reply. \
    When the task is done, call submit_output.";

pub async fn run(agent: &Actor<'_>, options: &RepositoryOptions, notes: &mut Notes) -> Result<(), Stop> {
    let Actor { model, sandbox, .. } = *agent;
    let opening = opening(agent.request, options);
    opening.iter().for_each(|message| model.record.message(message.clone(), None));
    let mut conversation = Conversation::new(&opening, options);

    for _ in 0..model.limits.max_turns {
        let turn = turn::ask(model, request(options, &model.route, conversation.messages())).await?;
        let mut replies = Vec::new();
        // The model only learns of an OOM kill if it gets to read the reply.
        let mut oom_kills = notes.oom_kills_known;
        for (index, call) in turn.calls.iter().enumerate() {
            log::debug!("{}: {} {:.200}", agent.request.cell, call.name, call.arguments);
            let mut reply = match Tool::parse(call, index + 1 == turn.calls.len()) {
                Ok(Tool::Submit { summary }) => {
                    notes.summary = Some(summary);
                    let (unseen, _) = conversation.render(&turn.calls, &replies, usize::MAX);
                    unseen.into_iter().for_each(|message| model.record.message(message, None));
                    return Ok(());
                }
                Ok(Tool::InSandbox(action)) => action.run(sandbox, options).await?,
                Err(mistake) => Reply::error(mistake),
            };
            reply.mention_oom_kills(sandbox.oom_kills().saturating_sub(oom_kills));
            oom_kills = sandbox.oom_kills();
            replies.push(reply);
        }
        conversation.add(turn, &replies, &model.record)?;
        notes.oom_kills_known = oom_kills;
    }
    Err(GaveUp::TurnLimit.into())
}

pub fn opening(request: &Request, options: &RepositoryOptions) -> Vec<Value> {
    let mut task = task_text(&request.package);
    if !request.agent.writable_prefixes.is_empty() {
        task += &format!("\n\nChange files only under: {}", request.agent.writable_prefixes.join(", "));
    }
    let system = options.system_prompt.as_deref().unwrap_or(SYSTEM_PROMPT);
    vec![json!({"role": "system", "content": system}), json!({"role": "user", "content": task})]
}

#[derive(Serialize)]
pub struct Body<M> {
    messages: Vec<M>,
    tools: &'static RawValue,
    #[serde(skip_serializing_if = "Option::is_none")]
    temperature: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cache_control: Option<Value>,
}

pub fn request<M>(options: &RepositoryOptions, route: &Route, messages: Vec<M>) -> Body<M> {
    let cache_control = route.needs_cache_control().then(|| json!({"type": "ephemeral"}));
    Body { messages, tools: &tools::DEFINITIONS, temperature: options.temperature, cache_control }
}

pub fn check(request: &Request, options: &RepositoryOptions) -> Result<(), Rejection> {
    let (bytes, limit) = (json!(opening(request, options)).to_string().len(), options.max_conversation_bytes);
    if bytes <= limit {
        return Ok(());
    }
    Err(PackageTooLarge.because(format!(
        "package: the system prompt and the task have {bytes} bytes, and agent.max_conversation_bytes is {limit}; raise that"
    )))
}
