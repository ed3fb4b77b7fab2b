//! Gives each line its one answer: a rejection, a stored result or a trial's.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::FutureExt;

use super::answer::AnswerLine;
use super::byte_limit::ByteLimit;
use super::cells::Cells;
use super::reader::{Checked, Received};
use super::writer::{Unwritten, Writer};
use crate::contract::Refused;
use crate::trial::{self, Admission, Bridge};

/// Otherwise a slow reader would have the whole output directory loaded into memory.
const MAX_STORED_BYTES: usize = 128 << 20;

pub struct Dispatcher {
    bridge: Arc<Bridge>,
    cells: Arc<Cells>,
    writer: Writer,
    stored_results: ByteLimit,
    next_position: u64,
}

impl Dispatcher {
    pub fn new(bridge: Arc<Bridge>, cells: Arc<Cells>, writer: Writer) -> Self {
        Self { bridge, cells, writer, stored_results: ByteLimit::new(MAX_STORED_BYTES), next_position: 0 }
    }

    /// Returns once the line has its answer, or its trial is queued.
    pub async fn dispatch(&mut self, received: Received) {
        let position = self.next_position;
        self.next_position += 1;
        let Received { line, read_at, checked, read_ahead } = received;
        let reject = |refused, read_ahead| {
            let answer = AnswerLine::Rejected(self.bridge.models.routes.without_keys(refused).at(line));
            self.writer.send(Unwritten { position, answer, _shares: vec![read_ahead] });
        };
        let Checked { request, vetted, cancel, registration } = match checked {
            Ok(checked) => checked,
            Err(refused) => return reject(refused, read_ahead),
        };
        let cell = request.cell.clone();
        let admitted = match self.cells.check_unused(&cell) {
            Ok(()) => self.bridge.admit(*request, vetted, read_at, &cancel).await,
            Err(duplicate) => Err(duplicate),
        };
        let admitted = match admitted {
            Ok(admitted) => admitted,
            Err(rejection) => return reject(Refused { cell_id: Some(cell.to_string()), rejection }, read_ahead),
        };
        self.cells.use_up(&cell);

        match admitted {
            Admission::Stored(result) => {
                let answer = AnswerLine::Stored(result);
                let mut shares = vec![read_ahead];
                shares.extend(cancel.token.run_until_cancelled(self.stored_results.take(answer.bytes())).await);
                self.writer.send(Unwritten { position, answer, _shares: shares });
            }
            Admission::Run(trial) => {
                let writer = self.writer.clone();
                tokio::spawn(async move {
                    // The reader may go on as soon as the trial leaves the queue.
                    let run = trial.run(cancel, None, || drop(read_ahead));
                    let result = match AssertUnwindSafe(run).catch_unwind().await {
                        Ok(result) => result,
                        Err(panic) => trial::crashed(cell, &*panic),
                    };
                    drop(registration);
                    writer.send(Unwritten { position, answer: AnswerLine::Ran(Box::new(result)), _shares: Vec::new() });
                });
            }
        }
    }
}
