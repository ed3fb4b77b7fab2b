//! A trial's `timeout_s`. It runs only while nothing holds it, and time that was not the trial's is given back.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

pub struct Clock {
    timeout: Duration,
    state: watch::Sender<State>,
}

#[derive(Clone, Copy)]
struct State {
    /// As of `since`.
    used: Duration,
    since: Instant,
    holds: u32,
}

/// Stops the clock until it is dropped.
pub struct Hold<'a>(&'a Clock);

impl State {
    fn used(&self) -> Duration {
        if self.holds > 0 { self.used } else { self.used + self.since.elapsed() }
    }
}

impl Clock {
    /// A clock that waits for `start`.
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, state: watch::Sender::new(State { used: Duration::ZERO, since: Instant::now(), holds: 1 }) }
    }

    pub fn start(&self) {
        self.change(|state| state.holds -= 1);
    }

    pub fn hold(&self) -> Hold<'_> {
        self.change(|state| state.holds += 1);
        Hold(self)
    }

    /// Gives back time that was charged, but turned out not to be the trial's.
    pub fn refund(&self, time: Duration) {
        self.change(|state| state.used = state.used.saturating_sub(time));
    }

    /// Charges time that the trial used elsewhere.
    pub fn charge(&self, time: Duration) {
        self.change(|state| state.used += time);
    }

    pub fn used(&self) -> Duration {
        self.state.borrow().used()
    }

    pub fn left(&self) -> Duration {
        self.timeout.saturating_sub(self.used())
    }

    pub async fn expired(&self) {
        let mut changes = self.state.subscribe();
        loop {
            let is_running = changes.borrow_and_update().holds == 0;
            tokio::select! {
                () = tokio::time::sleep(self.left()), if is_running => return,
                _ = changes.changed() => {}
            }
        }
    }

    fn change(&self, edit: impl FnOnce(&mut State)) {
        self.state.send_modify(|state| {
            state.used = state.used();
            state.since = Instant::now();
            edit(state);
        });
    }
}

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        self.0.change(|state| state.holds -= 1);
    }
}
