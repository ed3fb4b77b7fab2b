//! `pier-bridge exec`: one trial, with the user's terminal attached.

use std::io::{self, IsTerminal, Read, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use super::Failed;
use crate::agent::Console;
use crate::contract::{Line, MAX_LINE_BYTES, Refused, Rejection, Request, parse_line, without_bom};
use crate::frames::{Attended, TerminalSize, ToGuest};
use crate::model::Routes;
use crate::serve::{Shutdown, write_line};
use crate::trial::{Bridge, Cancel, Settings};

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
    let mut request = read_request(file, &settings.routes).with_context(|| file.display().to_string())?;
    request.agent = request.agent.into_command(arguments.argv).map_err(rejected)?;
    let keeps_result = settings.output_dir.is_some();
    let bridge = Bridge::new(settings)?;
    let trial = bridge.admit_session(request).await;
    let trial = trial.map_err(|rejection| {
        rejected(bridge.models.routes.without_keys(Refused { cell_id: None, rejection }).rejection)
    })?;

    let shutdown = Shutdown::on_signals()?;
    let (console, shown) = attach()?;
    let raw_mode = RawMode::enter();
    let result = trial.run(Cancel::new(&shutdown.token), Some(console), || {}).await;
    let _ = tokio::time::timeout(Duration::from_secs(1), shown).await;
    drop(raw_mode);
    bridge.close(shutdown.patience(Duration::from_secs(20))).await;

    // On a terminal the line is only noise, if it is kept anyway.
    let stored = keeps_result && bridge.store.as_ref().is_some_and(|store| store.failure().is_none());
    if !(stored && io::stdout().is_terminal()) {
        write_line(&result).context(Failed)?;
    }
    let detail = result.outcome.failure().map(|(cause, detail)| format!(" ({cause}): {detail}")).unwrap_or_default();
    let cost = result.usage.map_or(Some(0.0), |usage| usage.cost_usd).map_or("unknown".into(), |usd| format!("${usd}"));
    log::info!("{}{detail}; cost {cost}", result.outcome.kind());
    Ok(shutdown.exit_code().unwrap_or(u8::from(!result.outcome.is_final() || stored != keeps_result).into()))
}

fn rejected(rejection: Rejection) -> anyhow::Error {
    anyhow!("the request is rejected: {}", rejection.detail).context(Failed)
}

/// The whole file is one request, so it may be pretty-printed.
fn read_request(path: &std::path::Path, routes: &Routes) -> Result<Request> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(MAX_LINE_BYTES as u64).read_to_end(&mut bytes)?;
    let json = without_bom(&bytes);
    let values = serde_json::Deserializer::from_slice(json).into_iter::<serde::de::IgnoredAny>();
    match (values.take(2).filter(Result::is_ok).count(), parse_line(json)) {
        (_, Line::Request(request)) => Ok(*request),
        (..=1, Line::Refused(refused)) => Err(rejected(routes.without_keys(refused).rejection)),
        _ => bail!("it must hold exactly one request; pick one with `head -n 1`"),
    }
}

/// Also returns a signal that everything the agent wrote has been shown.
fn attach() -> Result<(Console, tokio::sync::oneshot::Receiver<()>)> {
    let (screen, mut output) = mpsc::channel::<Bytes>(16);
    let (done, shown) = tokio::sync::oneshot::channel();
    // A redirected stdout is for the result line.
    let mut terminal: Box<dyn Write + Send> =
        if io::stdout().is_terminal() { Box::new(io::stdout()) } else { Box::new(io::stderr()) };
    std::thread::spawn(move || {
        while let Some(bytes) = output.blocking_recv() {
            let _ = terminal.write_all(&bytes).and_then(|()| terminal.flush());
        }
        let _ = done.send(());
    });

    let (sender, input) = mpsc::channel(16);
    let keyboard = sender.clone();
    std::thread::spawn(move || {
        let mut buffer = [0; 4096];
        while let Ok(count @ 1..) = io::stdin().read(&mut buffer) {
            let _ = keyboard.blocking_send(ToGuest::Keys(Bytes::copy_from_slice(&buffer[..count])));
        }
        let _ = keyboard.blocking_send(ToGuest::KeysEnded);
    });
    let mut resizes = signal(SignalKind::window_change())?;
    tokio::spawn(async move {
        while resizes.recv().await.is_some() && sender.send(ToGuest::Resize(size())).await.is_ok() {}
    });
    Ok((
        Console { attended: Attended { size: size(), input_is_piped: !io::stdin().is_terminal() }, screen, input },
        shown,
    ))
}

fn size() -> TerminalSize {
    let size = [stdin(), stdout(), stderr()].into_iter().find_map(|terminal| tcgetwinsize(terminal).ok());
    let size = size.filter(|size| size.ws_col > 0).map_or((24, 80), |size| (size.ws_row, size.ws_col));
    TerminalSize { rows: size.0, columns: size.1 }
}

/// Passes every key on, Ctrl-C too, until it is dropped.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> Option<Self> {
        let original = tcgetattr(stdin()).ok()?;
        let mut raw = original.clone();
        raw.make_raw();
        tcsetattr(stdin(), OptionalActions::Now, &raw).ok().map(|()| Self(original))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = tcsetattr(stdin(), OptionalActions::Drain, &self.0);
    }
}
