//! What a run says of its progress. A terminal gets a status line and a summary; a pipe gets only problems.

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressDrawTarget, ProgressState, ProgressStyle};

use super::stderr::STATUS;
use super::writer::Output;
use crate::contract::{CheckOutcome, CheckedLine};
use crate::trial::Bridge;

pub struct Progress {
    bridge: Arc<Bridge>,
    counts: Arc<Mutex<Counts>>,
}

#[derive(Clone, Default)]
struct Counts {
    first_line: Option<Instant>,
    read: u64,
    writing: bool,
    written: u64,
    stored: u64,
    /// Rejections and infrastructure failures.
    unscored: u64,
    outcomes: BTreeMap<String, u64>,
}

impl Progress {
    pub fn new(bridge: Arc<Bridge>) -> Self {
        Self { bridge, counts: Arc::default() }
    }

    fn counts(&self) -> MutexGuard<'_, Counts> {
        self.counts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn read(&self) {
        let mut counts = self.counts();
        counts.read += 1;
        if counts.first_line.is_none() {
            counts.first_line = Some(Instant::now());
            drop(counts);
            self.show();
        }
    }

    fn show(&self) {
        let (true, Ok(style)) = (std::io::stderr().is_terminal(), ProgressStyle::with_template("{spinner} {status}"))
        else {
            return;
        };
        let (counts, bridge) = (self.counts.clone(), self.bridge.clone());
        STATUS.set_style(style.with_key("status", move |_: &ProgressState, line: &mut dyn std::fmt::Write| {
            let _ = line.write_str(&counts.lock().unwrap_or_else(PoisonError::into_inner).status(&bridge));
        }));
        STATUS.set_draw_target(ProgressDrawTarget::stderr());
        STATUS.enable_steady_tick(Duration::from_millis(200));
    }

    /// Counts an answer, and keeps the status line out of its way if both go to the terminal.
    pub fn write<T>(&self, answer: &Output, write: impl FnOnce() -> T) -> T {
        self.counts().writing = true;
        let written = if std::io::stdout().is_terminal() { STATUS.suspend(write) } else { write() };
        let (label, is_scored) = match answer {
            Output::Rejected(CheckedLine { line, outcome, .. }) => {
                if let CheckOutcome::Rejected(rejection) = outcome {
                    log::warn!("line {line} is rejected: {}", rejection.detail);
                }
                ("rejected".to_owned(), false)
            }
            Output::Ran(result) | Output::Stored(result) => {
                let (outcome, cell) = (&result.outcome, &result.cell_id);
                let (cause, detail) = outcome.failure().unwrap_or_default();
                let level =
                    if outcome.is_final() || cause == "cancelled" { log::Level::Debug } else { log::Level::Warn };
                let label =
                    if cause.is_empty() { outcome.kind().into() } else { format!("{} ({cause})", outcome.kind()) };
                log::log!(level, "{cell}: {label} {detail}");
                (label, outcome.is_final())
            }
        };
        let mut counts = self.counts();
        counts.writing = false;
        counts.written += 1;
        counts.stored += u64::from(matches!(answer, Output::Stored(_)));
        counts.unscored += u64::from(!is_scored);
        *counts.outcomes.entry(label).or_default() += 1;
        written
    }

    /// How many lines came before the one that is being written, if one is.
    pub fn being_written(&self) -> Option<u64> {
        let counts = self.counts();
        counts.writing.then_some(counts.written)
    }

    pub fn any_unscored(&self) -> bool {
        self.counts().unscored > 0
    }

    pub fn finish(&self) {
        STATUS.finish_and_clear();
        // A copy, since logging redraws the status line, which reads the counts.
        let counts = self.counts().clone();
        let Some(started) = counts.first_line.filter(|_| std::io::stderr().is_terminal()) else { return };
        let stored = if counts.stored > 0 { format!(" ({} from --output-dir)", counts.stored) } else { String::new() };
        let (seconds, spent) = (started.elapsed().as_secs_f64(), self.bridge.models.budget.spent().normalize());
        log::info!(
            "{} done{stored} in {seconds:.1} s; ${spent} spent, calls of unknown cost at their worst",
            counts.written
        );
        counts.outcomes.iter().for_each(|(label, count)| log::info!("{count:>6} {label}"));
    }
}

impl Counts {
    fn status(&self, bridge: &Bridge) -> String {
        let Self { read, written, unscored, .. } = self;
        let (running, spent) = (bridge.slots.busy_jobs(), bridge.models.budget.spent());
        let mut status = format!("{written}/{read} done, {running} running, {unscored} failed, ${spent:.4} spent");
        if let (Some(started), ran @ 1..) = (self.first_line, written - self.stored) {
            let left = started.elapsed().mul_f64((read - written) as f64 / ran as f64);
            status += &format!(", {} left", HumanDuration(left));
        }
        status
    }
}
