//! Which cells are used up, and which can still be cancelled.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::contract::{CellId, Rejection, RejectionCause, TrialResult};

#[derive(Default)]
pub struct Cells {
    /// `--repeat-cells`: a verdict does not use a cell up.
    repeatable: bool,
    used: Mutex<HashSet<CellId>>,
    /// By cell, then by line: a cell can have a second line that is still to be rejected.
    cancellable: Mutex<HashMap<String, HashMap<u64, CancellationToken>>>,
}

/// Keeps a line cancellable until it is dropped.
pub struct Registration {
    cells: Arc<Cells>,
    cell: String,
    line: u64,
}

impl Cells {
    pub fn new(repeatable: bool) -> Self {
        Self { repeatable, ..Self::default() }
    }

    pub fn check_unused(&self, cell: &CellId) -> Result<(), Rejection> {
        if !self.used.lock().contains(cell) {
            return Ok(());
        }
        let condition = if self.repeatable { "its result" } else { "its infrastructure_failure" };
        let detail = format!("cell_id: an earlier line has {cell}; a cell can only be sent again after {condition}");
        Err(RejectionCause::DuplicateCell.because(detail))
    }

    pub fn use_up(&self, cell: &CellId) {
        self.used.lock().insert(cell.clone());
    }

    /// Frees the result's cell, if it may be sent again.
    pub fn ended(&self, result: &TrialResult) {
        if self.repeatable || !result.outcome.is_final() {
            self.used.lock().remove(&result.cell_id);
        }
    }

    pub fn register(self: &Arc<Self>, cell: &CellId, line: u64, token: CancellationToken) -> Registration {
        let mut cancellable = self.cancellable.lock();
        cancellable.entry(cell.to_string()).or_default().insert(line, token);
        Registration { cells: self.clone(), cell: cell.to_string(), line }
    }

    pub fn cancel(&self, cell: &str) {
        let cancellable = self.cancellable.lock();
        let Some(lines) = cancellable.get(cell) else { return };
        for token in lines.values() {
            token.cancel();
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let mut cancellable = self.cells.cancellable.lock();
        let Some(lines) = cancellable.get_mut(&self.cell) else { return };
        lines.remove(&self.line);
        if lines.is_empty() {
            cancellable.remove(&self.cell);
        }
    }
}
