//! Which cells are used up, and which can still be cancelled.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio_util::sync::CancellationToken;

use crate::contract::{CellId, Rejection, RejectionCause};

#[derive(Default)]
pub struct Cells(Mutex<State>);

#[derive(Default)]
struct State {
    used: HashSet<CellId>,
    /// By cell, then by line: a cell can have a second line that is still to be rejected.
    cancellable: HashMap<String, HashMap<u64, CancellationToken>>,
}

/// Keeps a line cancellable until it is dropped.
pub struct Registration {
    cells: Arc<Cells>,
    cell: String,
    line: u64,
}

impl Cells {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn check_unused(&self, cell: &CellId) -> Result<(), Rejection> {
        if !self.state().used.contains(cell) {
            return Ok(());
        }
        Err(RejectionCause::DuplicateCell.because(format!(
            "cell_id: an earlier line has {cell}; a cell can only be sent again after its infrastructure_failure"
        )))
    }

    pub fn use_up(&self, cell: &CellId) {
        self.state().used.insert(cell.clone());
    }

    pub fn allow_again(&self, cell: &CellId) {
        self.state().used.remove(cell);
    }

    pub fn register(self: &Arc<Self>, cell: &CellId, line: u64, token: CancellationToken) -> Registration {
        self.state().cancellable.entry(cell.to_string()).or_default().insert(line, token);
        Registration { cells: self.clone(), cell: cell.to_string(), line }
    }

    pub fn cancel(&self, cell: &str) {
        self.state().cancellable.get(cell).into_iter().flat_map(HashMap::values).for_each(CancellationToken::cancel);
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let mut state = self.cells.state();
        let lines = state.cancellable.entry(self.cell.clone()).or_default();
        lines.remove(&self.line);
        if lines.is_empty() {
            state.cancellable.remove(&self.cell);
        }
    }
}
