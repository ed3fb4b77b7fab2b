//! The parts of a result line that a report reads. The rest, nearly all of its bytes, is passed over.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::cell::{CellEnding, Patches, Verdict};

/// A `detail` that starts with one of these goes on with the reason's code. `result.json` has that code too, but not in
/// the first release's results, nor in the small file that a directory is read from.
const REASON_PREFIXES: [&str; 2] = ["agent loop stopped: ", "agent stopped without submitting: "];

#[derive(Deserialize)]
pub struct Line<'a> {
    /// A rejection's can be absent, or anything at all.
    pub cell_id: Option<String>,
    pub outcome: Outcome,
    pub usage: Option<Usage>,
    #[serde(default, borrow)]
    pub artifacts: Artifacts<'a>,
}

#[derive(Deserialize, Hash)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Outcome {
    Candidate { patch_ref: String },
    CandidateFailure(Failure),
    InfrastructureFailure(Failure),
    Rejected(Failure),
}

#[derive(Deserialize, Hash)]
pub struct Failure {
    cause: String,
    detail: String,
}

#[derive(Deserialize)]
pub struct Usage {
    pub cost_usd: Option<f64>,
}

#[derive(Default, Deserialize)]
pub struct Artifacts<'a> {
    #[serde(rename = "result.json")]
    pub facts: Option<String>,
    #[serde(rename = "reward.json")]
    pub rewards: Option<String>,
    #[serde(rename = "trajectory.json", borrow)]
    pub trajectory: Option<&'a RawValue>,
    #[serde(rename = "candidate.patch", alias = "stopped/candidate.patch", borrow)]
    patch: Option<&'a RawValue>,
}

#[derive(Deserialize)]
pub struct Rewards {
    pub reward: f64,
}

impl Line<'_> {
    pub fn ending(&self, patches: Patches) -> Result<CellEnding> {
        let mut reward = None;
        if let Some(text) = &self.artifacts.rewards {
            let rewards: Rewards = serde_json::from_str(text).context("reward.json")?;
            ensure!(rewards.reward.is_finite(), "reward.json has no finite reward");
            reward = Some(rewards.reward);
        }
        let patch = match self.artifacts.patch {
            Some(patch) if patches == Patches::Keep => serde_json::from_str(patch.get())?,
            _ => String::new(),
        };
        Ok(self.outcome.ending(reward, patch))
    }
}

impl Outcome {
    pub fn ending(&self, reward: Option<f64>, patch: String) -> CellEnding {
        match self {
            Self::Candidate { .. } => CellEnding::Verdict(Verdict { failure: None, reward, patch }),
            Self::CandidateFailure(failure) => {
                CellEnding::Verdict(Verdict { failure: Some(failure.label()), reward, patch })
            }
            Self::InfrastructureFailure(failure) => CellEnding::Failed(failure.label()),
            Self::Rejected(failure) => CellEnding::Rejected(failure.cause.clone()),
        }
    }
}

impl Failure {
    /// The cause, with its reason where the wire gives one: `no_submission: turn_limit`.
    fn label(&self) -> String {
        let Some(rest) = REASON_PREFIXES.iter().find_map(|prefix| self.detail.strip_prefix(prefix)) else {
            return self.cause.clone();
        };
        let end = rest.find(|next: char| !next.is_ascii_lowercase() && next != '_').unwrap_or(rest.len());
        format!("{}: {}", self.cause, &rest[..end])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_has_the_reason_and_none_of_the_words() {
        let table = [
            ("no_submission", "agent stopped without submitting: turn_limit", "no_submission: turn_limit"),
            ("enforcement", "agent loop stopped: provider_error: HTTP 503", "enforcement: provider_error"),
            ("enforcement", "agent loop stopped: budget_exhausted", "enforcement: budget_exhausted"),
            ("agent_deadline", "limits.timeout_s ran out", "agent_deadline"),
        ];
        for (cause, detail, label) in table {
            assert_eq!(Failure { cause: cause.into(), detail: detail.into() }.label(), label);
        }
    }
}
