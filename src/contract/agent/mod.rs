//! The `agent` object: its options, their ranges and their defaults.

mod dialogue;

use std::collections::BTreeMap;

pub use dialogue::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::environment::{check_exec_strings, check_variables};
use super::package::Package;
use super::path::SafePath;
use super::rejection::{Rejection, require};
use super::strict::UniqueMap;

const KINDS: [&str; 5] = ["completion", "repository", "command", "oracle", "nop"];
const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];
const DAY_S: f64 = 86_400.0;
const MAX_TURNS: u32 = 100_000;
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
    /// `completion` and `repository` only.
    #[schemars(extend("examples" = EFFORTS))]
    pub reasoning_effort: Option<String>,
    /// `repository` and `command` only.
    pub max_turns: Option<u32>,
    /// `repository`, `command` and `oracle` only.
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
    /// `repository` only.
    pub tool_choice: Option<ToolChoiceOption>,
    /// `repository` only: messages that follow the task, and are never dropped.
    pub message_prefix: Option<Vec<PrefixMessage>>,
    /// `repository` only: parameters of `submit_output` beside `summary`.
    #[schemars(with = "Option<BTreeMap<String, SubmitField>>")]
    pub submit_fields: Option<UniqueMap<SubmitField, { MAX_SUBMIT_FIELDS + 1 }>>,
    /// `repository` only: the user's next message after each submission but the last.
    pub follow_ups: Option<Vec<String>>,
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
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning_effort: Option<String>,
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
    #[serde(flatten)]
    pub dialogue: Dialogue,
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
    pub fn resolve(mut self) -> Result<Agent, Rejection> {
        let name = self.kind.take().unwrap_or_else(|| "completion".into());
        require(KINDS.contains(&name.as_str()), "agent.kind", &name, format!("one of {KINDS:?}"))?;
        self.refuse_options_of_other_kinds(&name)?;
        if let Some(effort) = self.reasoning_effort.as_deref() {
            require(EFFORTS.contains(&effort), "agent.reasoning_effort", effort, format!("one of {EFFORTS:?}"))?;
        }
        let calls = self.call_limits(&name)?;
        let kind = match name.as_str() {
            "completion" => AgentKind::Completion { system_prompt: self.system_prompt },
            "repository" => AgentKind::Repository(self.take_repository_options()?),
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
        Ok(Agent { kind, calls, env, writable_prefixes, reasoning_effort: self.reasoning_effort })
    }

    /// The defaults are part of stored fingerprints, so they never change.
    fn call_limits(&self, kind: &str) -> Result<CallLimits, Rejection> {
        let (turns, tokens, request_bytes, response_bytes) = match kind {
            "completion" => (1, 2048, 65_536, 131_072),
            "repository" => (20, 8192, 98_304, 131_072),
            _ => (250, 16_384, 4 << 20, 4 << 20),
        };
        Ok(CallLimits {
            max_turns: within("max_turns", self.max_turns.unwrap_or(turns), 1, MAX_TURNS)?,
            max_cost_usd: positive("max_cost_usd", self.max_cost_usd.unwrap_or(3.0), 1e6)?,
            max_output_tokens: within("max_output_tokens", self.max_output_tokens.unwrap_or(tokens), 1, 10_000_000)?,
            max_request_bytes: size("max_request_bytes", self.max_request_bytes.unwrap_or(request_bytes))?,
            max_response_bytes: size("max_response_bytes", self.max_response_bytes.unwrap_or(response_bytes))?,
            request_timeout_s: positive("request_timeout_s", self.request_timeout_s.unwrap_or(120.0), DAY_S)?,
        })
    }

    fn take_repository_options(&mut self) -> Result<RepositoryOptions, Rejection> {
        let dialogue = Dialogue {
            tool_choice: self.tool_choice,
            message_prefix: self.message_prefix.take().unwrap_or_default(),
            submit_fields: self.submit_fields.take().map(|fields| fields.0).unwrap_or_default(),
            follow_ups: self.follow_ups.take().unwrap_or_default(),
        };
        dialogue.validate()?;
        let output_bytes = self.max_tool_output_bytes.unwrap_or(32_768);
        Ok(RepositoryOptions {
            system_prompt: self.system_prompt.take(),
            command_timeout_s: positive("command_timeout_s", self.command_timeout_s.unwrap_or(120.0), DAY_S)?,
            max_tool_output_bytes: within("max_tool_output_bytes", output_bytes, 1, 8 << 20)?,
            max_conversation_bytes: size("max_conversation_bytes", self.max_conversation_bytes.unwrap_or(81_920))?,
            temperature: self.temperature.map(|value| within("temperature", value, 0.0, 2.0)).transpose()?,
            dialogue,
        })
    }

    fn refuse_options_of_other_kinds(&self, kind: &str) -> Result<(), Rejection> {
        const WITH_A_MODEL: &[&str] = &["completion", "repository", "command"];
        const BUILT_IN: &[&str] = &["completion", "repository"];
        const WITH_TURNS: &[&str] = &["repository", "command"];
        const REPOSITORY: &[&str] = &["repository"];
        let options = [
            ("max_cost_usd", self.max_cost_usd.is_some(), WITH_A_MODEL),
            ("max_output_tokens", self.max_output_tokens.is_some(), WITH_A_MODEL),
            ("max_request_bytes", self.max_request_bytes.is_some(), WITH_A_MODEL),
            ("max_response_bytes", self.max_response_bytes.is_some(), WITH_A_MODEL),
            ("request_timeout_s", self.request_timeout_s.is_some(), WITH_A_MODEL),
            ("system_prompt", self.system_prompt.is_some(), BUILT_IN),
            ("reasoning_effort", self.reasoning_effort.is_some(), BUILT_IN),
            ("max_turns", self.max_turns.is_some(), WITH_TURNS),
            ("env", self.env.is_some(), &["repository", "command", "oracle"]),
            ("writable_prefixes", self.writable_prefixes.is_some(), WITH_TURNS),
            ("command_timeout_s", self.command_timeout_s.is_some(), REPOSITORY),
            ("max_tool_output_bytes", self.max_tool_output_bytes.is_some(), REPOSITORY),
            ("max_conversation_bytes", self.max_conversation_bytes.is_some(), REPOSITORY),
            ("temperature", self.temperature.is_some(), REPOSITORY),
            ("tool_choice", self.tool_choice.is_some(), REPOSITORY),
            ("message_prefix", self.message_prefix.is_some(), REPOSITORY),
            ("submit_fields", self.submit_fields.is_some(), REPOSITORY),
            ("follow_ups", self.follow_ups.is_some(), REPOSITORY),
            ("argv", self.argv.is_some(), &["command"]),
        ];
        for (name, is_given, kinds) in options {
            let is_allowed = !is_given || kinds.contains(&kind);
            require(is_allowed, &format!("agent.{name}"), "set", format_args!("absent when `kind` is {kind}"))?;
        }
        Ok(())
    }
}

impl Agent {
    pub fn calls_a_model(&self) -> bool {
        !matches!(self.kind, AgentKind::Oracle | AgentKind::Nop)
    }

    /// The options that the first release lacked, as far as they are given. They are part of a stored fingerprint.
    pub fn later_options(&self) -> Map<String, Value> {
        let mut options = Map::new();
        if let Some(effort) = &self.reasoning_effort {
            options.insert("reasoning_effort".into(), json!(effort));
        }
        if let AgentKind::Repository(repository) = &self.kind
            && let Value::Object(dialogue) = json!(repository.dialogue)
        {
            options.extend(dialogue);
        }
        options
    }

    /// The task, as a built-in agent puts it to the model.
    pub fn task_text(&self, package: &Package) -> String {
        let mut task = package.instruction.clone();
        if let Some(contract) = &package.contract {
            task += &format!("\n\n# Submission contract\n\n{contract}");
        }
        if !self.writable_prefixes.is_empty() {
            task += &format!("\n\nChange files only under: {}", self.writable_prefixes.join(", "));
        }
        task
    }

    /// The same trial with `argv` as its agent. A command agent's options all stay; another keeps those that bound it.
    pub fn into_command(self, argv: Vec<String>) -> Result<Self, Rejection> {
        let options = AgentOptions { kind: Some("command".into()), argv: Some(argv), ..AgentOptions::default() };
        let command = options.resolve()?;
        let calls = match self.kind {
            AgentKind::Command { .. } => self.calls,
            _ => CallLimits { max_cost_usd: self.calls.max_cost_usd, ..command.calls },
        };
        Ok(Self { kind: command.kind, calls, reasoning_effort: None, ..self })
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

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(options: &Value) -> Result<Agent, Rejection> {
        serde_json::from_value::<AgentOptions>(options.clone()).unwrap().resolve()
    }

    #[test]
    fn an_option_must_suit_its_kind_and_range() {
        let cases = [
            (json!({"reasoning_effort": "high"}), true),
            (json!({"reasoning_effort": "hard"}), false),
            (json!({"kind": "command", "argv": ["a"], "reasoning_effort": "high"}), false),
            (json!({"follow_ups": ["More."]}), false),
            (json!({"kind": "repository", "follow_ups": [" "]}), false),
            (json!({"kind": "repository", "submit_fields": {"summary": {"type": "string"}}}), false),
            (json!({"kind": "repository", "submit_fields": {"a": {"type": "string", "enum": [null]}}}), false),
            (json!({"kind": "repository", "max_turns": 100_000, "command_timeout_s": 86_400}), true),
            (json!({"kind": "repository", "max_turns": 100_001}), false),
            (json!({"kind": "oracle", "env": {"A": "b"}}), true),
            (json!({"kind": "oracle", "max_cost_usd": 1}), false),
            (json!({"kind": "nop", "env": {}}), false),
        ];
        for (options, is_valid) in cases {
            assert_eq!(resolve(&options).is_ok(), is_valid, "{options}");
        }
    }

    /// These values are part of stored fingerprints.
    #[test]
    fn later_options_are_just_those_that_were_given() {
        let later = |options: Value| json!(resolve(&options).ok().unwrap().later_options()).to_string();
        assert_eq!(later(json!({"kind": "repository", "follow_ups": [], "tool_choice": null})), "{}");

        let given = json!({
            "reasoning_effort": "low",
            "tool_choice": "required",
            "message_prefix": [{"role": "user", "content": "Hello."}],
            "submit_fields": {"verdict": {"type": ["string", "null"], "enum": ["done", null]}},
            "follow_ups": ["More."],
        });
        let mut options = given.clone();
        options["kind"] = "repository".into();
        assert_eq!(later(options), given.to_string());
    }
}
