//! Reads an output directory without its lock. A file there is whole, absent or, if it is derived, can be passed over.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Deserialize;

use super::cell::{CellEnding, Cost, Patches, Study};
use super::line::{Line, Outcome, Rewards};
use crate::contract::CellId;
use crate::evidence::{FormatMarker, Totals};

/// A trial's `cell.json`.
#[derive(Deserialize)]
struct Stored {
    resumable: bool,
}

/// A trial's `result.json`, which is written for the viewer. It is small, while a result line can have megabytes.
#[derive(Deserialize)]
struct Digest {
    agent_result: AgentResult,
    verifier_result: Option<VerifierResult>,
}

#[derive(Deserialize)]
struct AgentResult {
    metadata: Metadata,
}

#[derive(Deserialize)]
struct Metadata {
    outcome: Outcome,
}

#[derive(Deserialize)]
struct VerifierResult {
    rewards: Rewards,
}

pub fn read(root: &Path, patches: Patches) -> Result<Study> {
    check_format(root)?;
    let mut study = Study::default();
    for entry in fs::read_dir(root)? {
        let trial = entry?.path();
        let Some(cell) = trial.file_name().and_then(|name| cell_named(name.to_str()?)) else { continue };
        if is_from_exec(&trial) {
            continue;
        }
        let ending = ending_of(&trial, patches).with_context(|| format!("{}/trial-result.json", cell.trial_name()))?;
        study.record(&cell, ending);
    }
    // Read last, so that it has every call of every result above.
    for (name, spend) in Totals::read(root)?.trials {
        let cell = cell_named(&name).with_context(|| format!("ledger.jsonl: {name:?} is not a trial's name"))?;
        study.arm_of(&cell).cost += Cost::from(spend);
    }
    Ok(study)
}

fn check_format(root: &Path) -> Result<()> {
    let marker = fs::read(root.join(FormatMarker::FILE))
        .context("it has no pier-bridge.json; pass the --output-dir of a run, or a file of results")?;
    // It is empty while the first run starts.
    if marker.is_empty() {
        return Ok(());
    }
    FormatMarker::check(&marker)
}

/// A session at the keyboard is no trial of the study.
fn is_from_exec(trial: &Path) -> bool {
    read_json(&trial.join("cell.json")).is_some_and(|stored: Stored| !stored.resumable)
}

fn ending_of(trial: &Path, patches: Patches) -> Result<CellEnding> {
    if patches == Patches::Skip
        && let Some(digest) = read_json::<Digest>(&trial.join("result.json"))
    {
        let reward = digest.verifier_result.map(|verifier| verifier.rewards.reward);
        return Ok(digest.agent_result.metadata.outcome.ending(reward, String::new()));
    }
    match fs::read(trial.join("trial-result.json")) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(CellEnding::Unfinished),
        bytes => serde_json::from_slice::<Line>(&bytes?)?.ending(patches),
    }
}

fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

/// The inverse of `CellId::trial_name`. An arm never starts with `-`, so the odd one of a run is its last.
fn cell_named(trial_name: &str) -> Option<CellId> {
    let parts: Vec<String> = trial_name.split("--").map(|part| part.replace('-', ":")).collect();
    CellId::try_from(parts.join("-")).ok().filter(|cell| cell.trial_name() == trial_name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trial_name_leads_back_to_its_cell() {
        for id in ["a:b:w0", "a-b:c:w1", "a:b-c:w1", "a-:b--:w20", "django__django-11099:repository-x.5:w007"] {
            let cell = CellId::try_from(id.to_owned()).expect("a cell");
            assert_eq!(cell_named(&cell.trial_name()), Some(cell));
        }
        for name in ["ledger.jsonl", "pier-bridge.json", "a:b:w0", "a-b", "a-b-c-w0"] {
            assert_eq!(cell_named(name), None);
        }
    }
}
