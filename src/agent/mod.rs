//! The three agents. Each drives a `Model` and a `Sandbox`, and knows neither HTTP nor Docker.

mod command;
mod completion;
mod conversation;
mod oracle;
mod profiles;
mod reply;
mod repository;
mod tools;
mod turn;

use std::sync::Arc;

pub use command::{Console, Session};
pub use profiles::{agent_name, traced_agents};
use serde_json::{Value, json};

use crate::contract::RejectionCause::PackageTooLarge;
use crate::contract::{AgentKind, Package, Ref, Rejection, Request, Stop};
use crate::model::{Api, Model, Route};
use crate::sandbox::Sandbox;

/// What an agent has to say besides the working copy. It is filled in as the agent goes, so a stop loses none of it.
#[derive(Default)]
pub struct Notes {
    pub summary: Option<String>,
    /// The `completion` agent's answer.
    pub output: Option<String>,
    /// How many of the sandbox's OOM kills the agent has had the chance to deal with.
    pub oom_kills_known: u64,
    pub exit_status: Option<i32>,
}

/// The request's agent, with all that it acts on.
pub struct Actor<'a> {
    pub request: &'a Request,
    pub model: &'a Arc<Model>,
    pub sandbox: &'a Sandbox,
    /// Only a command agent uses it.
    pub session: &'a Session,
}

impl Actor<'_> {
    /// The variables of the sandbox's programs. The request's own come last, so they win.
    pub fn env(&self) -> Vec<(String, String)> {
        let mut env = match self.request.agent.kind {
            AgentKind::Command { .. } => profiles::env(self.session, &self.request.route.model),
            _ => Vec::new(),
        };
        env.extend(self.request.agent.env.clone());
        env
    }

    /// `Ok` when the agent has submitted.
    pub async fn act(&self, notes: &mut Notes, console: Option<Console>) -> Result<(), Stop> {
        match &self.request.agent.kind {
            AgentKind::Completion { system_prompt } => completion::run(self, system_prompt.as_deref(), notes).await,
            AgentKind::Repository(options) => repository::run(self, options, notes).await,
            AgentKind::Command { argv } => command::run(self, argv, notes, console).await,
            AgentKind::Oracle => oracle::run(self.request, self.sandbox, &mut notes.exit_status).await,
            AgentKind::Nop => Ok(()),
        }
    }

    /// What has to happen in the sandbox after the agent, however that ended.
    pub async fn wrap_up(&self) {
        if let AgentKind::Command { .. } = self.request.agent.kind {
            command::collect(self).await;
        }
    }
}

/// The bytes of the first request, for the two agents that the bridge itself prompts.
pub fn first_request_bytes(request: &Request, route: &Route) -> Option<usize> {
    let tokens = request.agent.calls.max_output_tokens;
    let body = match &request.agent.kind {
        AgentKind::Completion { system_prompt } => {
            Api::Chat.pinned(completion::request(request, system_prompt.as_deref(), route), route, tokens)
        }
        AgentKind::Repository(options) => {
            Api::Chat.pinned(repository::request(options, route, repository::opening(request, options)), route, tokens)
        }
        AgentKind::Command { .. } | AgentKind::Oracle | AgentKind::Nop => return None,
    };
    Some(body.len())
}

/// Refuses a request whose agent could not make even its first call.
pub fn check(request: &Request, route: &Route) -> Result<(), Rejection> {
    match &request.agent.kind {
        AgentKind::Completion { .. } => completion::check(request)?,
        AgentKind::Repository(options) => repository::check(request, options)?,
        AgentKind::Command { .. } | AgentKind::Oracle | AgentKind::Nop => {}
    }
    match first_request_bytes(request, route) {
        Some(bytes) if bytes > request.agent.calls.max_request_bytes => Err(request_too_large(request, bytes)),
        _ => Ok(()),
    }
}

fn request_too_large(request: &Request, bytes: usize) -> Rejection {
    PackageTooLarge.because(format!(
        "package: the first model request would have at least {bytes} bytes, and agent.max_request_bytes is {}; \
         raise that, or use the repository agent, which reads files as it needs them",
        request.agent.calls.max_request_bytes
    ))
}

/// The digests of the system prompt and the tools, for `configuration.json`.
pub fn prompt_digests(request: &Request) -> Value {
    let (prompt, tools) = match &request.agent.kind {
        AgentKind::Completion { system_prompt } => {
            (system_prompt.as_deref().unwrap_or(completion::SYSTEM_PROMPT), completion::tools().to_string())
        }
        AgentKind::Repository(options) => {
            (options.system_prompt.as_deref().unwrap_or(repository::SYSTEM_PROMPT), tools::DEFINITIONS.to_string())
        }
        AgentKind::Command { .. } | AgentKind::Oracle | AgentKind::Nop => return Value::Null,
    };
    json!({"system_prompt_digest": Ref::of(prompt), "tools_digest": Ref::of(tools)})
}

/// What `result.json`, ATIF and the viewer call the agent.
pub fn name(request: &Request) -> &str {
    match &request.agent.kind {
        AgentKind::Completion { .. } => "completion",
        AgentKind::Repository(_) => "repository",
        AgentKind::Command { argv } => agent_name(&argv[0]),
        AgentKind::Oracle => "oracle",
        AgentKind::Nop => "nop",
    }
}

fn task_text(package: &Package) -> String {
    match &package.contract {
        Some(contract) => format!("{}\n\n# Submission contract\n\n{contract}", package.instruction),
        None => package.instruction.clone(),
    }
}

/// A strict function: every parameter is required, and there are no others.
fn function(name: &str, description: &str, parameters: Value) -> Value {
    let required: Vec<_> = parameters.as_object().into_iter().flat_map(|parameters| parameters.keys()).collect();
    let schema =
        json!({"type": "object", "properties": parameters, "required": required, "additionalProperties": false});
    json!({"type": "function", "function": {"name": name, "description": description, "strict": true, "parameters": schema}})
}
