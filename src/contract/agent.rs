//! The `agent` object: its options, their ranges and their defaults.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::environment::{check_exec_strings, check_variables};
use super::path::SafePath;
use super::rejection::{Rejection, require};
use super::strict::UniqueMap;

const KINDS: [&str; 5] = ["completion", "repository", "command", "oracle", "nop"];
const MAX_BYTES: usize = 64 << 20;
const MAX_VARIABLES: usize = 1000;

/// An absent or null option takes the default of its `kind`.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AgentOptions {
    #[schemars(extend("enum" = KINDS))]
    pub kind: Option<String>,
    pub max_cost_usd: Option<f64>,
    pub max_output_tokens: Option<u32>,
    pub max_request_bytes: Option<usize>,
    pub max_response_bytes: Option<usize>,
    pub request_timeout_s: Option<f64>,
    /// `completion` and `repository` only.
    pub system_prompt: Option<String>,
    /// `repository` and `command` only.
    pub max_turns: Option<u32>,
    /// `repository` and `command` only.
    #[schemars(with = "Option<BTreeMap<String, String>>")]
    pub env: Option<UniqueMap<String, { MAX_VARIABLES + 1 }>>,
    /// `repository` and `command` only.
    pub writable_prefixes: Option<Vec<String>>,
    /// `repository` only.
    pub command_timeout_s: Option<f64>,
    /// `repository` only.
    pub max_tool_output_bytes: Option<usize>,
    /// `repository` only.
    pub max_conversation_bytes: Option<usize>,
    /// `repository` only.
    pub temperature: Option<f64>,
    /// `command` only, and required there.
    pub argv: Option<Vec<String>>,
}

#[derive(Serialize)]
pub struct Agent {
    #[serde(flatten)]
    pub kind: AgentKind,
    #[serde(flatten)]
    pub calls: CallLimits,
    pub env: BTreeMap<String, String>,
    pub writable_prefixes: Vec<String>,
}

#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum AgentKind {
    Completion {
        system_prompt: Option<String>,
    },
    Repository(RepositoryOptions),
    Command {
        argv: Vec<String>,
    },
    /// Runs the task's reference solution.
    Oracle,
    /// Does nothing.
    Nop,
}

#[derive(Serialize)]
pub struct RepositoryOptions {
    pub system_prompt: Option<String>,
    pub command_timeout_s: f64,
    pub max_tool_output_bytes: usize,
    pub max_conversation_bytes: usize,
    pub temperature: Option<f64>,
}

#[derive(Clone, Copy, Serialize)]
pub struct CallLimits {
    pub max_turns: u32,
    pub max_cost_usd: f64,
    pub max_output_tokens: u32,
    pub max_request_bytes: usize,
    pub max_response_bytes: usize,
    pub request_timeout_s: f64,
}

impl AgentOptions {
    pub fn resolve(self) -> Result<Agent, Rejection> {
        let name = self.kind.as_deref().unwrap_or("completion");
        require(KINDS.contains(&name), "agent.kind", name, format!("one of {KINDS:?}"))?;
        self.refuse_options_of_other_kinds(name)?;
        let (turns, tokens, request_bytes, response_bytes) = match name {
            "completion" => (1, 2048, 65_536, 131_072),
            "repository" => (20, 8192, 98_304, 131_072),
            _ => (250, 16_384, 4 << 20, 4 << 20),
        };
        let calls = CallLimits {
            max_turns: within("max_turns", self.max_turns.unwrap_or(turns), 1, 1000)?,
            max_cost_usd: positive("max_cost_usd", self.max_cost_usd.unwrap_or(3.0), 1e6)?,
            max_output_tokens: within("max_output_tokens", self.max_output_tokens.unwrap_or(tokens), 1, 10_000_000)?,
            max_request_bytes: size("max_request_bytes", self.max_request_bytes.unwrap_or(request_bytes))?,
            max_response_bytes: size("max_response_bytes", self.max_response_bytes.unwrap_or(response_bytes))?,
            request_timeout_s: positive("request_timeout_s", self.request_timeout_s.unwrap_or(120.0), 86_400.0)?,
        };
        let kind = match name {
            "completion" => AgentKind::Completion { system_prompt: self.system_prompt },
            "repository" => AgentKind::Repository(RepositoryOptions {
                system_prompt: self.system_prompt,
                command_timeout_s: positive("command_timeout_s", self.command_timeout_s.unwrap_or(120.0), 86_400.0)?,
                max_tool_output_bytes: within(
                    "max_tool_output_bytes",
                    self.max_tool_output_bytes.unwrap_or(32_768),
                    1,
                    8 << 20,
                )?,
                max_conversation_bytes: size("max_conversation_bytes", self.max_conversation_bytes.unwrap_or(81_920))?,
                temperature: self.temperature.map(|value| within("temperature", value, 0.0, 2.0)).transpose()?,
            }),
            "oracle" => AgentKind::Oracle,
            "nop" => AgentKind::Nop,
            _ => AgentKind::Command { argv: checked_argv(self.argv.unwrap_or_default())? },
        };
        let env = checked_env(self.env.map(|env| env.0).unwrap_or_default())?;
        let writable_prefixes = self.writable_prefixes.unwrap_or_default();
        for prefix in &writable_prefixes {
            let is_directory = prefix.strip_suffix('/').is_some_and(|path| SafePath::new(path).is_ok());
            require(is_directory, "agent.writable_prefixes", format!("{prefix:?}"), "a safe path that ends in `/`")?;
        }
        Ok(Agent { kind, calls, env, writable_prefixes })
    }

    fn refuse_options_of_other_kinds(&self, kind: &str) -> Result<(), Rejection> {
        let (repository, sandboxed) = (kind == "repository", kind != "completion");
        let options = [
            ("system_prompt", self.system_prompt.is_some(), kind != "command"),
            ("max_turns", self.max_turns.is_some(), sandboxed),
            ("env", self.env.is_some(), sandboxed),
            ("writable_prefixes", self.writable_prefixes.is_some(), sandboxed),
            ("command_timeout_s", self.command_timeout_s.is_some(), repository),
            ("max_tool_output_bytes", self.max_tool_output_bytes.is_some(), repository),
            ("max_conversation_bytes", self.max_conversation_bytes.is_some(), repository),
            ("temperature", self.temperature.is_some(), repository),
            ("argv", self.argv.is_some(), kind == "command"),
        ];
        options.into_iter().try_for_each(|(name, given, applies)| {
            require(applies || !given, &format!("agent.{name}"), "set", format_args!("absent when `kind` is {kind}"))
        })
    }
}

impl Agent {
    pub fn calls_a_model(&self) -> bool {
        !matches!(self.kind, AgentKind::Oracle | AgentKind::Nop)
    }

    /// The options that the first release lacked, as far as they are given. They are part of a stored fingerprint.
    pub fn later_options(&self) -> serde_json::Map<String, serde_json::Value> {
        serde_json::Map::new()
    }

    /// The same trial with `argv` as its agent. A command agent's options all stay; another keeps those that bound it.
    pub fn into_command(self, argv: Vec<String>) -> Result<Self, Rejection> {
        let options = AgentOptions { kind: Some("command".into()), argv: Some(argv), ..AgentOptions::default() };
        let command = options.resolve()?;
        let calls = match self.kind {
            AgentKind::Command { .. } => self.calls,
            _ => CallLimits { max_cost_usd: self.calls.max_cost_usd, ..command.calls },
        };
        Ok(Self { kind: command.kind, calls, ..self })
    }
}

fn within<T: PartialOrd + std::fmt::Display>(name: &str, value: T, least: T, most: T) -> Result<T, Rejection> {
    let holds = least <= value && value <= most;
    require(holds, &format!("agent.{name}"), &value, format_args!("from {least} to {most}")).map(|()| value)
}

fn size(name: &str, value: usize) -> Result<usize, Rejection> {
    within(name, value, 1, MAX_BYTES)
}

fn positive(name: &str, value: f64, most: f64) -> Result<f64, Rejection> {
    let holds = value > 0.0 && value <= most;
    require(holds, &format!("agent.{name}"), value, format_args!("above 0 and at most {most}")).map(|()| value)
}

fn checked_argv(argv: Vec<String>) -> Result<Vec<String>, Rejection> {
    let named = argv.first().is_some_and(|program| !program.is_empty());
    require(named, "agent.argv", "missing or empty", "a program and its arguments")?;
    check_exec_strings("agent.argv", argv.iter())?;
    Ok(argv)
}

fn checked_env(env: BTreeMap<String, String>) -> Result<BTreeMap<String, String>, Rejection> {
    require(env.len() <= MAX_VARIABLES, "agent.env", "too long", format_args!("at most {MAX_VARIABLES} variables"))?;
    check_variables("agent.env", &env)?;
    Ok(env)
}
