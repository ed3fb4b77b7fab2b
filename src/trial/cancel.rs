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

impl Cancel {
    pub fn new(shutdown: &CancellationToken) -> Self {
        Self { token: shutdown.child_token(), shutdown: shutdown.clone(), noticed_at: OnceLock::new() }
    }

    pub(super) async fn noticed(&self) {
        self.token.cancelled().await;
        self.noticed_at.get_or_init(Instant::now);
    }

    /// Runs `work` to its end, unless the trial is cancelled and `share` of its grace has passed.
    pub(super) async fn within_grace<T>(&self, share: f64, work: impl Future<Output = T>) -> Option<T> {
        let over = async {
            self.noticed().await;
            let grace = if self.shutdown.is_cancelled() { GRACE_AT_SHUTDOWN } else { GRACE };
            sleep_until(*self.noticed_at.get_or_init(Instant::now) + grace.mul_f64(share)).await;
        };
        tokio::select! {
            biased;
            done = work => Some(done),
            () = over => None,
        }
    }
}
