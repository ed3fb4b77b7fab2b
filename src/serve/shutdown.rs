//! Ends a run early: on a signal, or when nobody reads stdout any more.

use std::process::ExitCode;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

const SIGNAL_DEADLINE: Duration = Duration::from_millis(4700);

#[derive(Clone)]
pub struct Shutdown {
    pub token: CancellationToken,
    signal: Arc<OnceLock<(SignalKind, Instant)>>,
}

impl Shutdown {
    pub fn on_signals() -> std::io::Result<Self> {
        let shutdown = Self { token: CancellationToken::new(), signal: Arc::default() };
        for kind in [SignalKind::interrupt(), SignalKind::terminate()] {
            let (mut signals, shutdown) = (signal(kind)?, shutdown.clone());
            tokio::spawn(async move {
                signals.recv().await;
                shutdown.signal.get_or_init(|| (kind, Instant::now()));
                shutdown.token.cancel();
            });
        }
        Ok(shutdown)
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

    /// Waits for the writer. After a signal, it gives up on a reader that has stopped taking lines.
    pub async fn unless_stuck(
        &self,
        written: oneshot::Receiver<bool>,
        being_written: impl Fn() -> Option<u64>,
    ) -> bool {
        let stuck = async {
            self.token.cancelled().await;
            sleep(SIGNAL_DEADLINE - Duration::from_secs(1)).await;
            loop {
                let line = being_written();
                sleep(Duration::from_secs(1)).await;
                if line.is_some() && line == being_written() {
                    break;
                }
            }
            log::error!("stdout is not being read; exiting with results unwritten");
        };
        tokio::select! {
            written = written => written.unwrap_or(false),
            () = stuck => false,
        }
    }

    /// `usual`, or what a signal has left of its time.
    pub fn patience(&self, usual: Duration) -> Duration {
        self.signal.get().map_or(usual, |(_, at)| SIGNAL_DEADLINE.saturating_sub(at.elapsed()))
    }

    pub fn exit_code(&self) -> Option<ExitCode> {
        self.signal.get().map(|(kind, _)| ExitCode::from(128 + kind.as_raw_value() as u8))
    }
}
