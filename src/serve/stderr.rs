//! The one writer of stderr: log lines, above a status line.

use std::io::Write;
use std::sync::LazyLock;

use indicatif::ProgressBar;

/// Hidden until a run has its first line, and for good unless stderr is a terminal.
pub static STATUS: LazyLock<ProgressBar> = LazyLock::new(ProgressBar::hidden);

struct Logger;

pub fn install_logger(verbose: bool) {
    let _ = log::set_logger(&Logger);
    log::set_max_level(if verbose { log::LevelFilter::Debug } else { log::LevelFilter::Info });
}

impl log::Log for Logger {
    /// Libraries log headers and bodies.
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        metadata.target().starts_with("pier_bridge")
    }

    fn log(&self, record: &log::Record) {
        if self.enabled(record.metadata()) {
            let line = format!("pier-bridge: {}\n", printable(&record.args().to_string()));
            let _ = STATUS.suspend(|| std::io::stderr().write_all(line.as_bytes()));
        }
    }

    fn flush(&self) {}
}

/// Text from a request, a model or a provider must not drive the terminal.
fn printable(text: &str) -> String {
    let escape = |character: char| match character.is_control() {
        true => character.escape_default().collect(),
        false => String::from(character),
    };
    text.chars().map(escape).collect()
}
