//! What a run says of its progress. A terminal gets a status line and a summary; a pipe gets only problems.

use std::io::IsTerminal;
use std::sync::Arc;
use std::time::{Duration, Instant};

use indicatif::HumanDuration;
use parking_lot::Mutex;

use super::answer::AnswerLine;
use super::stderr;
use super::tally::{Tally, ending};
use crate::contract::{CheckOutcome, InfrastructureCause, Outcome};
use crate::trial::Bridge;

#[derive(Clone)]
pub struct Progress {
    bridge: Arc<Bridge>,
    tally: Arc<Mutex<Tally>>,
    started: Instant,
}

impl Progress {
    /// `None` unless stderr is a terminal.
    pub fn show(bridge: &Arc<Bridge>, tally: &Arc<Mutex<Tally>>) -> Option<Self> {
        if !std::io::stderr().is_terminal() {
            return None;
        }
        let progress = Self { bridge: bridge.clone(), tally: tally.clone(), started: Instant::now() };
        let shown = progress.clone();
        stderr::show_status(move || shown.status());
        Some(progress)
    }

    fn status(&self) -> String {
        let tally = self.tally.lock().clone();
        let mut parts = vec![
            format!("{}/{} done", tally.written, tally.read),
            format!("{} running", self.bridge.slots.busy_jobs()),
            format!("{} failed", tally.unscored),
        ];
        parts.extend(self.bridge.pull_status());
        parts.extend(tally.rewards());
        parts.push(self.bridge.models.spend().to_string());
        if let Some(left) = self.time_left(&tally) {
            parts.push(format!("{} left", HumanDuration(left)));
        }
        parts.join(", ")
    }

    /// At the pace of the lines that were not stored.
    fn time_left(&self, tally: &Tally) -> Option<Duration> {
        let ran = tally.written - tally.stored;
        if ran == 0 {
            return None;
        }
        let waiting = tally.read - tally.written;
        Some(self.started.elapsed().mul_f64(waiting as f64 / ran as f64))
    }

    /// Replaces the status line with the summary.
    pub fn finish(self) {
        stderr::hide_status();
        let tally = self.tally.lock().clone();
        let stored = if tally.stored > 0 { format!(" ({} from --output-dir)", tally.stored) } else { String::new() };
        let seconds = self.started.elapsed().as_secs_f64();
        let earlier_runs = if self.bridge.store.is_some() { ", earlier runs included" } else { "" };
        log::info!("{} done{stored} in {seconds:.1} s; {}{earlier_runs}", tally.written, self.bridge.models.spend());
        for (ending, count) in &tally.by_ending {
            log::info!("{count:>6} {ending}");
        }
        if let Some(rewards) = tally.rewards() {
            log::info!("{rewards}, over all arms; `pier-bridge report` compares them");
        }
    }
}

/// Problems are warnings, and the rest shows under `-v`.
pub fn log_answer(answer: &AnswerLine) {
    let result = match answer {
        AnswerLine::Ran(result) | AnswerLine::Stored(result) => result,
        AnswerLine::Rejected(line) => {
            if let CheckOutcome::Rejected(rejection) = &line.outcome {
                log::warn!("line {} is rejected: {}", line.line, rejection.detail);
            }
            return;
        }
    };
    let level = match result.outcome {
        Outcome::InfrastructureFailure { cause: InfrastructureCause::Cancelled, .. } => log::Level::Debug,
        Outcome::InfrastructureFailure { .. } => log::Level::Warn,
        _ => log::Level::Debug,
    };
    let (_, detail) = result.outcome.failure().unwrap_or_default();
    log::log!(level, "{}: {} {detail}", result.cell_id, ending(&result.outcome));
}
