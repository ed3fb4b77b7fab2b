//! `pier-bridge exec`: one trial, with the user's terminal attached.

mod console;

use std::io::{self, IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, bail};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::failed::Failed;
use crate::contract::{Line, MAX_LINE_BYTES, Refused, Rejection, Request, TrialResult, parse_line, without_bom};
use crate::model::Routes;
use crate::serve::{Shutdown, write_line};
use crate::trial::{Bridge, Cancel, Settings, Trial};

#[derive(clap::Args)]
pub struct Arguments {
    /// A file with one request; ARGV replaces its agent
    request_file: PathBuf,
    /// The program to run and its arguments, such as `bash`
    #[arg(last = true, required = true)]
    argv: Vec<String>,
}

pub async fn run(arguments: Arguments, settings: Settings) -> Result<ExitCode> {
    let file = &arguments.request_file;
    let mut request = read_request(file, &settings.models.routes).with_context(|| file.display().to_string())?;
    request.agent = request.agent.into_command(arguments.argv).map_err(|why| rejected(why, &settings.models.routes))?;
    // It is the oracle's alone.
    request.solution.clear();
    let bridge = Bridge::new(settings)?;
    let trial = bridge.admit_session(request).await.map_err(|why| rejected(why, &bridge.models.routes))?;
    let shutdown = Shutdown::on_signals()?;
    shutdown.supervise(run_session(trial, &bridge, &shutdown)).await
}

async fn run_session(trial: Trial, bridge: &Bridge, shutdown: &Shutdown) -> Result<ExitCode> {
    let (console, attachment) = console::attach()?;
    let result = trial.run(Cancel::new(&shutdown.token), Some(console), || {}).await;
    attachment.detach().await;
    bridge.close(shutdown.clean_up_time()).await;

    let store_failed = bridge.store.as_ref().is_some_and(|store| store.failure().is_some());
    let is_stored = bridge.store.is_some() && !store_failed;
    let succeeded = result.outcome.is_final() && !store_failed;
    let summary = summary(&result);
    let is_noise = io::stdout().is_terminal() && (is_stored || !has_anything_to_keep(&result));
    if !is_noise {
        let written = tokio::task::spawn_blocking(move || write_line(&result)).await?;
        written.context("cannot write to stdout").context(Failed)?;
    }
    log::info!("{summary}");
    Ok(if succeeded { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Whether the session has left more than what the terminal has shown.
fn has_anything_to_keep(result: &TrialResult) -> bool {
    let has_text = |name: &str| result.artifacts.get(name).is_some_and(|text| !text.is_empty());
    result.usage.is_some() || ["candidate.patch", "stopped/candidate.patch", "reward.json"].into_iter().any(has_text)
}

/// In a study, a program that fails before its first call is a broken agent. Here it is usually a failing test.
fn status_before_any_call(result: &TrialResult) -> Option<i32> {
    #[derive(Deserialize)]
    struct Facts {
        exit_status: String,
        agent_exit_status: i32,
    }
    let facts: Facts = serde_json::from_str(result.artifacts.get("result.json")?).ok()?;
    (facts.exit_status == "container_start").then_some(facts.agent_exit_status)
}

fn summary(result: &TrialResult) -> String {
    if let Some(status) = status_before_any_call(result) {
        return format!("the program exited with status {status}, and called no model");
    }
    let mut summary = result.outcome.kind().to_owned();
    if let Some((cause, detail)) = result.outcome.failure() {
        summary += &format!(" ({cause}): {detail}");
    }
    if let Some(reward) = result.reward() {
        summary += &format!("; reward {reward}");
    }
    match result.usage.map(|usage| usage.cost_usd) {
        None => summary + "; cost $0",
        Some(None) => summary + "; cost unknown",
        Some(Some(usd)) => summary + &format!("; cost ${usd}"),
    }
}

fn rejected(rejection: Rejection, routes: &Routes) -> anyhow::Error {
    let refused = routes.without_keys(Refused { cell_id: None, rejection });
    anyhow!("the request is rejected: {}", refused.rejection.detail).context(Failed)
}

/// The whole file is one request, so it may be pretty-printed.
fn read_request(path: &Path, routes: &Routes) -> Result<Request> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(MAX_LINE_BYTES as u64).read_to_end(&mut bytes)?;
    let json = without_bom(&bytes);
    match parse_line(json) {
        Line::Request(request) => Ok(*request),
        Line::Refused(refused) if !has_a_second_value(json) => Err(rejected(refused.rejection, routes)),
        Line::Refused(_) | Line::Cancel(_) => bail!("it must hold exactly one request; pick one with `head -n 1`"),
    }
}

fn has_a_second_value(json: &[u8]) -> bool {
    let values = serde_json::Deserializer::from_slice(json).into_iter::<IgnoredAny>();
    values.map_while(Result::ok).nth(1).is_some()
}
