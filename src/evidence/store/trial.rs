//! One trial's directory. A trial is stored once its `trial-result.json` exists. Everything here blocks.

use std::fs::{self, File};
use std::io::{self, BufReader};
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::disk::{length, read_json, unless_missing, write_atomically, write_copy};
use super::journal::{Cell, Fingerprint, Journaled};
use crate::contract::InfrastructureCause::Enforcement;
use crate::contract::{AgentKind, Outcome, Ref, Request, TrialResult};
use crate::evidence::call::Answer;
use crate::evidence::trajectory::stop_cause;
use crate::evidence::viewer;

/// For the viewer. The output directory has one too.
pub const SUMMARY: &str = "result.json";
const RESULT_LINE: &str = "trial-result.json";
const CELL: &str = "cell.json";
const JOURNAL: &str = "turns.jsonl";
/// Artifacts, and where Harbor's viewer looks for them.
const VIEWER_COPIES: [(&str, &str); 3] = [
    ("transcript.json", "agent/trajectory.json"),
    ("verifier/output.txt", "verifier/test-stdout.txt"),
    ("reward.json", "verifier/reward.json"),
];

pub struct TrialDirectory(pub PathBuf);

/// What a trial's directory holds for a request.
pub enum Holding {
    /// No verdict, so the trial has to run.
    Nothing,
    Verdict(Box<TrialResult>),
    /// The trial's own copy is lost or damaged, and this attempt has it.
    InAttempt(PathBuf, Box<TrialResult>),
    /// The verdict of a request that differs only in its verifier.
    GradedOtherwise,
    /// The verdict of another request.
    Foreign,
    /// A verdict of which nothing says what request it is of.
    Unattributed,
    Unreadable(io::Error),
}

/// What the attempts since the last verdict leave to a new one.
pub enum Earlier {
    Nothing,
    /// Calls were made that cannot be used again.
    Discarded,
    Usable(Box<Journaled>),
}

impl TrialDirectory {
    pub fn stored(&self, request: &Request, fingerprint: &Fingerprint) -> Holding {
        let failure = match read_json::<TrialResult>(&self.0.join(RESULT_LINE)) {
            Ok(Some(result)) if !result.outcome.is_final() => return Holding::Nothing,
            Ok(Some(result)) => match self.cell() {
                Some(cell) if !cell.resumable => return Holding::Nothing,
                Some(cell) if cell.fingerprint == *fingerprint => return Holding::Verdict(Box::new(result)),
                Some(cell) if cell.fingerprint.is_same_for_the_agent(fingerprint) => return Holding::GradedOtherwise,
                Some(_) => return Holding::Foreign,
                None => Holding::Unattributed,
            },
            // The summary goes before the line and comes after it, so somebody removed the line to run the trial again.
            Ok(None) if self.0.join(SUMMARY).exists() => return Holding::Nothing,
            Ok(None) => Holding::Nothing,
            Err(error) => Holding::Unreadable(error),
        };
        self.verdict_of_last_attempt(request, fingerprint).unwrap_or(failure)
    }

    fn cell(&self) -> Option<Cell> {
        read_json(&self.0.join(CELL)).ok().flatten()
    }

    fn verdict_of_last_attempt(&self, request: &Request, fingerprint: &Fingerprint) -> Option<Holding> {
        let attempt = self.served_attempts(request).next()?;
        let result = attempt.result.filter(|result| result.outcome.is_final())?;
        let is_ours = attempt.journaled.cell?.fingerprint == *fingerprint;
        is_ours.then(|| Holding::InAttempt(attempt.directory, Box::new(result)))
    }

    pub fn earlier(&self, request: &Request, fingerprint: &Fingerprint) -> Earlier {
        for EarlierAttempt { journaled, result, .. } in self.served_attempts(request) {
            if result.is_some_and(|result| result.outcome.is_final()) {
                break;
            }
            if !journaled.has_a_call_of_its_own() {
                continue;
            }
            let is_same_request = match journaled.cell.clone().or_else(|| self.cell()) {
                Some(cell) if !cell.fingerprint.is_same_for_the_agent(fingerprint) => false,
                _ => journaled.cell.is_some() || has_same_task_and_model(&journaled, request),
            };
            // An installed agent's state is its own, so there is no point to go on from but its end.
            let is_installed = matches!(request.agent.kind, AgentKind::Command { .. });
            let can_go_on = request.rules.continues && (!is_installed || journaled.ending.is_some());
            return if is_same_request && can_go_on {
                Earlier::Usable(Box::new(journaled))
            } else {
                Earlier::Discarded
            };
        }
        Earlier::Nothing
    }

    /// The latest first, without the sessions of `exec`.
    fn served_attempts(&self, request: &Request) -> impl Iterator<Item = EarlierAttempt> {
        let attempts = self.attempts().into_iter().rev();
        let read = attempts.map(|(_, directory)| EarlierAttempt::read(directory, request));
        read.filter(|attempt| attempt.journaled.cell.as_ref().is_none_or(|cell| cell.resumable))
    }

    /// The latest first.
    pub fn results(&self) -> impl Iterator<Item = io::Result<TrialResult>> + use<> {
        let attempts = self.attempts().into_iter().rev();
        attempts.filter_map(|(_, attempt)| read_json(&attempt.join(RESULT_LINE)).transpose())
    }

    fn attempts(&self) -> Vec<(u64, PathBuf)> {
        let mut attempts = Vec::new();
        for entry in fs::read_dir(self.0.join("attempts")).into_iter().flatten().flatten() {
            if let Ok(number) = entry.file_name().to_string_lossy().parse() {
                attempts.push((number, entry.path()));
            }
        }
        attempts.sort();
        attempts
    }

    /// The new attempt's directory, and its journal.
    pub fn add_attempt(&self) -> io::Result<(PathBuf, File)> {
        let number = self.attempts().last().map_or(1, |(number, _)| number + 1);
        let directory = self.0.join(format!("attempts/{number}"));
        fs::create_dir_all(&directory)?;
        let journal = File::create(directory.join(JOURNAL))?;
        Ok((directory, journal))
    }

    /// Stores an attempt's result. Returns whether that is now the trial's too, as a session of `exec` may not be.
    pub fn store(&self, attempt: &Path, cell: &Cell, result: &TrialResult) -> io::Result<bool> {
        let replaces = cell.resumable || !self.has_served_verdict();
        if replaces {
            for name in [SUMMARY, RESULT_LINE].into_iter().chain(VIEWER_COPIES.map(|(_, path)| path)) {
                unless_missing(fs::remove_file(self.0.join(name)))?;
            }
            unless_missing(fs::remove_dir_all(self.0.join("artifacts")))?;
        }
        // This goes first, since a resume can make all the rest from it.
        write_atomically(&attempt.join(RESULT_LINE), result)?;
        if replaces {
            self.adopt(attempt, cell, result)?;
        }
        Ok(replaces)
    }

    /// In doubt it has.
    fn has_served_verdict(&self) -> bool {
        match read_json::<TrialResult>(&self.0.join(RESULT_LINE)) {
            Ok(Some(result)) => result.outcome.is_final() && self.cell().is_none_or(|cell| cell.resumable),
            Ok(None) => false,
            Err(_) => true,
        }
    }

    /// Makes an attempt's result line the trial's.
    pub fn adopt(&self, attempt: &Path, cell: &Cell, result: &TrialResult) -> io::Result<()> {
        let line = self.0.join(RESULT_LINE);
        write_atomically(&self.0.join(CELL), cell)?;
        // Where there is a damaged line, or the file system has no hard links, a copy takes its place.
        fs::hard_link(attempt.join(RESULT_LINE), &line).or_else(|_| write_atomically(&line, result))?;
        File::open(&self.0)?.sync_all()
    }

    /// Writes the files that follow from the result line, as far as they are not there in full. The summary is last.
    pub fn unpack(&self, request: &Request, result: &TrialResult, agent: &str, started: Timestamp) -> io::Result<()> {
        let mut files: Vec<_> =
            result.artifacts.iter().map(|(path, text)| (format!("artifacts/{path}"), text)).collect();
        for (artifact, path) in VIEWER_COPIES {
            files.extend(result.artifacts.get(artifact).map(|text| (path.to_owned(), text)));
        }
        for (path, content) in files {
            let path = self.0.join(path);
            if length(&path) != Some(content.len() as u64) {
                write_copy(&path, content.as_bytes())?;
            }
        }
        let summary = self.0.join(SUMMARY);
        if let Ok(Some(IgnoredAny)) = read_json(&summary) {
            return Ok(());
        }
        write_copy(&summary, viewer::trial(request, result, agent, &self.0, started).to_string().as_bytes())
    }
}

/// As far as it can be read.
struct EarlierAttempt {
    directory: PathBuf,
    journaled: Journaled,
    result: Option<TrialResult>,
}

impl EarlierAttempt {
    fn read(directory: PathBuf, request: &Request) -> Self {
        let journal = File::open(directory.join(JOURNAL)).map(BufReader::new);
        let mut journaled = journal.and_then(Journaled::read).unwrap_or_default();
        let result = read_json(&directory.join(RESULT_LINE)).ok().flatten();
        if let (None, Some(result)) = (&journaled.cell, &result) {
            journaled.cell = first_release_cell(result, request);
        }
        if result.as_ref().is_some_and(blames_the_provider) {
            journaled.ending = None;
        }
        Self { directory, journaled, result }
    }
}

/// Then the agent may have ended only because it was let down.
fn blames_the_provider(result: &TrialResult) -> bool {
    let is_enforcement = matches!(result.outcome, Outcome::InfrastructureFailure { cause: Enforcement, .. });
    is_enforcement && !matches!(stop_cause(&result.outcome).as_deref(), Some("sandbox_failure" | "verifier_failure"))
}

/// The first release's journals do not say what they are of, but its results hold all that its fingerprint did.
fn first_release_cell(result: &TrialResult, request: &Request) -> Option<Cell> {
    let document = |name: &str| serde_json::from_str::<Value>(result.artifacts.get(name)?).ok();
    let configuration = document("configuration.json")?;
    let route = &configuration["route"];
    let asked = json!({
        "package_digest": configuration["package_digest"],
        "route": {"endpoint": route["endpoint"], "model": route["model"], "provider": route["provider"]},
        "limits": configuration["limits"],
        "network_policy": configuration["network_policy"],
        "agent": configuration["agent"],
    });
    // Only a candidate's result names its exchange.
    let exchange = document("manifest.json").map_or(json!(request.exchange), |manifest| manifest["exchange"].clone());
    let image = &configuration["identity"]["bridge_image_digest"];
    let parts = json!([asked, exchange, image, document("result.json")?["replayed"]]);
    let fingerprint = Fingerprint { whole: Ref::of(parts.to_string()), without_verifier: None };
    Some(Cell { fingerprint, resumable: true })
}

/// All that can be compared of a `repository` trial that the first release was running when it was killed.
fn has_same_task_and_model(journaled: &Journaled, request: &Request) -> bool {
    let AgentKind::Repository(options) = &request.agent.kind else { return false };
    let ([system, task], Some(call)) = (&journaled.progress.opening[..], journaled.calls.first()) else { return false };
    let Answer::Http { body, .. } = &call.answer else { return false };

    let was_possible_then = request.agent.later_options().is_empty() && !request.environment.in_place();
    let has_same_prompt = options.system_prompt.as_deref().is_none_or(|prompt| system.text() == prompt);
    let has_same_model = serde_json::from_str::<Value>(body).is_ok_and(|body| body["model"] == request.route.model);
    was_possible_then && has_same_prompt && has_same_model && task.text() == request.agent.task_text(&request.package)
}
