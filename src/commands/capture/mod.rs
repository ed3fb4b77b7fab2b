//! `pier-bridge capture`: a stored trial's transcript, as ATIF for a pipe and as text for a terminal.

mod readable;

use std::io::{self, BufWriter, ErrorKind, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;

use super::failed::Failed;
use crate::agent::{agent_name, traced_agents};
use crate::contract::{CellId, TrialResult};
use crate::evidence::Store;

#[derive(clap::Args)]
pub struct Arguments {
    /// A trial's directory under --output-dir; its last part can be the cell's id
    trial_dir: PathBuf,
    /// The latest attempt of this agent, such as repository or claude-code [default: of any]
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// This session of a command agent: a name under agent/exec/
    #[arg(long, value_name = "NAME")]
    session: Option<String>,
}

/// Who made an attempt.
struct Authors {
    /// Only a command agent has one.
    session: Option<String>,
    /// The agent that was started, and those that its logs show it to have started.
    agents: Vec<String>,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let directory = &directory_of(&arguments.trial_dir);
    let hint = "pass DIR/<trial_name>, where DIR was the --output-dir";
    ensure!(directory.join("attempts").is_dir(), "{} is not a trial's directory; {hint}", directory.display());
    let mut passed_over = Vec::new();
    for result in Store::results(directory) {
        let result = result.with_context(|| format!("a result in {} cannot be read", directory.display()))?;
        let authors = Authors::of(&result)?;
        if authors.are_wanted(arguments) {
            print(&result).context(Failed)?;
            return Ok(ExitCode::SUCCESS);
        }
        passed_over.push(authors.describe());
    }
    if passed_over.is_empty() {
        return Err(anyhow!("no attempt in {} has ended yet", directory.display()).context(Failed));
    }
    Err(anyhow!("no session matches; {} has {}", directory.display(), passed_over.join(", ")).context(Failed))
}

/// Messages name a trial by its cell, which its directory spells otherwise.
fn directory_of(path: &Path) -> PathBuf {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    match CellId::try_from(name.into_owned()) {
        Ok(cell) => path.with_file_name(cell.trial_name()),
        Err(_) => path.to_owned(),
    }
}

fn print(result: &TrialResult) -> Result<()> {
    let transcript = result.artifacts.get("transcript.json").context("the attempt has no transcript")?;
    let mut out = BufWriter::new(io::stdout().lock());
    let written = if io::stdout().is_terminal() {
        let transcript = serde_json::from_str(transcript).context("transcript.json is damaged")?;
        readable::write(&mut out, result, &transcript)
    } else {
        writeln!(out, "{transcript}")
    };
    match written.and_then(|()| out.flush()) {
        // As after `| head`.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}

impl Authors {
    fn of(result: &TrialResult) -> Result<Self> {
        #[derive(Deserialize)]
        struct Facts {
            agent: String,
            session: Option<String>,
        }
        let facts = result.artifacts.get("result.json").context("an attempt has no result.json")?;
        let Facts { agent, session } = serde_json::from_str(facts).context("result.json is damaged")?;
        let logs = result.artifacts.keys().map(|path| &**path).filter(|path| path.starts_with("logs/"));
        let mut agents = vec![agent];
        for traced in traced_agents(logs) {
            if traced != agents[0] {
                agents.push(traced.to_owned());
            }
        }
        Ok(Self { session, agents })
    }

    fn are_wanted(&self, arguments: &Arguments) -> bool {
        if let Some(session) = &arguments.session
            && self.session.as_deref() != Some(session.trim_end_matches('/'))
        {
            return false;
        }
        let Some(wanted) = &arguments.agent else { return true };
        self.agents.iter().any(|agent| agent == agent_name(wanted))
    }

    fn describe(&self) -> String {
        let agents = self.agents.join(", ");
        match &self.session {
            Some(session) => format!("{session} ({agents})"),
            None => format!("a trial of {agents}"),
        }
    }
}
