//! A cancel, and the time that a cancelled trial still has to save its work and remove its sandbox.

use std::sync::OnceLock;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

/// Of the 2 s that the contract gives a cancel line, and the 5 s that it gives a signal.
const GRACE: Duration = Duration::from_millis(1600);
const GRACE_AT_SHUTDOWN: Duration = Duration::from_millis(3800);

pub struct Cancel {
    pub token: CancellationToken,
    shutdown: CancellationToken,
    noticed_at: OnceLock<Instant>,
}

/// What a cancelled trial still does, in this order.
#[derive(Clone, Copy)]
pub(super) enum LastStep {
    CollectLogs,
    Capture,
    Remove,
}

impl LastStep {
    /// The share of the grace by which it has to be done.
    fn due(self) -> f64 {
        match self {
            Self::CollectLogs => 0.3,
            Self::Capture => 0.5,
            Self::Remove => 1.0,
        }
    }
}

impl Cancel {
    pub fn new(shutdown: &CancellationToken) -> Self {
        Self { token: shutdown.child_token(), shutdown: shutdown.clone(), noticed_at: OnceLock::new() }
    }

    /// Waits for the cancel. The grace starts when that is first noticed.
    pub(super) async fn noticed(&self) -> Instant {
        self.token.cancelled().await;
        *self.noticed_at.get_or_init(Instant::now)
    }

    /// Runs `work` to its end, unless the trial is cancelled and the step's share of the grace has passed.
    pub(super) async fn within_grace<T>(&self, step: LastStep, work: impl Future<Output = T>) -> Option<T> {
        let overdue = async {
            let noticed_at = self.noticed().await;
            let grace = if self.shutdown.is_cancelled() { GRACE_AT_SHUTDOWN } else { GRACE };
            sleep_until(noticed_at + grace.mul_f64(step.due())).await;
        };
        tokio::select! {
            biased;
            done = work => Some(done),
            () = overdue => None,
        }
    }
}
