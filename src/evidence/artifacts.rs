//! Turns all that a trial produced into a result that keeps to the artifact limits.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::cut::Cut::{Items, Text};
use super::cut::{MARK_BYTES, json_to_fit, text_to_fit};
use super::{Trajectory, atif};
use crate::contract::{
    Artifacts, Effective, Exchange, MAX_AGGREGATE_BYTES, MAX_ARTIFACT_BYTES, MAX_ARTIFACTS, Outcome, Ref, Request,
    SafePath, Stop, TrialResult, cut_mark,
};
use crate::tree::{RESERVED_BYTES, Submission};

pub type Files = BTreeMap<SafePath, Vec<u8>>;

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
    pub trajectory: Trajectory,
    pub configuration: Value,
    /// The members of `result.json` that do not follow from the outcome.
    pub facts: serde_json::Map<String, Value>,
}

pub fn assemble(request: &Request, report: &Report) -> TrialResult {
    let baseline = &request.package.repository;
    let unread = Submission::default();
    let submission = report.submission.as_ref().unwrap_or(&unread);
    let patch = submission.patch(baseline);
    let patch_fits = patch.len() <= MAX_ARTIFACT_BYTES;
    let candidate = match &report.stop {
        None => submission.to_candidate(baseline, &patch, request.rules.returns_every_file, report.output.as_deref()),
        Some(stop) => Err(stop.clone()),
    };
    let (outcome, artifacts) = candidate.unwrap_or_else(|stop| {
        let work_so_far =
            (patch_fits && report.submission.is_some()).then(|| (known("stopped/candidate.patch"), patch));
        (stop.into_outcome(), work_so_far.into_iter().collect())
    });
    let mut bundle = Bundle { bytes: artifacts.values().map(String::len).sum(), artifacts };

    // Each document leaves the later ones their share of the reserve.
    let share = RESERVED_BYTES / 4;
    let configuration = json_to_fit(report.configuration.clone(), bundle.room(3 * share), "cut", &[Text("agent")]);
    bundle.add(known("configuration.json"), configuration);
    bundle.add(known("trajectory.json"), report.trajectory.to_json(&outcome, bundle.room(2 * share)));
    let session = report.session.as_ref().map(|session| format!("/{session}")).unwrap_or_default();
    let session_id = request.cell.trial_name() + &session;
    let transcript = atif::transcript(&report.trajectory, &session_id, &report.agent_name, &request.route.model);
    let transcript = json_to_fit(transcript, bundle.room(share), "notes", &[Text("steps"), Items("steps", 1)]);
    bundle.add(known("transcript.json"), transcript);

    let usage = report.trajectory.usage();
    let mut result = json!({
        "exit_status": outcome.failure().map_or("Submitted".into(), |(cause, _)| cause),
        "summary": null,
        "requests": usage.map_or(0, |usage| usage.requests),
    });
    if let Outcome::Candidate { tree_digest, baseline_tree_digest, .. } = &outcome {
        result["baseline_tree_digest"] = json!(baseline_tree_digest);
        result["tree_digest"] = json!(tree_digest);
    }
    for (name, fact) in json!(report.trajectory.facts()).as_object().into_iter().flatten() {
        result[name] = fact.clone();
    }
    report.facts.iter().for_each(|(name, fact)| result[name] = fact.clone());
    let files = [("rejected_worktree", &report.rejected), ("logs", &report.logs)];
    let omitted = usize::from(!patch_fits) + bundle.add_files(files, MAX_ARTIFACTS - 1, result.to_string().len() + 100);
    if omitted > 0 {
        result["files_omitted"] = omitted.into();
    }
    bundle.add(
        known("result.json"),
        json_to_fit(result, bundle.room(0), "cut", &[Items("left_out", 0), Text("summary")]),
    );

    let mut artifacts = bundle.artifacts;
    if let (Some(exchange), Outcome::Candidate { .. }) = (&request.exchange, &outcome) {
        artifacts.insert(known("manifest.json"), manifest(exchange, &artifacts));
    }
    TrialResult { cell_id: request.cell.clone(), outcome, usage, effective: report.effective.clone(), artifacts }
}

struct Bundle {
    artifacts: Artifacts,
    bytes: usize,
}

impl Bundle {
    /// The most that one more artifact may have, if `reserved` bytes are to stay free.
    fn room(&self, reserved: usize) -> usize {
        MAX_AGGREGATE_BYTES.saturating_sub(self.bytes + reserved).min(MAX_ARTIFACT_BYTES)
    }

    fn add(&mut self, path: SafePath, content: String) {
        self.bytes += content.len();
        self.artifacts.insert(path, content);
    }

    /// Shares out what room is left, and returns how many files got none.
    fn add_files(&mut self, groups: [(&str, &Files); 2], max_count: usize, reserved: usize) -> usize {
        let files = groups.into_iter().flat_map(|(group, files)| files.iter().map(move |file| (group, file)));
        let mut files: Vec<_> = files.collect();
        let total = files.len();
        // The terminal recording and the agents' own session files lie near the top.
        files.sort_by_key(|(_, (path, _))| path.matches('/').count());
        files.truncate(max_count.saturating_sub(self.artifacts.len()));
        files.sort_by_key(|(_, (_, content))| content.len());
        let before = self.artifacts.len();
        for (index, (group, (path, content))) in files.iter().enumerate() {
            let fair = MAX_AGGREGATE_BYTES.saturating_sub(self.bytes + reserved) / (files.len() - index);
            if let Some((suffix, text)) = encode_to_fit(content, fair.min(MAX_ARTIFACT_BYTES))
                && let Ok(path) = SafePath::new(format!("{group}/{path}{suffix}"))
            {
                self.add(path, text);
            }
        }
        total - (self.artifacts.len() - before)
    }
}

/// The suffix for the file's name, and its content.
fn encode_to_fit(content: &[u8], room: usize) -> Option<(&'static str, String)> {
    match str::from_utf8(content) {
        Ok(text) if text.len() <= room => Some(("", text.to_owned())),
        _ if room < 2 * MARK_BYTES => None,
        Ok(text) => Some(("", text_to_fit(text, room))),
        Err(_) => {
            let fitting = room / 4 * 3;
            if content.len() <= fitting {
                return Some((".base64", BASE64_STANDARD.encode(content)));
            }
            let head = &content[..fitting - MARK_BYTES];
            let mark = cut_mark((content.len() - head.len()) as u64);
            Some((".base64", BASE64_STANDARD.encode([head, mark.as_bytes()].concat())))
        }
    }
}

fn manifest(exchange: &Exchange, artifacts: &Artifacts) -> String {
    let kind = |path: &str| match path {
        "candidate.patch" => Some("patch"),
        "tree-digest.txt" => Some("tree_digest"),
        "result.json" => Some("result"),
        "configuration.json" => Some("configuration"),
        "trajectory.json" => Some("raw_trajectory"),
        "transcript.json" => Some("transcript"),
        _ => (path == "candidate-index.json" || path.starts_with("candidate_files/")).then_some("candidate"),
    };
    let listed: Vec<_> = artifacts.iter().filter_map(|(path, content)| Some((path, kind(path)?, content))).collect();
    let entry = |(path, kind, content): &(_, _, &String)| json!({"path": path, "kind": kind, "size_bytes": content.len(), "checksum": Ref::of(content), "utf8": true});
    json!({
        "schema_version": "assay-pier-artifact-manifest/0.2.0",
        "exchange": exchange,
        "entries": listed.iter().map(entry).collect::<Vec<_>>(),
        "aggregate_bytes": listed.iter().map(|(_, _, content)| content.len()).sum::<usize>(),
    })
    .to_string()
}

fn known(path: &'static str) -> SafePath {
    SafePath::new(path).expect("a constant")
}
