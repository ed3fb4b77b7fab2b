//! A trial's `timeout_s`, which is charged only for time that was the trial's own.
//!
//! While the sandbox works, the guest keeps the time, since only it knows when the promised CPU was missing. While a
//! model is asked, the bridge keeps it. What the engine takes in between is nobody's.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

const TICK: Duration = Duration::from_millis(100);
/// A longer gap between two ticks means that the bridge itself was stopped or starved.
const MAX_STEP: Duration = Duration::from_millis(250);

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
    /// Questions that the guest is working on.
    questions: u32,
    /// An installed agent's calls to a model.
    calls: u32,
    /// How many are waiting in `expired`, which ticks.
    watchers: u32,
}

/// Keeps one of the clock's counts raised until it is dropped.
pub struct Hold<'a> {
    clock: &'a Clock,
    count: fn(&mut State) -> &mut u32,
}

impl State {
    fn runs_here(&self) -> bool {
        self.holds == 0 && (self.questions == 0 || self.calls > 0)
    }

    fn used(&self) -> Duration {
        if !self.runs_here() {
            return self.used;
        }
        let step = self.since.elapsed();
        self.used + if self.watchers > 0 { step.min(MAX_STEP) } else { step }
    }
}

impl Clock {
    /// A clock that waits for `start`.
    pub fn new(timeout: Duration) -> Self {
        let state =
            State { used: Duration::ZERO, since: Instant::now(), holds: 1, questions: 0, calls: 0, watchers: 0 };
        Self { timeout, state: watch::Sender::new(state) }
    }

    pub fn start(&self) {
        self.change(|state| state.holds -= 1);
    }

    /// Stops the clock, whoever keeps the time.
    pub fn hold(&self) -> Hold<'_> {
        self.raise(|state| &mut state.holds)
    }

    pub fn hand_to_sandbox(&self) -> Hold<'_> {
        self.raise(|state| &mut state.questions)
    }

    pub fn take_back_for_call(&self) -> Hold<'_> {
        self.raise(|state| &mut state.calls)
    }

    /// `starved` is time without the promised CPU that the bridge has charged.
    pub fn report_from_sandbox(&self, worked: Duration, starved: Duration) {
        self.change(|state| {
            if state.holds == 0 {
                state.used = (state.used + worked).saturating_sub(starved);
            }
        });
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
        let _watching = self.raise(|state| &mut state.watchers);
        let mut changes = self.state.subscribe();
        loop {
            self.change(|_| {});
            let state = *changes.borrow_and_update();
            if state.holds == 0 && self.left().is_zero() {
                return;
            }
            tokio::select! {
                () = tokio::time::sleep(self.left().min(TICK)), if state.runs_here() => {}
                _ = changes.changed() => {}
            }
        }
    }

    fn raise(&self, count: fn(&mut State) -> &mut u32) -> Hold<'_> {
        self.change(|state| *count(state) += 1);
        Hold { clock: self, count }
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
        self.clock.change(|state| *(self.count)(state) -= 1);
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{advance, sleep, timeout};

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// When a clock of 10 s runs out, if `beforehand` happens first.
    async fn seconds_until_expiry(beforehand: impl AsyncFnOnce(&Clock)) -> u64 {
        let clock = Clock::new(10 * SECOND);
        clock.start();
        let started = Instant::now();
        let events = async {
            beforehand(&clock).await;
            std::future::pending().await
        };
        tokio::select! {
            biased;
            expired = timeout(1000 * SECOND, clock.expired()) => expired.expect("the clock runs out"),
            () = events => {}
        }
        started.elapsed().as_secs_f64().round() as u64
    }

    #[tokio::test(start_paused = true)]
    async fn it_runs_out_after_its_timeout() {
        assert_eq!(seconds_until_expiry(async |_| {}).await, 10);
    }

    #[tokio::test(start_paused = true)]
    async fn held_time_is_free_whoever_reports_it() {
        let hold = async |clock: &Clock| {
            let _held = clock.hold();
            sleep(30 * SECOND).await;
            clock.report_from_sandbox(30 * SECOND, Duration::ZERO);
        };
        assert_eq!(seconds_until_expiry(hold).await, 40);
    }

    #[tokio::test(start_paused = true)]
    async fn the_sandbox_is_charged_only_what_it_reports() {
        let work = async |clock: &Clock| {
            let _question = clock.hand_to_sandbox();
            sleep(30 * SECOND).await;
            clock.report_from_sandbox(4 * SECOND, Duration::ZERO);
        };
        assert_eq!(seconds_until_expiry(work).await, 36);
    }

    #[tokio::test(start_paused = true)]
    async fn a_report_ends_a_sandbox_that_never_answers() {
        let spin = async |clock: &Clock| {
            let _question = clock.hand_to_sandbox();
            loop {
                sleep(2 * SECOND).await;
                clock.report_from_sandbox(SECOND, Duration::ZERO);
            }
        };
        assert_eq!(seconds_until_expiry(spin).await, 20);
    }

    #[tokio::test(start_paused = true)]
    async fn an_installed_agents_call_is_timed_by_the_bridge() {
        let call = async |clock: &Clock| {
            let (_question, _call) = (clock.hand_to_sandbox(), clock.take_back_for_call());
            sleep(5 * SECOND).await;
            clock.report_from_sandbox(Duration::ZERO, 2 * SECOND);
            std::future::pending().await
        };
        assert_eq!(seconds_until_expiry(call).await, 12);
    }

    #[tokio::test(start_paused = true)]
    async fn a_stopped_bridge_charges_nearly_nothing() {
        assert_eq!(seconds_until_expiry(async |_| advance(60 * SECOND).await).await, 70);
    }
}
