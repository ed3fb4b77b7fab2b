//! The agents. Each drives a `Model` and a `Sandbox`, and knows neither HTTP nor Docker.

mod actor;
mod command;
mod completion;
mod conversation;
mod oracle;
mod profiles;
mod prompt;
mod reply;
mod repository;
mod session;
mod tools;
mod turn;

pub use actor::{Actor, Notes};
pub use command::Console;
pub use profiles::{agent_name, traced_agents};
use serde_json::{Value, json};
pub use session::Session;

use crate::contract::RejectionCause::PackageTooLarge;
use crate::contract::{AgentKind, Ref, Rejection, Request, Stop};
use crate::evidence::AgentEnding;
use crate::frames::Halt;
use crate::model::Route;

/// The variables of the sandbox's programs. The request's own come last, so they win.
pub fn env(request: &Request, session: &Session) -> Vec<(String, String)> {
    let mut env = match request.agent.kind {
        AgentKind::Command { .. } => profiles::Blanks::new(request, session).env(),
        _ => Vec::new(),
    };
    env.extend(request.agent.env.clone());
    env
}

impl Actor<'_> {
    /// `Ok` when the agent has submitted.
    pub async fn act(&self, notes: &mut Notes, console: Option<Console>) -> Result<(), Stop> {
        let acted = match &self.request.agent.kind {
            AgentKind::Completion { system_prompt } => completion::run(self, system_prompt.as_deref(), notes).await,
            AgentKind::Repository(options) => repository::run(self, options, notes).await,
            AgentKind::Command { argv } => command::run(self, argv, notes, console).await,
            AgentKind::Oracle => oracle::run(self.request, self.sandbox, notes).await,
            AgentKind::Nop => Ok(()),
        };
        match acted {
            Ok(()) => self.model.record().agent_ended(AgentEnding::Submitted),
            Err(Stop::Model(_)) => self.model.record().agent_ended(AgentEnding::Failed),
            Err(Stop::Ours(_)) => {}
        }
        acted
    }

    /// What has to happen after the agent, however that ended, and before its work is read or graded.
    pub async fn wrap_up(&self) {
        let kind = &self.request.agent.kind;
        // The time of the `completion` agent is all the provider's, and a sandbox that hangs uses up anyone's.
        let is_out_of_time = self.clock.left().is_zero() && !matches!(kind, AgentKind::Completion { .. });
        if is_out_of_time && self.sandbox.demand(Halt).await.is_ok() {
            self.model.record().agent_ended(AgentEnding::TimedOut);
        }
        // The store reports a failure, and this trial has been paid for.
        let _ = self.model.record().flushed().await;
        if let AgentKind::Command { .. } = kind {
            command::collect_logs(self).await;
        }
    }
}

/// Refuses a request whose agent could not make even its first call. Returns that call's bytes, for the two agents
/// that the bridge itself prompts.
pub fn check(request: &Request, route: &Route) -> Result<Option<usize>, Rejection> {
    let bytes = match &request.agent.kind {
        AgentKind::Completion { system_prompt } => {
            completion::check(request)?;
            completion::first_request_bytes(request, system_prompt.as_deref(), route)
        }
        AgentKind::Repository(options) => {
            repository::check(request, options, route)?;
            repository::first_request_bytes(request, options, route)
        }
        AgentKind::Command { .. } | AgentKind::Oracle | AgentKind::Nop => return Ok(None),
    };
    let limit = request.agent.calls.max_request_bytes;
    if bytes <= limit {
        return Ok(Some(bytes));
    }
    let other_way = match request.agent.kind {
        AgentKind::Completion { .. } => ", or use the repository agent, which reads files as it needs them",
        _ => "",
    };
    Err(PackageTooLarge.because(format!(
        "package: the first model request would have at least {bytes} bytes, and agent.max_request_bytes is {limit}; \
         raise that{other_way}"
    )))
}

/// The digests of the system prompt and the tools, for `configuration.json`.
pub fn prompt_digests(request: &Request) -> Value {
    let (prompt, tools) = match &request.agent.kind {
        AgentKind::Completion { system_prompt } => {
            (system_prompt.as_deref().unwrap_or(completion::SYSTEM_PROMPT).to_owned(), json!(completion::tools()))
        }
        AgentKind::Repository(options) => {
            (prompt::system_prompt(request, options), json!(repository::definitions(request, options)))
        }
        AgentKind::Command { .. } | AgentKind::Oracle | AgentKind::Nop => return Value::Null,
    };
    json!({"system_prompt_digest": Ref::of(prompt), "tools_digest": Ref::of(tools.to_string())})
}

/// What `result.json`, ATIF and the viewer call the agent.
pub fn name(request: &Request) -> &str {
    match &request.agent.kind {
        AgentKind::Completion { .. } => "completion",
        AgentKind::Repository(_) => "repository",
        AgentKind::Command { argv } => profiles::name_in(argv),
        AgentKind::Oracle => "oracle",
        AgentKind::Nop => "nop",
    }
}
