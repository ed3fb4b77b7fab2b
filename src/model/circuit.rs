//! What the calls of a process have learned about a route, and whether more may go down it.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

/// An endpoint that has never taken a connection is more likely mistyped than down.
const PATIENCE_WHILE_UNREACHED: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct Circuit {
    why_closed: OnceLock<String>,
    closing: CancellationToken,
    /// The first model name that came back.
    pub model: OnceLock<String>,
    was_reached: AtomicBool,
    last_answer: Mutex<Option<Instant>>,
}

impl Circuit {
    pub fn close(&self, why: &str) {
        self.why_closed.get_or_init(|| format!("an earlier call closed this route: {why}"));
        self.closing.cancel();
    }

    pub fn why_closed(&self) -> Option<&str> {
        self.why_closed.get().map(String::as_str)
    }

    /// Sleeps, unless the route closes first.
    pub async fn pause(&self, pause: Duration) {
        self.closing.run_until_cancelled(tokio::time::sleep(pause)).await;
    }

    pub fn note_reached(&self) {
        self.was_reached.store(true, Ordering::Relaxed);
    }

    pub fn note_answer(&self) {
        *self.last_answer.lock() = Some(Instant::now());
    }

    /// While others get answers, a call that keeps failing is no outage.
    pub fn has_answered_since(&self, since: Instant) -> bool {
        self.last_answer.lock().is_some_and(|answer| answer > since)
    }

    pub fn patience(&self, configured: Duration) -> Duration {
        if self.was_reached.load(Ordering::Relaxed) { configured } else { configured.min(PATIENCE_WHILE_UNREACHED) }
    }
}
