//! The `command` agent: a program of the image, on a terminal, with the relay as its only way to a model.

use std::time::Duration;

use bytes::Bytes;
use serde_json::json;
use tokio::sync::mpsc;

use super::profiles::{PROFILES, Step, fill_in};
use super::{Actor, Notes};
use crate::contract::CandidateCause::NonzeroExit;
use crate::contract::{OurFailure, SafePath, Stop};
use crate::evidence::Files;
use crate::frames::{Attended, CopyNewest, Halt, LOGS, Launch, Program, Run, ToGuest};
use crate::model::relay;
use crate::sandbox::Logs;

const POST_RUN_TIMEOUT: Duration = Duration::from_secs(30);

/// The name of one run's log directory.
pub struct Session(pub String);

/// A user's terminal.
pub struct Console {
    pub attended: Attended,
    pub screen: mpsc::Sender<Bytes>,
    /// Keys and resizes.
    pub input: mpsc::Receiver<ToGuest>,
}

impl Session {
    pub fn now() -> Self {
        let time = jiff::Timestamp::now().strftime("%Y-%m-%d_%H-%M-%S");
        Self(format!("{time}-{:06x}", fastrand::u32(..1 << 24)))
    }

    /// For replayed results, which hold no clock reading or random name.
    pub fn fixed() -> Self {
        Self("1970-01-01_00-00-00-000000".into())
    }

    pub(super) fn directory(&self) -> String {
        format!("{LOGS}/exec/{}", self.0)
    }

    /// The agent's own logs, and beside them the bridge's record of the run.
    pub fn files(&self, logs: Logs, agent: &str, argv: &[String], notes: &Notes) -> Files {
        let run =
            json!({"agent": agent, "argv": argv, "exit_status": notes.exit_status, "logs_complete": !logs.incomplete});
        let (terminal, mut files) = logs.into_parts();
        let path = |name: &str| SafePath::new(format!("exec/{}/{name}", self.0)).ok();
        let recording = path(&format!("{agent}.txt")).or_else(|| path("terminal.txt"));
        files.extend(recording.zip(Some(terminal)));
        files.extend(path("session.json").zip(Some(run.to_string().into_bytes())));
        files
    }
}

pub async fn run(agent: &Actor<'_>, argv: &[String], notes: &mut Notes, console: Option<Console>) -> Result<(), Stop> {
    let Actor { model, sandbox, session, .. } = *agent;
    let fill = |template| fill_in(template, session, &model.route.model);
    let files = PROFILES.iter().flat_map(|profile| profile.files).map(|(path, content)| (fill(path), fill(content)));
    let launch = Launch {
        argv: argv.to_vec(),
        directories: vec![session.directory()],
        files: files.collect(),
        attended: console.as_ref().map(|console| console.attended),
    };
    let connections = sandbox.listen(relay::connection_bytes(model));
    let attend = async {
        if let Some(mut console) = console {
            sandbox.show_terminal_on(console.screen);
            while let Some(message) = console.input.recv().await {
                sandbox.tell(&message).await;
            }
        }
        std::future::pending().await
    };
    let status = tokio::select! {
        biased;
        stop = relay::serve(model, connections) => return Err(stop),
        status = sandbox.ask(launch) => status?,
        () = attend => return Ok(()),
    };
    let cannot_run =
        |why| format!("agent.argv: {:?} cannot run ({why}); pass an --image that has it installed", argv[0]);
    let status = status.map_err(|why| Stop::Ours(OurFailure::ContainerStart(cannot_run(why))))?;
    notes.exit_status = Some(status);
    if status != 0 {
        return Err(NonzeroExit.because(format!("the agent exited with status {status}")));
    }
    // It succeeded all the same.
    notes.oom_kills_known = u64::MAX;
    Ok(())
}

/// The profiles' post-run steps. They add logs, so none of them can fail a trial.
pub async fn collect(agent: &Actor<'_>) {
    let Actor { model, sandbox, session, .. } = *agent;
    let fill = |template| fill_in(template, session, &model.route.model);
    let _ = sandbox.ask(Halt).await;
    for step in PROFILES.iter().filter_map(|profile| profile.afterwards.as_ref()) {
        match *step {
            Step::CopyNewest { directory, prefix, suffixes, to } => {
                let suffixes = suffixes.iter().map(|suffix| suffix.to_string()).collect();
                let request = CopyNewest { directory: directory.into(), prefix: prefix.into(), suffixes, to: fill(to) };
                let _ = sandbox.ask(request).await;
            }
            Step::Run(script) => {
                let program = Program::Script(fill(script));
                let _ = sandbox.ask(Run::new(program, POST_RUN_TIMEOUT, 0)).await;
            }
        }
    }
}
