//! The pipe: every request line gets exactly one output line. Knows nothing of what a trial does.
//!
//! A line goes from `reader` through `dispatch` to `writer`. stdin, stdout and stderr each have a thread.

mod answer;
mod blocking;
mod byte_limit;
mod cells;
mod dispatch;
mod framing;
mod order;
mod progress;
mod reader;
mod shutdown;
mod stderr;
mod tally;
mod writer;

use std::process::ExitCode;
use std::sync::Arc;

pub use blocking::Blocking;
pub use cells::Cells;
pub use framing::{Framed, Lines, write_line};
use parking_lot::Mutex;
pub use shutdown::{CLEAN_UP_TIME, Shutdown};
pub use stderr::install_logger;

use self::dispatch::Dispatcher;
use self::progress::Progress;
use self::reader::Reader;
use self::tally::Tally;
use self::writer::{Listeners, Writer};
use crate::trial::Bridge;

#[derive(clap::Args)]
pub struct ServeOptions {
    /// Write results in input order, not as they are ready
    #[arg(long)]
    keep_order: bool,
    /// Let a cell that has ended be sent again, as a new trial; a result in --output-dir still answers it
    #[arg(long)]
    repeat_cells: bool,
}

pub async fn serve(bridge: Arc<Bridge>, options: ServeOptions) -> anyhow::Result<ExitCode> {
    let shutdown = Shutdown::on_signals()?;
    shutdown.when_stdout_closes();
    let cells = Arc::new(Cells::new(options.repeat_cells));
    let answered = async { Ok(answer_lines(bridge, cells, options.keep_order, &shutdown).await) };
    shutdown.supervise(answered).await
}

async fn answer_lines(bridge: Arc<Bridge>, cells: Arc<Cells>, keep_order: bool, shutdown: &Shutdown) -> ExitCode {
    let tally = Arc::new(Mutex::new(Tally::default()));
    let listeners = Listeners {
        cells: cells.clone(),
        tally: tally.clone(),
        lagging: bridge.slots.congested.clone(),
        shutdown: shutdown.token.clone(),
    };
    let (writer, written) = Writer::spawn(keep_order, bridge.reorders, listeners);
    let mut dispatcher = Dispatcher::new(bridge.clone(), cells.clone(), writer);
    let mut lines = Reader { bridge: bridge.clone(), cells, shutdown: shutdown.token.clone() }.spawn();

    let mut progress = None;
    // One at a time, so that of two lines for one cell it is the first that runs.
    let all_read = loop {
        let next = tokio::select! {
            biased;
            next = lines.recv() => next,
            () = shutdown.token.cancelled() => None,
        };
        let received = match next {
            Some(Ok(received)) => received,
            Some(Err(error)) => {
                log::error!("cannot read stdin: {error}");
                break false;
            }
            None => break true,
        };
        if tally.lock().read == 0 {
            progress = Progress::show(&bridge, &tally);
        }
        tally.lock().read += 1;
        dispatcher.dispatch(received).await;
        // Resuming thousands of stored cells never has to wait, and running trials need their turn.
        tokio::task::yield_now().await;
    };
    drop(dispatcher);
    let all_written = written.wait(&shutdown.token).await;
    bridge.close(shutdown.clean_up_time()).await;
    if let Some(progress) = progress {
        progress.finish();
    }

    let all_stored = bridge.store.as_ref().is_none_or(|store| store.failure().is_none());
    let all_scored = tally.lock().unscored == 0;
    if all_read && all_written && all_stored && all_scored { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
