//! Keeps the fair time of the program that the bridge is waiting for, by sampling who wants a CPU.

use std::fs;
use std::time::{Duration, Instant};

use pier_bridge::frames::Meter;

use crate::stream::Stream;
use crate::{observe, processes};

const BUSY_PERIOD: Duration = Duration::from_millis(40);
/// Sampling slows down to this while everything sleeps.
const IDLE_PERIOD: Duration = Duration::from_millis(320);
/// Sampling takes at most one part in this many of a CPU, however many threads there are.
const COST_RATIO: u32 = 100;

pub struct Stopwatch {
    quota: f64,
    meter: Meter,
    sampled_at: Instant,
    cpu_used: Option<Duration>,
    period: Duration,
    pub elapsed: Duration,
    /// The program is waiting for a model, so the bridge keeps the time.
    is_calling: bool,
}

impl Stopwatch {
    pub fn start(quota: f64) -> Self {
        Self {
            quota,
            meter: Meter::new(quota),
            sampled_at: Instant::now(),
            cpu_used: observe::cpu_used(),
            period: BUSY_PERIOD,
            elapsed: Duration::ZERO,
            is_calling: false,
        }
    }

    pub fn next_sample(&self) -> Instant {
        self.sampled_at + self.period
    }

    pub fn sample_if_due(&mut self, stream: &Stream) {
        if Instant::now() < self.next_sample() {
            return;
        }
        let before = own_cpu_time();
        let wanted = (runnable_threads(self.quota.ceil() as usize) as f64).min(self.quota);
        let cost = own_cpu_time() - before;
        self.step(wanted, stream);
        let period = if wanted > 0.0 { BUSY_PERIOD } else { (2 * self.period).min(IDLE_PERIOD) };
        self.period = period.max((cost * COST_RATIO).min(2 * IDLE_PERIOD));
    }

    /// Counts the time up to now, without the cost of a sample.
    pub fn catch_up(&mut self, stream: &Stream) {
        self.step(self.meter.wanted(), stream);
    }

    pub fn set_calling(&mut self, is_calling: bool, stream: &Stream) {
        if is_calling != self.is_calling {
            self.catch_up(stream);
            self.is_calling = is_calling;
            self.period = BUSY_PERIOD;
        }
    }

    /// The guest had paused the program for this much of the time since the last step.
    pub fn leave_out(&mut self, pause: Duration) {
        self.sampled_at += pause;
    }

    fn step(&mut self, wanted: f64, stream: &Stream) {
        let (started, used_before) = (self.sampled_at, self.cpu_used);
        self.sampled_at = Instant::now();
        self.cpu_used = observe::cpu_used();
        let wall = self.sampled_at - started;
        let fair = match self.cpu_used.zip(used_before) {
            Some((used, used_before)) => self.meter.step(wall, used.saturating_sub(used_before), wanted),
            None => wall,
        };
        self.elapsed += fair;
        if self.is_calling {
            stream.note_time(Duration::ZERO, wall - fair);
        } else {
            stream.note_time(fair, Duration::ZERO);
        }
    }
}

/// Counts no further than `most`.
fn runnable_threads(most: usize) -> usize {
    let threads = processes::all().flat_map(|pid| fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten());
    threads.flatten().filter(|thread| processes::state(thread.path().join("stat")) == Some(b'R')).take(most).count()
}

fn own_cpu_time() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}
