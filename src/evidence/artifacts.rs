//! Turns all that a trial produced into a result that keeps to the artifact limits.

use serde_json::{Value, json};

use super::atif;
use super::bundle::{Bundle, Files};
use super::cut::Cut::{Items, Text};
use super::cut::json_to_fit;
use super::facts::{Facts, ResultDocument, Rewards, reason};
use super::trajectory::Trajectory;
use crate::contract::{
    Artifacts, Effective, Exchange, MAX_ARTIFACTS, Outcome, Ref, Request, SafePath, Stop, TrialResult,
};
use crate::tree::{Candidate, RESERVED_BYTES, Submission};

/// Each of the four JSON documents leaves this much for each that comes after it.
const DOCUMENT_BYTES: usize = RESERVED_BYTES / 4;

/// All that is known of a trial when its sandbox is gone.
#[derive(Default)]
pub struct Report {
    /// `None` if the agent submitted and nothing was wrong.
    pub stop: Option<Stop>,
    pub effective: Effective,
    pub agent_name: String,
    /// `None` if the working copy could not be read at all.
    pub submission: Option<Submission>,
    /// The `completion` agent's answer.
    pub output: Option<String>,
    pub rejected: Files,
    /// The name of a command agent's log directory.
    pub session: Option<String>,
    /// By their path under `/logs/agent`.
    pub logs: Files,
    pub rewards: Option<Rewards>,
    pub verifier_files: Files,
    pub trajectory: Trajectory,
    pub configuration: Value,
    pub facts: Facts,
}

/// The outcome, with the artifacts that state the agent's work.
struct Conclusion {
    outcome: Outcome,
    reason: Option<String>,
    artifacts: Artifacts,
    files_omitted: usize,
}

pub fn assemble(request: &Request, report: &Report) -> TrialResult {
    let Conclusion { outcome, reason, artifacts, files_omitted } = conclude(request, report);
    let mut bundle = Bundle::new(artifacts);
    if let Some(rewards) = report.rewards.as_ref().filter(|_| outcome.is_final()) {
        bundle.add(known("reward.json"), json!(rewards).to_string());
    }
    add_documents(&mut bundle, request, report, &outcome);

    let usage = report.trajectory.usage();
    let (baseline_tree_digest, tree_digest) = match &outcome {
        Outcome::Candidate { baseline_tree_digest, tree_digest, .. } => (Some(baseline_tree_digest), Some(tree_digest)),
        _ => (None, None),
    };
    let mut result = ResultDocument {
        exit_status: outcome.failure().map_or("Submitted".into(), |(cause, _)| cause),
        reason,
        requests: usage.map_or(0, |usage| usage.requests),
        baseline_tree_digest,
        tree_digest,
        session: report.session.as_deref(),
        facts: &report.facts,
        of_trajectory: report.trajectory.facts(),
        files_omitted,
    };
    let files = [("verifier", &report.verifier_files), ("rejected_worktree", &report.rejected), ("logs", &report.logs)];
    let result_bytes = json!(result).to_string().len() + r#","files_omitted":1000000"#.len();
    result.files_omitted += bundle.add_files(&files, MAX_ARTIFACTS - 1, result_bytes);
    let cuts = [Items("left_out", 0), Text("submissions"), Text("summary"), Items("submissions", 0)];
    bundle.add(known("result.json"), json_to_fit(json!(result), bundle.room(0), "cut", &cuts));

    let mut artifacts = bundle.artifacts;
    if let (Some(exchange), Outcome::Candidate { .. }) = (&request.exchange, &outcome) {
        artifacts.insert(known("manifest.json"), manifest(exchange, &artifacts));
    }
    TrialResult { cell_id: request.cell.clone(), outcome, usage, effective: report.effective.clone(), artifacts }
}

/// A submission can still fail here, if its artifacts do not fit.
fn conclude(request: &Request, report: &Report) -> Conclusion {
    let unread = Submission::default();
    let submission = report.submission.as_ref().unwrap_or(&unread);
    let candidate = match &report.stop {
        None => submission.candidate(request, report.output.as_deref()),
        Some(stop) => Err(stop.clone()),
    };
    let stop = match candidate {
        Ok(Candidate { outcome, artifacts, files_omitted }) => {
            return Conclusion { outcome, reason: None, artifacts, files_omitted };
        }
        Err(stop) => stop,
    };
    let mut artifacts = Artifacts::new();
    let patch = submission.fitting_patch();
    if let Some(patch) = patch.filter(|_| report.submission.is_some()) {
        artifacts.insert(known("stopped/candidate.patch"), patch.to_owned());
    }
    Conclusion { reason: reason(&stop), outcome: stop.into_outcome(), artifacts, files_omitted: patch.is_none().into() }
}

fn add_documents(bundle: &mut Bundle, request: &Request, report: &Report, outcome: &Outcome) {
    let cuts = [Text("agent"), Text("environment")];
    let configuration = json_to_fit(report.configuration.clone(), bundle.room(3 * DOCUMENT_BYTES), "cut", &cuts);
    bundle.add(known("configuration.json"), configuration);

    bundle.add(known("trajectory.json"), report.trajectory.to_json(outcome, bundle.room(2 * DOCUMENT_BYTES)));

    let mut session_id = request.cell.trial_name();
    if let Some(session) = &report.session {
        session_id = format!("{session_id}/{session}");
    }
    let transcript = atif::transcript(&report.trajectory, &session_id, &report.agent_name, request.model_name());
    let cuts = [Text("steps"), Items("steps", 1)];
    bundle.add(known("transcript.json"), json_to_fit(transcript, bundle.room(DOCUMENT_BYTES), "notes", &cuts));
}

fn manifest(exchange: &Exchange, artifacts: &Artifacts) -> String {
    let mut entries = Vec::new();
    let mut aggregate_bytes = 0;
    for (path, content) in artifacts {
        let Some(kind) = manifest_kind(path) else { continue };
        let (size, checksum) = (content.len(), Ref::of(content));
        entries.push(json!({"path": path, "kind": kind, "size_bytes": size, "checksum": checksum, "utf8": true}));
        aggregate_bytes += size;
    }
    json!({
        "schema_version": "assay-pier-artifact-manifest/0.2.0",
        "exchange": exchange,
        "entries": entries,
        "aggregate_bytes": aggregate_bytes,
    })
    .to_string()
}

fn manifest_kind(path: &str) -> Option<&'static str> {
    match path {
        "candidate.patch" => Some("patch"),
        "tree-digest.txt" => Some("tree_digest"),
        "result.json" => Some("result"),
        "configuration.json" => Some("configuration"),
        "trajectory.json" => Some("raw_trajectory"),
        "transcript.json" => Some("transcript"),
        "candidate-index.json" => Some("candidate"),
        _ => path.starts_with("candidate_files/").then_some("candidate"),
    }
}

fn known(path: &'static str) -> SafePath {
    SafePath::new(path).expect("a constant")
}
