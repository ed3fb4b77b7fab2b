//! A request's `agent` and `model_route`, from flags and from defaults that fit today's models.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Serialize;

use crate::contract::{AgentOptions, RouteName};
use crate::model::Routes;

/// What a request holds besides its conversation: the tools, and the newest turn.
const REQUEST_HEADROOM_BYTES: usize = 500_000;

#[derive(Clone, Copy, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum AgentChoice {
    /// One call, which writes the file `output`
    Completion,
    /// Reads, edits and runs commands
    Repository,
    /// The program after `--`
    Command,
    /// A task's reference solution; no model
    Oracle,
    /// Does nothing; no model
    Nop,
}

#[derive(clap::Args)]
#[command(next_help_heading = "The agent")]
pub struct AgentFlags {
    /// The model of a built-in route, or of one in --routes
    #[arg(long)]
    model: Option<String>,
    /// Needed only if the model has several routes
    #[arg(long)]
    provider: Option<String>,
    /// [default: command if ARGV is given, repository for a benchmark, else completion]
    #[arg(long, value_name = "KIND")]
    agent: Option<AgentChoice>,
    /// A variable for the agent's programs; can be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_assignment)]
    env: Vec<(String, String)>,
    #[command(flatten)]
    options: ModelOptions,
    /// The command agent's program and its arguments
    #[arg(last = true)]
    argv: Vec<String>,
}

/// Each has the name that it has on the wire.
#[derive(Clone, Default, Serialize, clap::Args)]
struct ModelOptions {
    /// Model calls [default: 500; 1000 for command]
    #[arg(long, value_name = "N")]
    max_turns: Option<u32>,
    /// The cap on each trial [default: 10; 3 for completion]
    #[arg(long, value_name = "USD", value_parser = parse_number)]
    max_cost_usd: Option<f64>,
    /// In one reply, reasoning included [default: 32000]
    #[arg(long, value_name = "N")]
    max_output_tokens: Option<u32>,
    /// none, minimal, low, medium, high, xhigh or max [default: the model's]
    #[arg(long, value_name = "LEVEL")]
    reasoning_effort: Option<String>,
    /// [default: the model's]
    #[arg(long, value_name = "T", value_parser = parse_number)]
    temperature: Option<f64>,
    /// In place of the built-in one
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system_prompt: Option<String>,
    /// For one of the model's commands [default: 600]
    #[arg(long, value_name = "S", value_parser = parse_number)]
    command_timeout_s: Option<f64>,
    /// For one model call [default: 900]
    #[arg(long, value_name = "S", value_parser = parse_number)]
    request_timeout_s: Option<f64>,
    /// Beyond it, old turns are dropped [default: 1500000]
    #[arg(long, value_name = "N")]
    max_conversation_bytes: Option<usize>,
    /// Of one tool call's output [default: 32768]
    #[arg(long, value_name = "N")]
    max_tool_output_bytes: Option<usize>,
    /// Of one request to the model [default: fits the agent]
    #[arg(long, value_name = "N")]
    max_request_bytes: Option<usize>,
    /// Of one reply [default: 4194304]
    #[arg(long, value_name = "N")]
    max_response_bytes: Option<usize>,
    /// Only files under DIR/ may change; can be repeated
    #[arg(long = "writable-prefix", value_name = "DIR/")]
    writable_prefixes: Option<Vec<String>>,
    /// auto or required
    #[arg(long, value_name = "CHOICE")]
    tool_choice: Option<String>,
    /// A further user turn, sent after a submission; can be repeated
    #[arg(long = "follow-up", value_name = "TEXT", allow_hyphen_values = true)]
    follow_ups: Option<Vec<String>>,
    /// Chat messages that come before the task
    #[arg(long, value_name = "JSON", value_parser = parse_json)]
    message_prefix: Option<serde_json::Value>,
    /// More parameters of submit_output
    #[arg(long, value_name = "JSON", value_parser = parse_json)]
    submit_fields: Option<serde_json::Value>,
}

/// The agent that every line gets.
#[derive(Clone)]
pub struct AgentTemplate {
    pub kind: AgentChoice,
    /// `None` for an agent that calls no model.
    pub route: Option<RouteName>,
    pub env: BTreeMap<String, String>,
    argv: Vec<String>,
    options: ModelOptions,
}

impl AgentFlags {
    pub fn for_a_repository(&self, routes: &Routes) -> Result<AgentTemplate> {
        let kind = self.kind(AgentChoice::Completion)?;
        ensure!(kind != AgentChoice::Oracle, "--agent oracle needs a benchmark task, which has a solution");
        if self.agent.is_none() && kind == AgentChoice::Completion {
            log::info!("the default agent, completion, only writes the file `output`; --agent repository edits files");
        }
        self.resolve(kind, routes)
    }

    pub fn for_a_benchmark(&self, routes: &Routes) -> Result<AgentTemplate> {
        let kind = self.kind(AgentChoice::Repository)?;
        ensure!(
            kind != AgentChoice::Completion,
            "--agent completion cannot work in a task's image; use --agent repository"
        );
        self.resolve(kind, routes)
    }

    fn kind(&self, default: AgentChoice) -> Result<AgentChoice> {
        let has_program = !self.argv.is_empty();
        let kind = self.agent.unwrap_or(if has_program { AgentChoice::Command } else { default });
        ensure!(
            (kind == AgentChoice::Command) == has_program,
            "`-- PROGRAM ARGS` goes with --agent command, and only with it"
        );
        Ok(kind)
    }

    fn resolve(&self, kind: AgentChoice, routes: &Routes) -> Result<AgentTemplate> {
        let env = self.env.iter().cloned().collect();
        let mut agent =
            AgentTemplate { kind, route: None, env, argv: self.argv.clone(), options: ModelOptions::default() };
        // The other two ignore a model and its options, so that one flag turns a study into its dry run.
        if !matches!(kind, AgentChoice::Oracle | AgentChoice::Nop) {
            agent.route = Some(self.pick_route(routes)?);
            agent.options = self.options.clone().with_defaults(kind);
        }
        // Once, and not again for each task of a set.
        let options: AgentOptions = serde_json::from_value(agent.to_wire()).context("the agent's options")?;
        options.resolve().map_err(|rejection| anyhow!(rejection.detail))?;
        Ok(agent)
    }

    fn pick_route(&self, routes: &Routes) -> Result<RouteName> {
        let Some(model) = &self.model else { bail!("--model is needed; use one of: {routes}") };
        let names = routes.iter().map(|route| route.name());
        let mut matches = names.filter(|name| name.model == *model && self.allows_provider(&name.provider));
        let Some(first) = matches.next() else {
            let via = self.provider.as_ref().map(|provider| format!(" via {provider}")).unwrap_or_default();
            bail!("there is no route for {model}{via}; add it with --routes, or use one of: {routes}");
        };
        // The operator's own routes come first, and win over a built-in one at another endpoint.
        if let Some(other) = matches.find(|other| other.endpoint == first.endpoint) {
            bail!("{model} has several routes; pass --provider {} or {}", first.provider, other.provider);
        }
        Ok(first)
    }

    fn allows_provider(&self, provider: &str) -> bool {
        self.provider.as_deref().is_none_or(|wanted| wanted == provider)
    }
}

impl ModelOptions {
    /// The wire's own defaults are Assay's, and far smaller.
    fn with_defaults(mut self, kind: AgentChoice) -> Self {
        self.max_output_tokens.get_or_insert(32_000);
        self.max_response_bytes.get_or_insert(4 << 20);
        self.request_timeout_s.get_or_insert(900.0);
        match kind {
            AgentChoice::Repository => {
                let conversation_bytes = *self.max_conversation_bytes.get_or_insert(1_500_000);
                self.max_request_bytes.get_or_insert(conversation_bytes.saturating_add(REQUEST_HEADROOM_BYTES));
                self.max_turns.get_or_insert(500);
                self.max_cost_usd.get_or_insert(10.0);
                self.command_timeout_s.get_or_insert(600.0);
            }
            AgentChoice::Command => {
                self.max_request_bytes.get_or_insert(16 << 20);
                self.max_turns.get_or_insert(1000);
                self.max_cost_usd.get_or_insert(10.0);
            }
            // More text than this fits no model's context.
            AgentChoice::Completion => _ = self.max_request_bytes.get_or_insert(4 << 20),
            AgentChoice::Oracle | AgentChoice::Nop => {}
        }
        self
    }
}

impl AgentTemplate {
    /// The `agent` object, with only the members that are set.
    pub fn to_wire(&self) -> serde_json::Value {
        #[derive(Serialize)]
        struct Wire<'a> {
            kind: AgentChoice,
            #[serde(skip_serializing_if = "<[_]>::is_empty")]
            argv: &'a [String],
            #[serde(skip_serializing_if = "BTreeMap::is_empty")]
            env: &'a BTreeMap<String, String>,
            #[serde(flatten)]
            options: &'a ModelOptions,
        }
        let mut wire =
            serde_json::json!(Wire { kind: self.kind, argv: &self.argv, env: &self.env, options: &self.options });
        if let Some(members) = wire.as_object_mut() {
            members.retain(|_, value| !value.is_null());
        }
        wire
    }

    /// The agent and its model, such as `repository-anthropic/claude-haiku-5.5`.
    pub fn label(&self) -> String {
        let name = match self.kind {
            AgentChoice::Completion => "completion",
            AgentChoice::Repository => "repository",
            AgentChoice::Command => self.argv[0].rsplit('/').next().unwrap_or_default(),
            AgentChoice::Oracle => "oracle",
            AgentChoice::Nop => "nop",
        };
        match &self.route {
            Some(route) => format!("{name}-{}", route.model),
            None => name.to_owned(),
        }
    }
}

pub fn parse_assignment(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

/// JSON has no `inf` or `NaN`, so they would silently leave the option unset.
fn parse_number(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|number: &f64| number.is_finite()).ok_or("expected a number, such as 25 or 0.5")
}

fn parse_json(text: &str) -> serde_json::Result<serde_json::Value> {
    serde_json::from_str(text)
}
