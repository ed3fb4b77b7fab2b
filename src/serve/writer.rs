//! The one writer of stdout, on a thread of its own, so that a slow reader holds back new trials and nothing else.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError, mpsc};

use tokio::sync::{oneshot, watch};

use super::cells::Cells;
use super::framing::write_line;
use super::progress::Progress;
use super::reader::Share;
use super::shutdown::Shutdown;
use crate::contract::{CheckedLine, TrialResult};
use crate::trial::Bridge;

/// No new sandbox is made while more results than this wait for the reader.
const MAX_DUE_RESULTS: usize = 16;
/// Of fresh results, and of stored ones. They are counted apart, since stored ones can be waiting, under
/// `--keep-order`, for a trial that has yet to start.
const MAX_HELD_BYTES: usize = 128 << 20;

pub enum Output {
    Rejected(CheckedLine),
    Ran(Box<TrialResult>),
    Stored(Box<TrialResult>),
}

/// A line's place in the input.
pub struct Ticket {
    pub sequence: u64,
    /// Held until the line's trial starts or, if it has none, until it is answered.
    pub read_ahead: Option<Share>,
}

type Due = (Ticket, Output);

#[derive(Clone)]
pub struct Writer {
    due: mpsc::Sender<Due>,
    backlog: Arc<Backlog>,
}

struct Backlog {
    bridge: Arc<Bridge>,
    state: Mutex<State>,
    stored_results_fit: watch::Sender<bool>,
}

#[derive(Default)]
struct State {
    /// With `--keep-order`: the next line to write, and the later ones that are ready.
    order: Option<(u64, BTreeMap<u64, Due>)>,
    due_results: usize,
    fresh_bytes: usize,
    stored_bytes: usize,
}

impl Output {
    pub fn result(&self) -> Option<&TrialResult> {
        match self {
            Self::Rejected(_) => None,
            Self::Ran(result) | Self::Stored(result) => Some(result),
        }
    }

    fn bytes(&self) -> usize {
        self.result().map_or(0, |result| result.artifacts.values().map(String::len).sum())
    }
}

impl Writer {
    /// The receiver learns, once every `Writer` is dropped, whether all lines were written.
    pub fn spawn(
        keep_order: bool,
        bridge: Arc<Bridge>,
        cells: Arc<Cells>,
        progress: Arc<Progress>,
        shutdown: Shutdown,
    ) -> (Self, oneshot::Receiver<bool>) {
        let state = State { order: keep_order.then(Default::default), ..State::default() };
        let backlog =
            Arc::new(Backlog { bridge, state: Mutex::new(state), stored_results_fit: watch::Sender::new(true) });
        let (due, queue) = mpsc::channel();
        let (done, written) = oneshot::channel();
        let writer = Self { due, backlog: backlog.clone() };
        std::thread::spawn(move || {
            let mut intact = true;
            for (_ticket, answer) in queue {
                // Before the write: a caller may send the cell again the moment that it has read the line.
                if let Some(result) = answer.result().filter(|result| !result.outcome.is_final()) {
                    cells.allow_again(&result.cell_id);
                }
                if intact && let Err(error) = progress.write(&answer, || write(&answer)) {
                    log::error!("cannot write to stdout, so everything is cancelled: {error}");
                    shutdown.token.cancel();
                    intact = false;
                }
                backlog.update(|state| {
                    state.due_results -= usize::from(answer.result().is_some());
                    *state.bytes_of(&answer) -= answer.bytes();
                });
            }
            let _ = done.send(intact);
        });
        (writer, written)
    }

    /// Otherwise a slow reader would have the whole output directory loaded into memory.
    pub async fn room_for_stored_results(&self) {
        let _ = self.backlog.stored_results_fit.subscribe().wait_for(|fit| *fit).await;
    }

    pub fn send(&self, ticket: Ticket, answer: Output) {
        self.backlog.update(|state| {
            *state.bytes_of(&answer) += answer.bytes();
            let due = match &mut state.order {
                None => vec![(ticket, answer)],
                Some((next, ready)) => {
                    ready.insert(ticket.sequence, (ticket, answer));
                    std::iter::from_fn(|| ready.remove(next).inspect(|_| *next += 1)).collect()
                }
            };
            for line in due {
                state.due_results += usize::from(line.1.result().is_some());
                let _ = self.due.send(line);
            }
        });
    }
}

impl State {
    fn bytes_of(&mut self, answer: &Output) -> &mut usize {
        if matches!(answer, Output::Stored(_)) { &mut self.stored_bytes } else { &mut self.fresh_bytes }
    }
}

impl Backlog {
    fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        change(&mut state);
        let congested = state.due_results > MAX_DUE_RESULTS || state.fresh_bytes > MAX_HELD_BYTES;
        self.stored_results_fit.send_replace(state.stored_bytes <= MAX_HELD_BYTES);
        self.bridge.slots.congested.send_if_modified(|was| std::mem::replace(was, congested) != congested);
    }
}

fn write(answer: &Output) -> std::io::Result<()> {
    match answer {
        Output::Rejected(line) => write_line(line),
        Output::Ran(result) | Output::Stored(result) => write_line(result),
    }
}
