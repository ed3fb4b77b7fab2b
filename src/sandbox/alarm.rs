//! Under `--overcommit`, a kill for memory may be the machine's doing, so no agent or verifier may go on from it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::loss::Loss;

/// Shared by the sandboxes of a trial whose memory is overcommitted.
#[derive(Clone, Default)]
pub struct MemoryAlarm(Arc<AtomicBool>);

impl MemoryAlarm {
    pub const WHY: &str = "a process was killed, and under --overcommit the machine may have been short of memory";

    /// Withholds the first answer after a kill, so that neither the model nor the journal ever learns of it.
    pub fn screen<T>(&self, answer: Result<T, Loss>, oom_kills: u64) -> Result<T, Loss> {
        // A guest that the machine has killed can look like one that was ended from outside.
        if oom_kills == 0 && matches!(answer, Ok(_) | Err(Loss::NeverStarted(_))) {
            return answer;
        }
        self.0.store(true, Ordering::Relaxed);
        Err(Loss::Broken(Self::WHY.into()))
    }

    pub fn has_rung(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}
