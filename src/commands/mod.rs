//! The command line, and one file for each subcommand.

mod capture;
mod check;
mod configuration;
mod exec;
mod export;
mod failed;
mod qualify;
mod report;
mod seal;

use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use clap::error::{ContextKind, ContextValue};
use clap::{Args, Parser, Subcommand};
use rust_decimal::Decimal;

use self::failed::Failed;
use crate::contract::{Effective, Identity};
use crate::model::{self, Routes};
use crate::sandbox::{self, Engine, Image, Pins};
use crate::serve::{self, CLEAN_UP_TIME, write_line};
use crate::trial::{Bridge, Settings};

/// Runs LLM coding trials in no-network Docker sandboxes.
///
/// Without a command, it reads one TrialRequest per line on stdin and writes one TrialResult per line on stdout.
#[derive(Parser)]
#[command(name = "pier-bridge", version, after_help = AFTER_HELP)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    options: Options,
}

const AFTER_HELP: &str = "Example:
  pier-bridge seal . --task 'Fix the failing test' --cell-id demo:a:w0 \\
      --model anthropic/claude-haiku-5.5 --agent repository |
    pier-bridge --image python:3.13 > result.jsonl

The key is read from OPENROUTER_API_KEY.
Exit status: 0 if every trial has a verdict, 1 after a rejection or an infrastructure failure,
2 for bad options, 128 + N after signal N.";

#[derive(Args)]
#[command(next_help_heading = "Options for running trials")]
struct Options {
    /// Sandbox image, unless a request names its own [default: an empty one, which is enough for the completion agent]
    #[arg(long, global = true, value_name = "REF")]
    image: Option<String>,
    /// Pull a missing image shortly before its trials, and remove it after them
    #[arg(long, global = true)]
    pull: bool,
    /// A directory that every sandbox can read, last on its PATH
    #[arg(long, global = true, value_name = "DIR")]
    tools: Option<PathBuf>,
    /// More model routes, in TOML
    #[arg(long, global = true, value_name = "FILE")]
    routes: Option<PathBuf>,
    /// Answer model calls from an earlier run's result lines, with no key or network
    #[arg(long, global = true, value_name = "FILE")]
    replay: Option<PathBuf>,
    /// Cap on the whole run's spend, earlier runs in --output-dir included
    #[arg(long, global = true, value_name = "USD", value_parser = parse_usd)]
    max_cost: Option<Decimal>,
    /// Keep every trial on disk, and resume from there
    #[arg(long, global = true, value_name = "DIR")]
    output_dir: Option<PathBuf>,
    /// Trials at once, as far as the engine's memory allows
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..))]
    jobs: u16,
    /// Let running trials declare this many times the engine's memory; one that is killed for it is continued
    #[arg(long, value_name = "FACTOR", requires = "output_dir", value_parser = parse_factor)]
    overcommit: Option<f64>,
    #[command(flatten)]
    serving: serve::ServeOptions,
    /// Stop all spending once a call does not fit --max-cost, or its charge is unknown
    #[arg(long)]
    halt: bool,
    /// Log each step on stderr
    #[arg(short, long, global = true)]
    verbose: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Answer `accepted` or `rejected` for each request line on stdin, with no Docker, key or network
    Check,
    /// Print request lines for a repository, a task, a set of tasks or a file of SWE-bench rows
    Seal(Box<seal::Arguments>),
    /// Summarize an output directory or a file of results
    Report(report::Arguments),
    /// Print the configuration.json that each request line on stdin would run with
    Configuration,
    /// Print the BridgeIdentity
    Identity,
    /// Prove each sandbox promise on this engine, and print the inventory
    Qualify,
    /// Write a Pier task directory and TrialConfig for each request line, starting from --image
    Export {
        /// Where they go
        dir: PathBuf,
    },
    /// Run a command in a request's sandbox, with this terminal attached
    Exec(exec::Arguments),
    /// Print the trajectory of a stored trial
    Capture(capture::Arguments),
    /// Print the `effective` of a sandbox of which nothing is known
    #[command(hide = true)]
    Unobserved,
    #[command(name = sandbox::JANITOR_COMMAND, hide = true)]
    Janitor { owner: String },
}

pub fn main() -> ExitCode {
    let cli = Cli::try_parse().unwrap_or_else(|mut error| {
        let stray = error.get(ContextKind::InvalidSubcommand).or(error.get(ContextKind::InvalidArg));
        if let Some(file) = stray.map(ToString::to_string).filter(|name| Path::new(name).is_file()) {
            let tip = format!("request lines are read from stdin: add `< {}`", file.escape_debug());
            error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
        }
        error.exit()
    });
    serve::install_logger(cli.options.verbose);
    let code = run(cli).unwrap_or_else(|error| {
        log::error!("{error:#}");
        ExitCode::from(if error.is::<Failed>() { 1 } else { 2 })
    });
    log::logger().flush();
    code
}

fn run(Cli { command, options }: Cli) -> Result<ExitCode> {
    match command {
        None => {
            let bridge = Bridge::new(options.settings()?)?;
            if std::io::stdin().is_terminal() {
                log::info!("reading request lines from the terminal; pipe them in, or see --help");
            }
            block_on(serve::serve(bridge, options.serving))
        }
        Some(Command::Check) => check::run(&options.routes()?),
        Some(Command::Seal(arguments)) => {
            // Ignored, they would let the next command of the pipe spend without a cap or a record.
            ensure!(
                options.max_cost.is_none()
                    && options.output_dir.is_none()
                    && options.replay.is_none()
                    && options.tools.is_none(),
                "--max-cost, --output-dir, --replay and --tools belong to the pier-bridge that runs the request, not to seal"
            );
            ensure!(!options.pull, "--pull belongs to the pier-bridge that runs the request, not to seal");
            seal::run(&arguments, &options.routes()?, options.image.as_deref())
        }
        Some(Command::Report(arguments)) => report::run(&arguments),
        Some(Command::Configuration) => block_on(configuration::run(options.settings()?)),
        Some(Command::Identity) => block_on(async {
            let (engine, image) = options.engine_and_image().await.context(Failed)?;
            engine.close(CLEAN_UP_TIME).await;
            write_line(&Identity::with_image(image.id.clone()))?;
            Ok(ExitCode::SUCCESS)
        }),
        Some(Command::Qualify) => block_on(async {
            let (engine, image) = options.engine_and_image().await.context(Failed)?;
            qualify::run(engine, image).await
        }),
        Some(Command::Export { dir }) => export::run(&dir, options.image.as_deref(), &options.routes()?),
        Some(Command::Exec(arguments)) => block_on(exec::run(arguments, options.settings()?)),
        Some(Command::Capture(arguments)) => capture::run(&arguments),
        Some(Command::Unobserved) => Ok(write_line(&Effective::default()).map(|()| ExitCode::SUCCESS)?),
        Some(Command::Janitor { owner }) => block_on(sandbox::janitor(&owner)).map(|()| ExitCode::SUCCESS),
    }
}

impl Options {
    fn routes(&self) -> Result<Routes> {
        Routes::load(self.routes.as_deref())
    }

    async fn engine_and_image(&self) -> Result<(Arc<Engine>, Arc<Image>)> {
        let pins = self.pull.then(|| Pins::open(None)).transpose()?;
        let engine = Engine::connect(None, pins.map(Arc::new)).await?;
        let image = engine.image(self.image.as_deref()).await;
        if image.is_err() {
            engine.close(CLEAN_UP_TIME).await;
        }
        Ok((engine, image?))
    }

    fn settings(&self) -> Result<Settings> {
        Ok(Settings {
            models: model::ModelSettings {
                routes: self.routes()?,
                replay: self.replay.clone(),
                max_cost: self.max_cost,
                halt: self.halt,
            },
            image: self.image.clone(),
            pull: self.pull,
            tools: self.tools.clone(),
            jobs: self.jobs.into(),
            overcommit: self.overcommit.unwrap_or(1.0),
            output_dir: self.output_dir.clone(),
        })
    }
}

/// One thread is enough: trials wait on the engine and the provider, and heavy work goes to the blocking pool.
fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    // Each trial in flight holds a few sockets and files, and the usual soft limit is 1,024.
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    let raised = rustix::process::Rlimit { current: limit.maximum, ..limit };
    let _ = rustix::process::setrlimit(rustix::process::Resource::Nofile, raised);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(16).build()?;
    let result = runtime.block_on(work);
    runtime.shutdown_background();
    result
}

fn parse_factor(text: &str) -> Result<f64, &'static str> {
    let factor = text.parse().ok().filter(|factor| (1.0..=100.0).contains(factor));
    factor.ok_or("expected a number from 1 to 100, such as 4")
}

fn parse_usd(text: &str) -> Result<Decimal, &'static str> {
    let amount = Decimal::from_str_exact(text).ok().filter(|amount| !amount.is_sign_negative());
    amount.ok_or("expected an amount in dollars, such as 25 or 0.50")
}
