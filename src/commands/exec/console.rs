//! Joins this process's stdin and terminal to a sandbox's.

use std::io::{self, IsTerminal, Read, Write};
use std::time::Duration;

use bytes::Bytes;
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, oneshot};

use crate::agent::Console;
use crate::frames::{Attended, TerminalSize, ToGuest};
use crate::serve::Blocking;

const USUAL_SIZE: TerminalSize = TerminalSize { rows: 24, columns: 80 };
/// For the last output to be shown. The result has all of it anyway.
const LAST_OUTPUT_PATIENCE: Duration = Duration::from_secs(1);

pub struct Attachment {
    all_shown: oneshot::Receiver<()>,
    _raw_mode: Option<RawMode>,
}

pub fn attach() -> io::Result<(Console, Attachment)> {
    let (screen, output) = mpsc::channel(16);
    let (shown, all_shown) = oneshot::channel();
    std::thread::spawn(move || {
        show(output);
        shown.send(())
    });

    let (keys, input) = mpsc::channel(16);
    forward_resizes(keys.clone())?;
    std::thread::spawn(move || forward_stdin(&keys));

    let attended = Attended { size: size(), input_is_piped: !io::stdin().is_terminal() };
    Ok((Console { attended, screen, input }, Attachment { all_shown, _raw_mode: RawMode::enter() }))
}

impl Attachment {
    /// Gives the terminal back as it was.
    pub async fn detach(self) {
        let _ = tokio::time::timeout(LAST_OUTPUT_PATIENCE, self.all_shown).await;
    }
}

fn show(mut output: mpsc::Receiver<Bytes>) {
    // A redirected stdout is for the result line.
    let mut screen = if io::stdout().is_terminal() { Blocking::STDOUT } else { Blocking::STDERR };
    while let Some(bytes) = output.blocking_recv() {
        let _ = screen.write_all(&bytes);
    }
}

fn forward_stdin(keys: &mpsc::Sender<ToGuest>) {
    let mut buffer = [0; 16 << 10];
    while let Ok(count @ 1..) = io::stdin().read(&mut buffer) {
        if keys.blocking_send(ToGuest::Keys(Bytes::copy_from_slice(&buffer[..count]))).is_err() {
            return;
        }
    }
    let _ = keys.blocking_send(ToGuest::KeysEnded);
}

fn forward_resizes(keys: mpsc::Sender<ToGuest>) -> io::Result<()> {
    let mut resizes = signal(SignalKind::window_change())?;
    tokio::spawn(async move {
        while resizes.recv().await.is_some() {
            let _ = keys.send(ToGuest::Resize(size())).await;
        }
    });
    Ok(())
}

fn size() -> TerminalSize {
    let found = [stdin(), stdout(), stderr()].into_iter().find_map(|terminal| tcgetwinsize(terminal).ok());
    match found {
        Some(size) if size.ws_col > 0 => TerminalSize { rows: size.ws_row, columns: size.ws_col },
        _ => USUAL_SIZE,
    }
}

/// Passes every key on, Ctrl-C too, until it is dropped.
struct RawMode {
    original: Termios,
}

impl RawMode {
    /// `None` unless stdin is a terminal.
    fn enter() -> Option<Self> {
        let original = tcgetattr(stdin()).ok()?;
        let mut raw = original.clone();
        raw.make_raw();
        tcsetattr(stdin(), OptionalActions::Now, &raw).ok()?;
        Some(Self { original })
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = tcsetattr(stdin(), OptionalActions::Drain, &self.original);
    }
}
