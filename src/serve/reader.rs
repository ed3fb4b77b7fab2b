//! The thread that reads stdin. It reads ahead of the trials, so that it sees a cancel while every job is busy.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::Instant;

use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::cells::{Cells, Registration};
use super::framing::{Framed, Lines};
use crate::contract::{Line, Refused, Request};
use crate::model::Route;
use crate::trial::{self, Bridge, Cancel};

const READ_AHEAD_BYTES: usize = 64 << 20;
/// What a waiting line takes up besides its own bytes.
const OVERHEAD_BYTES: usize = 8 << 10;

pub struct Item {
    pub line: u64,
    pub read_at: Instant,
    pub checked: Result<Checked, Refused>,
    pub read_ahead: Share,
}

pub struct Checked {
    pub request: Box<Request>,
    pub route: Arc<Route>,
    pub cancel: Cancel,
    pub registration: Registration,
}

#[derive(Default)]
struct Gauge {
    bytes: Mutex<usize>,
    fell: Condvar,
}

/// A line's part of the read-ahead, until it is dropped.
pub struct Share(Arc<Gauge>, usize);

impl Drop for Share {
    fn drop(&mut self) {
        *self.0.bytes.lock().unwrap_or_else(PoisonError::into_inner) -= self.1;
        self.0.fell.notify_one();
    }
}

/// The thread returns whether it read the input to its end.
pub fn spawn(
    items: mpsc::UnboundedSender<Item>,
    bridge: Arc<Bridge>,
    cells: Arc<Cells>,
    shutdown: CancellationToken,
) -> JoinHandle<bool> {
    std::thread::spawn(move || {
        let gauge = Arc::new(Gauge::default());
        for framed in Lines::new(std::io::stdin()).take_while(|_| !shutdown.is_cancelled()) {
            let Ok(Framed { number, bytes, line }) =
                framed.inspect_err(|error| log::error!("cannot read stdin: {error}"))
            else {
                return false;
            };
            let checked = match line {
                Line::Cancel(cell) => {
                    cells.cancel(&cell);
                    continue;
                }
                Line::Refused(refused) => Err(refused),
                Line::Request(request) => match trial::check(&bridge.models.routes, &request) {
                    Err(rejection) => Err(Refused { cell_id: Some(request.cell.to_string()), rejection }),
                    Ok(route) => {
                        let cancel = Cancel::new(&shutdown);
                        let registration = cells.register(&request.cell, number, cancel.token.clone());
                        Ok(Checked { request, route, cancel, registration })
                    }
                },
            };
            let share = bytes + OVERHEAD_BYTES;
            *gauge.bytes.lock().unwrap_or_else(PoisonError::into_inner) += share;
            let read_ahead = Share(gauge.clone(), share);
            let _ = items.send(Item { line: number, read_at: Instant::now(), checked, read_ahead });
            let held = gauge.bytes.lock().unwrap_or_else(PoisonError::into_inner);
            drop(gauge.fell.wait_while(held, |bytes| *bytes >= READ_AHEAD_BYTES));
        }
        true
    })
}
