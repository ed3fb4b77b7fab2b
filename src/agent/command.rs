//! The `command` agent: a program of the image, on a terminal, with the relay as its only way to a model.

use std::time::Duration;

use bytes::Bytes;
use serde_json::json;
use tokio::sync::mpsc;

use super::actor::{Actor, Notes};
use super::profiles::{Blanks, PROFILES, PostRunStep};
use super::session::Session;
use crate::contract::CandidateCause::NonzeroExit;
use crate::contract::{OurFailure, SafePath, Stop};
use crate::evidence::Files;
use crate::frames::{Attended, CopyNewest, Halt, Launch, Program, Run, ToGuest};
use crate::model::relay;
use crate::sandbox::{Logs, Sandbox};

const POST_RUN_TIMEOUT: Duration = Duration::from_secs(30);

/// A user's terminal.
pub struct Console {
    pub attended: Attended,
    pub screen: mpsc::Sender<Bytes>,
    /// Keys and resizes.
    pub input: mpsc::Receiver<ToGuest>,
}

impl Session {
    /// The agent's own logs, and beside them the bridge's record of the run.
    pub fn files(&self, logs: Logs, agent: &str, argv: &[String], notes: &Notes) -> Files {
        let run =
            json!({"agent": agent, "argv": argv, "exit_status": notes.exit_status, "logs_complete": !logs.incomplete});
        let (terminal, mut files) = logs.into_parts();
        let path = |name: &str| SafePath::new(format!("exec/{}/{name}", self.0));
        if let Ok(path) = path(&format!("{agent}.txt")).or_else(|_| path("terminal.txt")) {
            files.insert(path, terminal);
        }
        if let Ok(path) = path("session.json") {
            files.insert(path, run.to_string().into_bytes());
        }
        files
    }
}

pub async fn run(actor: &Actor<'_>, argv: &[String], notes: &mut Notes, console: Option<Console>) -> Result<(), Stop> {
    let Actor { request, model, sandbox, session, .. } = *actor;
    let blanks = Blanks::new(request, session);
    let files = PROFILES.iter().flat_map(|profile| profile.files);
    let launch = Launch {
        argv: argv.to_vec(),
        directories: vec![session.directory()],
        files: files.map(|(path, content)| (blanks.fill(path), blanks.fill(content))).collect(),
        attended: console.as_ref().map(|console| console.attended),
    };
    let connections = sandbox.listen(relay::connection_bytes(model));
    let status = tokio::select! {
        biased;
        stop = relay::serve(model, connections) => return Err(stop),
        status = sandbox.ask(launch) => status?,
        never = connect(console, sandbox) => match never {},
    };
    let status = status.map_err(|why| {
        let program = &argv[0];
        OurFailure::ContainerStart(format!(
            "agent.argv: {program:?} cannot run ({why}); pass an --image that has it installed, or --tools"
        ))
    })?;
    notes.exit_status = Some(status);
    if status != 0 {
        return Err(NonzeroExit.because(format!("the agent exited with status {status}")));
    }
    // It succeeded all the same.
    notes.oom_kills_known = u64::MAX;
    Ok(())
}

/// Joins the user's terminal to the agent's.
async fn connect(console: Option<Console>, sandbox: &Sandbox) -> std::convert::Infallible {
    if let Some(mut console) = console {
        sandbox.show_terminal_on(console.screen);
        while let Some(message) = console.input.recv().await {
            sandbox.tell(&message).await;
        }
    }
    std::future::pending().await
}

/// The profiles' post-run steps. They add logs, so none of them can fail a trial.
pub async fn collect_logs(actor: &Actor<'_>) {
    let Actor { request, sandbox, session, .. } = *actor;
    let blanks = Blanks::new(request, session);
    let _ = sandbox.ask(Halt).await;
    for step in PROFILES.iter().filter_map(|profile| profile.afterwards.as_ref()) {
        match *step {
            PostRunStep::CopyNewest { directory, prefix, suffixes, to } => {
                let suffixes = suffixes.iter().map(|suffix| suffix.to_string()).collect();
                let to = blanks.fill(to);
                let _ =
                    sandbox.ask(CopyNewest { directory: directory.into(), prefix: prefix.into(), suffixes, to }).await;
            }
            PostRunStep::Run(script) => {
                let _ = sandbox.ask(Run::new(Program::Script(blanks.fill(script)), POST_RUN_TIMEOUT, 0)).await;
            }
        }
    }
}
