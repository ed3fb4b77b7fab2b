//! Ends a run early: on a signal, or when nobody reads stdout any more.

use std::io;
use std::process::ExitCode;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

/// Of the 5 s that the contract gives a signal.
pub(super) const SIGNAL_DEADLINE: Duration = Duration::from_millis(4700);
/// `timeout`, systemd and a closing terminal each send two signals at once, which ask for one orderly end.
const ECHO: Duration = Duration::from_millis(100);
pub const CLEAN_UP_TIME: Duration = Duration::from_secs(20);

#[derive(Clone, Default)]
pub struct Shutdown {
    pub token: CancellationToken,
    forced: CancellationToken,
    first_signal: Arc<OnceLock<Signalled>>,
}

struct Signalled {
    kind: SignalKind,
    at: Instant,
}

impl Shutdown {
    pub fn on_signals() -> io::Result<Self> {
        let shutdown = Self::default();
        let mut kinds = vec![SignalKind::interrupt(), SignalKind::terminate(), SignalKind::quit()];
        // A run under `nohup` is meant to outlive its terminal.
        if !is_ignored(SignalKind::hangup()) {
            kinds.push(SignalKind::hangup());
        }
        for kind in kinds {
            let mut signals = signal(kind)?;
            let shutdown = shutdown.clone();
            tokio::spawn(async move {
                while signals.recv().await.is_some() {
                    shutdown.signalled(kind);
                }
            });
        }
        Ok(shutdown)
    }

    fn signalled(&self, kind: SignalKind) {
        let first = self.first_signal.get_or_init(|| Signalled { kind, at: Instant::now() });
        if first.at.elapsed() > ECHO {
            self.forced.cancel();
        }
        self.token.cancel();
    }

    /// Without waiting for the next write, which could be many paid trials away.
    pub fn when_stdout_closes(&self) {
        let token = self.token.clone();
        std::thread::spawn(move || {
            // With no events asked for, only an error or a hang-up ends the wait.
            let mut stdout = [PollFd::from_borrowed_fd(rustix::stdio::stdout(), PollFlags::empty())];
            if rustix::io::retry_on_intr(|| poll(&mut stdout, None)).is_ok() {
                token.cancel();
            }
        });
    }

    /// Runs `work` to its end or to a second signal, which leaves the clean-up to the janitor.
    /// After any signal, the exit status is that of the first.
    pub async fn supervise(&self, work: impl Future<Output = anyhow::Result<ExitCode>>) -> anyhow::Result<ExitCode> {
        let status = tokio::select! {
            status = work => status?,
            () = self.forced.cancelled() => ExitCode::FAILURE,
        };
        match self.first_signal.get() {
            Some(first) => Ok(ExitCode::from(128 + first.kind.as_raw_value() as u8)),
            None => Ok(status),
        }
    }

    /// How long the engine may take to remove what is left.
    pub fn clean_up_time(&self) -> Duration {
        match self.first_signal.get() {
            Some(first) => SIGNAL_DEADLINE.saturating_sub(first.at.elapsed()),
            None => CLEAN_UP_TIME,
        }
    }
}

/// Whether this process was started with the signal ignored.
fn is_ignored(kind: SignalKind) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let Some(mask) = status.lines().find_map(|line| line.strip_prefix("SigIgn:")) else { return false };
    let bit = 1 << (kind.as_raw_value() - 1);
    u64::from_str_radix(mask.trim(), 16).is_ok_and(|mask| mask & bit != 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_second_signal_forces_the_end_unless_it_is_an_echo() {
        for (milliseconds, is_forced) in [(0, false), (50, false), (150, true), (3000, true)] {
            let shutdown = Shutdown::default();
            shutdown.signalled(SignalKind::terminate());
            tokio::time::advance(Duration::from_millis(milliseconds)).await;
            shutdown.signalled(SignalKind::hangup());
            assert!(shutdown.token.is_cancelled());
            assert_eq!(shutdown.forced.is_cancelled(), is_forced, "after {milliseconds} ms");
        }
    }
}
