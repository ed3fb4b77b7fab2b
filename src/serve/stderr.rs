//! The one writer of stderr: log lines, above a status line. It has a thread of its own, so that a reader that
//! pauses holds up nothing else.

use std::io::{IsTerminal, Write};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, SyncSender};
use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use super::blocking::Blocking;

/// Lines beyond this many waiting ones are dropped, and counted.
const MAX_WAITING_LINES: usize = 16_384;
const REDRAW_EVERY: Duration = Duration::from_millis(200);
/// At exit, a reader that takes nothing for this long loses the rest.
const EXIT_PATIENCE: Duration = Duration::from_millis(250);

/// Hidden until a run has its first line, and for good unless stderr is a terminal.
static STATUS_LINE: LazyLock<ProgressBar> = LazyLock::new(ProgressBar::hidden);
/// Started by the first message, since most runs have none.
static QUEUE: OnceLock<SyncSender<Message>> = OnceLock::new();
static DROPPED_LINES: AtomicU64 = AtomicU64::new(0);
static HANDLED_MESSAGES: AtomicU64 = AtomicU64::new(0);

type Status = Box<dyn Fn() -> String + Send>;

enum Message {
    Line(String),
    ShowStatus(Status),
    HideStatus,
    /// Answered once all that came before it is written.
    Flush(Sender<()>),
}

struct Logger;

pub fn install_logger(verbose: bool) {
    let _ = log::set_logger(&Logger);
    log::set_max_level(if verbose { log::LevelFilter::Debug } else { log::LevelFilter::Info });
    // The default hook would wait for the reader, on the thread that runs every trial.
    std::panic::set_hook(Box::new(|panic| {
        log::error!("{panic}");
        log::logger().flush();
    }));
}

/// Keeps `status()` on the terminal's last line.
pub fn show_status(status: impl Fn() -> String + Send + 'static) {
    send(Message::ShowStatus(Box::new(status)));
}

pub fn hide_status() {
    send(Message::HideStatus);
}

/// Keeps the status line out of the way of a write to stdout, if both go to the terminal.
pub fn above_status<T>(write: impl FnOnce() -> T) -> T {
    if std::io::stdout().is_terminal() { STATUS_LINE.suspend(write) } else { write() }
}

impl log::Log for Logger {
    /// Libraries log headers and bodies.
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        metadata.target().starts_with("pier_bridge")
    }

    fn log(&self, record: &log::Record) {
        if self.enabled(record.metadata()) {
            send(Message::Line(record.args().to_string()));
        }
    }

    /// Waits for as long as the reader keeps taking lines.
    fn flush(&self) {
        let Some(queue) = QUEUE.get() else { return };
        let (done, flushed) = mpsc::channel();
        let mut is_queued = false;
        loop {
            let handled = HANDLED_MESSAGES.load(Ordering::Relaxed);
            is_queued = is_queued || queue.try_send(Message::Flush(done.clone())).is_ok();
            if flushed.recv_timeout(EXIT_PATIENCE).is_ok() {
                return;
            }
            if handled == HANDLED_MESSAGES.load(Ordering::Relaxed) && Blocking::STDERR.is_full() {
                return;
            }
        }
    }
}

fn send(message: Message) {
    let queue = QUEUE.get_or_init(|| {
        let (queue, messages) = mpsc::sync_channel(MAX_WAITING_LINES);
        std::thread::spawn(move || write_messages(&messages));
        queue
    });
    if queue.try_send(message).is_err() {
        DROPPED_LINES.fetch_add(1, Ordering::Relaxed);
    }
}

fn write_messages(messages: &Receiver<Message>) {
    let mut status: Option<Status> = None;
    loop {
        let message = match status {
            Some(_) => messages.recv_timeout(REDRAW_EVERY),
            None => messages.recv().map_err(RecvTimeoutError::from),
        };
        let dropped = DROPPED_LINES.swap(0, Ordering::Relaxed);
        if dropped > 0 {
            write_line(&format!("{dropped} messages were dropped, since stderr was not being read"));
        }
        match message {
            Ok(Message::Line(text)) => write_line(&text),
            Ok(Message::ShowStatus(shown)) => {
                STATUS_LINE.set_style(ProgressStyle::default_spinner());
                STATUS_LINE.set_draw_target(ProgressDrawTarget::stderr());
                status = Some(shown);
            }
            Ok(Message::HideStatus) => {
                STATUS_LINE.finish_and_clear();
                status = None;
            }
            Ok(Message::Flush(done)) => drop(done.send(())),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        HANDLED_MESSAGES.fetch_add(1, Ordering::Relaxed);
        if let Some(status) = &status {
            STATUS_LINE.set_message(status());
            STATUS_LINE.tick();
        }
    }
}

fn write_line(text: &str) {
    let line = format!("pier-bridge: {}\n", printable(text));
    let mut stderr = Blocking::STDERR;
    if STATUS_LINE.is_hidden() {
        // Without the status line's lock, which a write to stdout can be waiting for.
        let _ = stderr.write_all(line.as_bytes());
    } else {
        let _ = STATUS_LINE.suspend(|| stderr.write_all(line.as_bytes()));
    }
}

/// Text from a request, a model or a provider must not drive the terminal.
fn printable(text: &str) -> String {
    let mut printable = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            printable.extend(character.escape_default());
        } else {
            printable.push(character);
        }
    }
    printable
}
