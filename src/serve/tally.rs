//! The count of a run's lines, by how they ended.

use std::collections::BTreeMap;

use super::answer::AnswerLine;
use crate::contract::Outcome;

#[derive(Clone, Default)]
pub struct Tally {
    pub read: u64,
    pub written: u64,
    /// Of the written ones, those that came from the output directory.
    pub stored: u64,
    /// Rejections and infrastructure failures.
    pub unscored: u64,
    graded: u64,
    reward_sum: f64,
    pub by_ending: BTreeMap<String, u64>,
}

impl Tally {
    pub fn count(&mut self, answer: &AnswerLine) {
        self.written += 1;
        if let AnswerLine::Stored(_) = answer {
            self.stored += 1;
        }
        let Some(result) = answer.result() else {
            self.unscored += 1;
            *self.by_ending.entry("rejected".into()).or_default() += 1;
            return;
        };
        *self.by_ending.entry(ending(&result.outcome)).or_default() += 1;
        if !result.outcome.is_final() {
            self.unscored += 1;
        } else if let Some(reward) = result.reward() {
            self.graded += 1;
            self.reward_sum += reward;
        }
    }

    /// `None` until a trial has been graded.
    pub fn rewards(&self) -> Option<String> {
        if self.graded == 0 {
            return None;
        }
        let mean = self.reward_sum / self.graded as f64;
        Some(format!("mean reward {mean:.3} of {} graded", self.graded))
    }
}

/// Such as `candidate` or `candidate_failure (agent_deadline)`.
pub fn ending(outcome: &Outcome) -> String {
    match outcome.failure() {
        Some((cause, _)) => format!("{} ({cause})", outcome.kind()),
        None => outcome.kind().into(),
    }
}
