//! The pipe: every request line gets exactly one output line. Knows nothing of what a trial does.

mod cells;
mod framing;
mod progress;
mod reader;
mod shutdown;
mod stderr;
mod writer;

use std::panic::AssertUnwindSafe;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

pub use cells::Cells;
pub use framing::{Framed, Lines, write_line};
use futures_util::FutureExt;
pub use shutdown::Shutdown;
pub use stderr::install_logger;
use tokio::sync::mpsc;

use self::progress::Progress;
use self::reader::{Checked, Item};
use self::writer::{Output, Ticket, Writer};
use crate::contract::Refused;
use crate::trial::{self, Admitted, Bridge};

#[derive(clap::Args)]
pub struct ServeOptions {
    /// Write results in input order, not as they are ready
    #[arg(long)]
    keep_order: bool,
}

pub async fn serve(bridge: Arc<Bridge>, options: ServeOptions) -> anyhow::Result<ExitCode> {
    let shutdown = Shutdown::on_signals()?;
    shutdown.when_stdout_closes();
    let cells = Arc::new(Cells::default());
    let progress = Arc::new(Progress::new(bridge.clone()));
    let (sender, mut items) = mpsc::unbounded_channel();
    let reader = reader::spawn(sender, bridge.clone(), cells.clone(), shutdown.token.clone());
    let (writer, written) =
        Writer::spawn(options.keep_order, bridge.clone(), cells.clone(), progress.clone(), shutdown.clone());

    // One at a time, so that of two lines for one cell it is the first that runs.
    for sequence in 0.. {
        let item = tokio::select! {
            biased;
            item = items.recv() => item,
            () = shutdown.token.cancelled() => None,
        };
        let Some(item) = item else { break };
        progress.read();
        dispatch(item, sequence, &bridge, &cells, &writer).await;
        // Resuming thousands of stored cells never has to wait, and running trials need their turn.
        tokio::task::yield_now().await;
    }
    drop(writer);
    let all_written = shutdown.unless_stuck(written, || progress.being_written()).await;
    let input_failed = items.is_closed() && !reader.join().unwrap_or(false);
    bridge.close(shutdown.patience(Duration::from_secs(20))).await;
    progress.finish();

    let store_failed = bridge.store.as_ref().is_some_and(|store| store.failure().is_some());
    let failed = !all_written || input_failed || store_failed || progress.any_unscored();
    Ok(shutdown.exit_code().unwrap_or(u8::from(failed).into()))
}

async fn dispatch(item: Item, sequence: u64, bridge: &Arc<Bridge>, cells: &Cells, writer: &Writer) {
    let Item { line, read_at, checked, read_ahead } = item;
    let mut ticket = Ticket { sequence, read_ahead: Some(read_ahead) };
    let reject = |refused| Output::Rejected(bridge.models.routes.without_keys(refused).at(line));
    let Checked { request, route, cancel, registration } = match checked {
        Ok(checked) => checked,
        Err(refused) => return writer.send(ticket, reject(refused)),
    };
    let cell = request.cell.clone();
    let admitted = match cells.check_unused(&cell) {
        Ok(()) => bridge.admit(*request, route, read_at, &cancel).await,
        Err(duplicate) => Err(duplicate),
    };
    let admitted = match admitted {
        Ok(admitted) => admitted,
        Err(rejection) => {
            let refused = Refused { cell_id: Some(cell.to_string()), rejection };
            return writer.send(ticket, reject(refused));
        }
    };
    cells.use_up(&cell);
    let trial = match admitted {
        Admitted::Run(trial) => trial,
        Admitted::Stored(result) => {
            writer.send(ticket, Output::Stored(result));
            return cancel.token.run_until_cancelled(writer.room_for_stored_results()).await.unwrap_or_default();
        }
    };
    let writer = writer.clone();
    tokio::spawn(async move {
        let result = AssertUnwindSafe(trial.run(cancel, None, || ticket.read_ahead = None)).catch_unwind().await;
        drop(registration);
        writer.send(ticket, Output::Ran(Box::new(result.unwrap_or_else(|panic| trial::crashed(cell, &*panic)))));
    });
}
