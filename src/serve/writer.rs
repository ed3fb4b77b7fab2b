//! The one writer of stdout, on a thread of its own, so that a slow reader holds back new trials and nothing else.

use std::io;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::answer::AnswerLine;
use super::byte_limit::Share;
use super::cells::Cells;
use super::order::Order;
use super::progress::log_answer;
use super::shutdown::SIGNAL_DEADLINE;
use super::stderr::above_status;
use super::tally::Tally;

/// The reader lags while more results than this are due, or while fresh results hold more bytes than this.
const MAX_DUE_RESULTS: usize = 16;
const MAX_FRESH_BYTES: usize = 128 << 20;
/// After a signal, a line that takes this long is not being read.
const STUCK_AFTER: Duration = Duration::from_secs(1);

/// An answer on its way out.
pub struct Unwritten {
    /// Its place among the lines that are owed an answer, from 0.
    pub position: u64,
    pub answer: AnswerLine,
    /// Given back once it is written.
    pub _shares: Vec<Share>,
}

#[derive(Clone)]
pub struct Writer {
    due: mpsc::Sender<Unwritten>,
    backlog: Arc<Mutex<Backlog>>,
}

/// What the writer's thread tells, as it goes.
pub struct Listeners {
    pub cells: Arc<Cells>,
    pub tally: Arc<Mutex<Tally>>,
    /// True while the reader of stdout lags.
    pub lagging: watch::Sender<bool>,
    /// Cancelled if stdout fails.
    pub shutdown: CancellationToken,
}

/// The end of the writer's thread, which comes once every `Writer` is dropped.
pub struct Written {
    ended: oneshot::Receiver<io::Result<()>>,
    backlog: Arc<Mutex<Backlog>>,
}

struct Backlog {
    order: Order<Unwritten>,
    /// The answer that all others wait for may be of a trial that has no sandbox yet.
    trials_overtake: bool,
    due_results: usize,
    fresh_bytes: usize,
    /// The position of the line that is being written.
    writing: Option<u64>,
    lagging: watch::Sender<bool>,
}

impl Writer {
    pub fn spawn(keep_order: bool, trials_overtake: bool, listeners: Listeners) -> (Self, Written) {
        let backlog = Arc::new(Mutex::new(Backlog {
            order: Order::new(keep_order),
            trials_overtake,
            due_results: 0,
            fresh_bytes: 0,
            writing: None,
            lagging: listeners.lagging.clone(),
        }));
        let (due, queue) = mpsc::channel();
        let (end, ended) = oneshot::channel();
        let writer = Self { due, backlog: backlog.clone() };
        let written = Written { ended, backlog: backlog.clone() };
        std::thread::spawn(move || end.send(write_all(queue, &backlog, &listeners)));
        (writer, written)
    }

    pub fn send(&self, outgoing: Unwritten) {
        let mut backlog = self.backlog.lock();
        backlog.fresh_bytes += fresh_bytes(&outgoing.answer);
        for due in backlog.order.arrive(outgoing.position, outgoing) {
            backlog.due_results += usize::from(due.answer.result().is_some());
            let _ = self.due.send(due);
        }
        backlog.announce();
    }
}

fn write_all(queue: mpsc::Receiver<Unwritten>, backlog: &Mutex<Backlog>, listeners: &Listeners) -> io::Result<()> {
    let mut written = Ok(());
    for outgoing in queue {
        let answer = &outgoing.answer;
        // Before the write: a caller may send the cell again the moment that it has read the line.
        if let Some(result) = answer.result() {
            listeners.cells.ended(result);
        }
        if written.is_ok() {
            backlog.lock().writing = Some(outgoing.position);
            written = write(answer, listeners);
        }
        backlog.lock().remove(answer);
    }
    written
}

fn write(answer: &AnswerLine, listeners: &Listeners) -> io::Result<()> {
    if let Err(error) = above_status(|| answer.write()) {
        log::error!("cannot write to stdout, so everything is cancelled: {error}");
        listeners.shutdown.cancel();
        return Err(error);
    }
    log_answer(answer);
    listeners.tally.lock().count(answer);
    Ok(())
}

/// Stored results do not count: under `--keep-order` they can be waiting for a trial that has yet to start.
fn fresh_bytes(answer: &AnswerLine) -> usize {
    if let AnswerLine::Ran(_) = answer { answer.bytes() } else { 0 }
}

impl Backlog {
    fn remove(&mut self, answer: &AnswerLine) {
        self.writing = None;
        self.due_results -= usize::from(answer.result().is_some());
        self.fresh_bytes -= fresh_bytes(answer);
        self.announce();
    }

    fn announce(&self) {
        let would_never_drain = self.trials_overtake && self.due_results == 0;
        let holds_too_much = self.fresh_bytes > MAX_FRESH_BYTES && !would_never_drain;
        let is_lagging = self.due_results > MAX_DUE_RESULTS || holds_too_much;
        if *self.lagging.borrow() != is_lagging {
            self.lagging.send_replace(is_lagging);
        }
    }
}

impl Written {
    /// Whether every line was written. After `shutdown`, it gives up on a reader that has stopped taking lines.
    pub async fn wait(self, shutdown: &CancellationToken) -> bool {
        tokio::select! {
            ended = self.ended => matches!(ended, Ok(Ok(()))),
            () = stuck(&self.backlog, shutdown) => {
                log::error!("stdout is not being read; exiting with results unwritten");
                false
            }
        }
    }
}

async fn stuck(backlog: &Mutex<Backlog>, shutdown: &CancellationToken) {
    shutdown.cancelled().await;
    sleep(SIGNAL_DEADLINE - STUCK_AFTER).await;
    loop {
        let line = backlog.lock().writing;
        sleep(STUCK_AFTER).await;
        if line.is_some() && line == backlog.lock().writing {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn results_that_wait_for_an_overtaken_trial_never_hold_it_back() {
        for (trials_overtake, due_results, lags) in [(false, 0, true), (true, 0, false), (true, 1, true)] {
            let backlog = Backlog {
                order: Order::new(true),
                trials_overtake,
                due_results,
                fresh_bytes: MAX_FRESH_BYTES + 1,
                writing: None,
                lagging: watch::Sender::new(false),
            };
            backlog.announce();
            assert_eq!(*backlog.lagging.borrow(), lags, "{trials_overtake}, {due_results}");
        }
    }
}
