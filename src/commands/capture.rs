//! `pier-bridge capture`.

use std::io::Write;
use std::iter;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value;

use super::Failed;
use crate::agent::{agent_name, traced_agents};
use crate::contract::TrialResult;
use crate::evidence::Store;

#[derive(clap::Args)]
pub struct Arguments {
    /// A trial's directory under --output-dir
    trial_dir: PathBuf,
    /// The latest session of this agent, such as claude-code [default: of any]
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// This session: a name under agent/exec/
    #[arg(long, value_name = "NAME")]
    session: Option<String>,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let directory = &arguments.trial_dir;
    let hint = "pass DIR/<trial_name>, where DIR was the --output-dir";
    ensure!(directory.join("attempts").is_dir(), "{} is not a trial's directory; {hint}", directory.display());
    let wanted_agent = arguments.agent.as_deref().map(agent_name);
    let wanted_session = arguments.session.as_deref().map(|name| name.trim_end_matches('/'));
    let mut passed_over = Vec::new();
    for result in Store::results(directory) {
        let result = result.with_context(|| format!("a result in {} cannot be read", directory.display()))?;
        let Some((session, agents)) = describe(&result) else { continue };
        if wanted_session.is_none_or(|wanted| wanted == session)
            && wanted_agent.is_none_or(|wanted| agents.iter().any(|agent| agent == wanted))
        {
            let transcript = result.artifacts.get("transcript.json").context("the session has no transcript")?;
            writeln!(std::io::stdout(), "{transcript}").context(Failed)?;
            return Ok(ExitCode::SUCCESS);
        }
        passed_over.push(format!("{session} ({})", agents.join(", ")));
    }
    let none = "none; only command agents have sessions, and any trial has agent/trajectory.json";
    let known = if passed_over.is_empty() { none.into() } else { passed_over.join(", ") };
    Err(anyhow!("no session matches; {} has {known}", directory.display()).context(Failed))
}

/// The session's name, and the agents that ran in it.
fn describe(result: &TrialResult) -> Option<(String, Vec<String>)> {
    let facts: Value = serde_json::from_str(result.artifacts.get("result.json")?).ok()?;
    let (session, started) = (facts["session"].as_str()?, facts["agent"].as_str()?);
    let logs = result.artifacts.keys().map(|path| &**path).filter(|path| path.starts_with("logs/"));
    let traced = traced_agents(logs).filter(|agent| *agent != started);
    Some((session.to_owned(), iter::once(started.to_owned()).chain(traced.map(str::to_owned)).collect()))
}
