//! Fair time: the part of the wall's time in which a sandbox had the CPU that it was promised.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A relay connection that is older than this is waiting for a model, and the bridge keeps its time.
/// Younger ones stay the guest's, so that no stream of short connections can stop both clocks.
pub const CALL_BEGINS_AFTER: Duration = Duration::from_millis(50);
/// A longer step means that the guest itself was frozen.
const MAX_STEP: Duration = Duration::from_secs(1);
/// CPU that came early, as a quota's bursts do, is set against later waits up to this many seconds.
const MAX_ADVANCE_S: f64 = 0.5;

/// What the guest has measured since its last report.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct TimeReport {
    /// Fair time, while the guest kept the time.
    pub worked: Duration,
    /// Time without the promised CPU, while the bridge kept it.
    pub starved: Duration,
}

/// Splits each step of the wall's time into fair and starved, from samples of the CPU that was wanted.
pub struct Meter {
    /// What one runnable thread may use: a whole CPU, or the quota if that is less.
    one_thread: f64,
    wanted: f64,
    /// Seconds of waiting that have not been given back yet. Samples err both ways, so it can be negative.
    owed_s: f64,
}

impl Meter {
    /// For a program that has just been started, and so is runnable.
    pub fn new(quota: f64) -> Self {
        let one_thread = quota.min(1.0);
        Self { one_thread, wanted: one_thread, owed_s: 0.0 }
    }

    pub fn wanted(&self) -> f64 {
        self.wanted
    }

    /// `wanted` is the CPUs that the runnable threads could use at the step's end. Returns the step's fair part.
    pub fn step(&mut self, wall: Duration, cpu_used: Duration, wanted: f64) -> Duration {
        let promised_s = self.wanted.midpoint(wanted) * wall.as_secs_f64();
        let pace = self.wanted.max(wanted).max(self.one_thread);
        self.wanted = wanted;
        self.owed_s += (promised_s - cpu_used.as_secs_f64()) / pace;
        let starved_s = self.owed_s.clamp(0.0, wall.as_secs_f64());
        self.owed_s = (self.owed_s - starved_s).max(-MAX_ADVANCE_S);
        wall.saturating_sub(Duration::from_secs_f64(starved_s)).min(MAX_STEP)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_time_with_the_promised_cpu_is_fair() {
        // The quota, then for each 100 ms in turn the CPUs wanted and the ms of CPU received, then the fair ms of 10 s.
        type Samples = &'static [(f64, u64)];
        let cases: [(&str, f64, Samples, u64); 7] = [
            ("a busy loop on a quiet machine", 1.0, &[(1.0, 100)], 10_000),
            ("a busy loop with a quarter of its CPU", 1.0, &[(1.0, 25)], 2_500),
            ("a sleeper", 1.0, &[(0.0, 0)], 10_000),
            ("held back by its own quota", 0.25, &[(0.25, 50), (0.25, 0)], 10_000),
            ("two threads with one CPU of two", 2.0, &[(2.0, 100)], 5_000),
            ("busy half the time on a quiet machine", 1.0, &[(1.0, 50), (1.0, 50), (0.0, 50), (0.0, 50)], 10_000),
            ("no CPU at all", 1.0, &[(1.0, 0)], 0),
        ];
        for (name, quota, samples, expected_ms) in cases {
            let mut meter = Meter::new(quota);
            let mut fair = Duration::ZERO;
            for (wanted, used_ms) in samples.iter().cycle().take(100) {
                fair += meter.step(Duration::from_millis(100), Duration::from_millis(*used_ms), *wanted);
            }
            assert!(fair.abs_diff(Duration::from_millis(expected_ms)).as_millis() <= 110, "{name}: {fair:?}");
        }
    }

    #[test]
    fn a_frozen_guest_charges_little() {
        let mut meter = Meter::new(1.0);
        meter.step(Duration::from_millis(10), Duration::from_millis(5), 0.0);
        assert_eq!(meter.step(Duration::from_secs(60), Duration::ZERO, 0.0), MAX_STEP);
    }
}
