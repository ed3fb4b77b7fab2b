//! The thread that reads stdin. It reads ahead of the trials, so that it sees a cancel while every job is busy.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::byte_limit::{ByteLimit, Share};
use super::cells::{Cells, Registration};
use super::framing::{Framed, Lines};
use crate::contract::{Line, Refused, Request};
use crate::trial::{self, Bridge, Cancel, Vetted};

const READ_AHEAD_BYTES: usize = 64 << 20;
/// What a waiting line takes up besides its own bytes.
const OVERHEAD_BYTES: usize = 8 << 10;

/// A line that is owed an answer.
pub struct Received {
    pub line: u64,
    pub read_at: Instant,
    pub checked: Result<Checked, Refused>,
    pub read_ahead: Share,
}

/// A request that `check` would accept.
pub struct Checked {
    pub request: Box<Request>,
    pub vetted: Vetted,
    pub cancel: Cancel,
    pub registration: Registration,
}

pub struct Reader {
    pub bridge: Arc<Bridge>,
    pub cells: Arc<Cells>,
    pub shutdown: CancellationToken,
}

impl Reader {
    /// An error is the last item.
    pub fn spawn(self) -> mpsc::UnboundedReceiver<io::Result<Received>> {
        let (sender, receiver) = mpsc::unbounded_channel();
        let runtime = Handle::current();
        std::thread::spawn(move || {
            if let Err(error) = self.read(&runtime, &sender) {
                let _ = sender.send(Err(error));
            }
        });
        receiver
    }

    fn read(&self, runtime: &Handle, sender: &mpsc::UnboundedSender<io::Result<Received>>) -> io::Result<()> {
        let limit = ByteLimit::new(READ_AHEAD_BYTES);
        for framed in Lines::new(io::stdin()) {
            if self.shutdown.is_cancelled() {
                break;
            }
            let Framed { number, bytes, line } = framed?;
            let checked = match line {
                Line::Cancel(cell) => {
                    self.cells.cancel(&cell);
                    continue;
                }
                Line::Refused(refused) => Err(refused),
                Line::Request(request) => self.check(request, number),
            };
            let read_ahead = runtime.block_on(limit.take(bytes + OVERHEAD_BYTES));
            let _ = sender.send(Ok(Received { line: number, read_at: Instant::now(), checked, read_ahead }));
            // A line that took the whole limit must not have a second one beside it.
            drop(runtime.block_on(limit.take(1)));
        }
        Ok(())
    }

    fn check(&self, request: Box<Request>, line: u64) -> Result<Checked, Refused> {
        let vetted = match trial::check(&self.bridge.models.routes, &request) {
            Ok(vetted) => vetted,
            Err(rejection) => return Err(Refused { cell_id: Some(request.cell.to_string()), rejection }),
        };
        let cancel = Cancel::new(&self.shutdown);
        let registration = self.cells.register(&request.cell, line, cancel.token.clone());
        Ok(Checked { request, vetted, cancel, registration })
    }
}
