//! `pier-bridge seal`: turns a directory into request lines.

mod directory;

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;
use serde_json::{Value, json};

use super::Failed;
use crate::agent::first_request_bytes;
use crate::contract::{
    AgentKind, CellId, INSTRUCTION, Limits, Line, MAX_LINE_BYTES, MIB, Ref, Request, RouteName, SCHEMA_VERSION,
    as_text, bytes_on_tmpfs, package_digest, parse_line,
};
use crate::model::{Routes, usd};
use crate::serve::write_line;
use crate::trial;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("instruction").required(true))]
pub struct Arguments {
    /// The directory to seal
    repo: PathBuf,
    /// What the model is to do
    #[arg(long, value_name = "TEXT", group = "instruction", allow_hyphen_values = true)]
    task: Option<String>,
    /// Read the task from a UTF-8 file; `-` is stdin
    #[arg(long, value_name = "FILE", group = "instruction")]
    task_file: Option<PathBuf>,
    /// <subject>:<arm>:w<repeat>, such as demo:a:w0
    #[arg(long, value_name = "ID", value_parser = |text: &str| CellId::try_from(text.to_owned()))]
    cell_id: CellId,
    /// The model of a built-in route, or of one in --routes
    #[arg(long)]
    model: String,
    /// Needed only if the model has several routes
    #[arg(long)]
    provider: Option<String>,
    /// [default: completion, or command if ARGV is given]
    #[arg(long, value_name = "KIND", value_parser = ["completion", "repository", "command"])]
    agent: Option<String>,
    /// Print N lines, counting the repeat up from that of --cell-id
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    repeats: u32,
    #[arg(long, default_value_t = 1.0, help = "CPUs", help_heading = "Limits")]
    cpu: f64,
    /// [default: 1024 more than the storage]
    #[arg(long, value_name = "MB", help_heading = "Limits")]
    memory_mb: Option<u32>,
    #[arg(long, value_name = "N", default_value_t = 128, help = "Processes and threads", help_heading = "Limits")]
    pids: u32,
    #[arg(long, value_name = "S", default_value_t = 900.0, help = "For the whole trial", help_heading = "Limits")]
    timeout_s: f64,
    /// [default: 512, or more if the repository needs it]
    #[arg(long, value_name = "MB", help_heading = "Limits")]
    storage_mb: Option<u32>,
    /// The command agent's program and its arguments
    #[arg(last = true)]
    argv: Vec<String>,
}

#[derive(Serialize)]
struct Sealed<'a> {
    schema_version: &'static str,
    cell_id: String,
    package_digest: Ref,
    model_route: RouteName,
    limits: Limits,
    agent: Value,
    package: BTreeMap<&'a str, Content<'a>>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Content<'a> {
    Text(&'a str),
    Binary { base64: String },
}

pub fn run(arguments: &Arguments, routes: &Routes, image: Option<&str>) -> Result<ExitCode> {
    if image.is_some() {
        log::warn!("--image has no effect on seal; pass it after the pipe");
    }
    let model_route = pick_route(arguments, routes)?;
    let task = read_task(arguments)?;
    let mut files = directory::read(&arguments.repo).with_context(|| arguments.repo.display().to_string())?;
    let limits = pick_limits(arguments, bytes_on_tmpfs(files.values()));
    files.insert(INSTRUCTION.into(), task.into_bytes());

    let kind = arguments.agent.as_deref().unwrap_or(if arguments.argv.is_empty() { "completion" } else { "command" });
    ensure!(
        (kind == "command") != arguments.argv.is_empty(),
        "`-- PROGRAM ARGS` goes with --agent command, and only with it"
    );
    if arguments.agent.is_none() && kind == "completion" {
        log::info!("the default agent, completion, only writes the file `output`; --agent repository edits files");
    }
    let content =
        |bytes| as_text(bytes).map_or_else(|| Content::Binary { base64: BASE64_STANDARD.encode(bytes) }, Content::Text);
    let mut sealed = Sealed {
        schema_version: SCHEMA_VERSION,
        cell_id: arguments.cell_id.to_string(),
        package_digest: package_digest(files.iter().map(|(path, bytes)| (path.as_str(), &bytes[..]))),
        model_route,
        limits,
        agent: if kind == "command" { json!({"kind": kind, "argv": arguments.argv}) } else { json!({"kind": kind}) },
        package: files.iter().map(|(path, bytes)| (path.as_str(), content(&bytes[..]))).collect(),
    };
    make_acceptable(&mut sealed, routes)?;

    let (subject, arm, first) = arguments.cell_id.parts();
    for repeat in 0..u128::from(arguments.repeats) {
        if repeat > 0 {
            sealed.cell_id = format!("{subject}:{arm}:w{}", u128::from(first.parse::<u64>()?) + repeat);
        }
        write_line(&sealed).context("cannot write to stdout").context(Failed)?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Reads the line back as the bridge will, and gives the agent room for its first request.
fn make_acceptable(sealed: &mut Sealed, routes: &Routes) -> Result<()> {
    let line = serde_json::to_vec(sealed)?;
    ensure!(line.len() + 200 <= MAX_LINE_BYTES, "the request would be over 256 MiB; list large files in .gitignore");
    let refused = |detail| anyhow!("the bridge would reject this request: {detail}");
    let mut request: Box<Request> = match parse_line(&line) {
        Line::Request(request) => request,
        Line::Refused(it) => return Err(refused(it.rejection.detail)),
        Line::Cancel(_) => bail!("a request was read as a cancel"),
    };
    drop(line);
    let route = routes.find(&request.route).map_err(|rejection| refused(rejection.detail))?;
    let bytes = first_request_bytes(&request, &route).unwrap_or(0);
    let (default, cap) = (request.agent.calls.max_request_bytes, request.agent.calls.max_cost_usd);
    let worst_case = route.worst_case(bytes, request.agent.calls.max_output_tokens);
    ensure!(
        Some(worst_case) <= usd(cap),
        "the first call has {bytes} bytes and could cost ${worst_case}, over a trial's ${cap}; use --agent repository"
    );
    match &mut request.agent.kind {
        // More text than this fits no model's context, so the rejection below gives better advice.
        AgentKind::Completion { .. } if (default..4 << 20).contains(&bytes) => {
            log::info!(
                "the completion agent sends all {bytes} bytes in one prompt; --agent repository reads on demand"
            );
            request.agent.calls.max_request_bytes = bytes + 1024;
            sealed.agent["max_request_bytes"] = (bytes + 1024).into();
        }
        AgentKind::Repository(options) if bytes > default / 4 => {
            options.max_conversation_bytes += bytes;
            request.agent.calls.max_request_bytes += bytes;
            sealed.agent["max_conversation_bytes"] = options.max_conversation_bytes.into();
            sealed.agent["max_request_bytes"] = (default + bytes).into();
        }
        _ => {}
    }
    trial::check(routes, &request).map(drop).map_err(|rejection| refused(rejection.detail))
}

fn pick_route(arguments: &Arguments, routes: &Routes) -> Result<RouteName> {
    let provider = arguments.provider.as_ref();
    let mut matches =
        routes.iter().filter(|route| route.model == arguments.model && provider.is_none_or(|it| *it == route.provider));
    let Some(first) = matches.next() else {
        let via = provider.map(|provider| format!(" via {provider}")).unwrap_or_default();
        bail!("there is no route for {}{via}; add it with --routes, or use one of: {routes}", arguments.model);
    };
    // The operator's own routes come first, and win over a built-in one at another endpoint.
    match matches.find(|other| other.endpoint == first.endpoint) {
        Some(other) => {
            bail!("{} has several routes; pass --provider {} or {}", first.model, first.provider, other.provider)
        }
        None => Ok(first.name()),
    }
}

fn read_task(arguments: &Arguments) -> Result<String> {
    let Some(path) = &arguments.task_file else { return Ok(arguments.task.clone().unwrap_or_default()) };
    let mut text = String::new();
    let source: Box<dyn Read> = match path == Path::new("-") {
        true => Box::new(std::io::stdin()),
        false => Box::new(std::fs::File::open(path).with_context(|| format!("--task-file {}", path.display()))?),
    };
    let read = source.take(MAX_LINE_BYTES as u64).read_to_string(&mut text);
    read.with_context(|| format!("--task-file {}", path.display()))?;
    ensure!(!text.contains('\0'), "--task-file {} has a NUL; save it as UTF-8", path.display());
    // How an editor saved the task must not change the package's digest.
    Ok(text.trim_start_matches('\u{feff}').trim_end().replace("\r\n", "\n").replace('\r', "\n") + "\n")
}

fn pick_limits(arguments: &Arguments, repository_bytes: u64) -> Limits {
    // Half of the storage holds the working copy, which should have room to double.
    let roomy = (4 * repository_bytes.div_ceil(MIB) as u32 + 128).clamp(512, 7168);
    let storage_mb = arguments.storage_mb.unwrap_or(arguments.memory_mb.map_or(roomy, |memory| roomy.min(memory / 2)));
    let memory_mb = arguments.memory_mb.unwrap_or(storage_mb.saturating_add(1024).min(8192));
    Limits { cpu: arguments.cpu, memory_mb, pids: arguments.pids, timeout_s: arguments.timeout_s, storage_mb }
}
