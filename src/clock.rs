//! A trial's `timeout_s`. It runs only while nothing holds it.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

pub struct Clock(watch::Sender<State>);

#[derive(Clone, Copy)]
struct State {
    left: Duration,
    since: Instant,
    holds: u32,
}

pub struct Hold<'a>(&'a Clock);

impl State {
    fn left(&self) -> Duration {
        if self.holds > 0 { self.left } else { self.left.saturating_sub(self.since.elapsed()) }
    }
}

impl Clock {
    /// A clock that waits for `start`.
    pub fn new(timeout: Duration) -> Self {
        Self(watch::Sender::new(State { left: timeout, since: Instant::now(), holds: 1 }))
    }

    pub fn start(&self) {
        self.change_holds(-1);
    }

    pub fn hold(&self) -> Hold<'_> {
        self.change_holds(1);
        Hold(self)
    }

    pub fn left(&self) -> Duration {
        self.0.borrow().left()
    }

    pub async fn expired(&self) {
        let mut changes = self.0.subscribe();
        loop {
            let state = *changes.borrow_and_update();
            tokio::select! {
                () = tokio::time::sleep(state.left()), if state.holds == 0 => return,
                _ = changes.changed() => {}
            }
        }
    }

    fn change_holds(&self, by: i32) {
        self.0.send_modify(|state| {
            *state = State { left: state.left(), since: Instant::now(), holds: state.holds.saturating_add_signed(by) };
        });
    }
}

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        self.0.change_holds(-1);
    }
}
