//! The bridge's copy of an installed agent's logs and terminal output.

use std::collections::BTreeMap;

use crate::contract::{SafePath, cut_mark};
use crate::frames::{Excerpt, MAX_LOG_BYTES, MAX_LOG_FILES};

/// Of each end of the terminal output.
const KEPT_TERMINAL_BYTES: usize = 3 << 20;

#[derive(Default)]
pub struct Logs {
    /// Content, and how many more bytes the file had.
    files: BTreeMap<SafePath, (Vec<u8>, u64)>,
    bytes: usize,
    terminal: Excerpt,
    /// Some file was left out.
    pub incomplete: bool,
}

impl Logs {
    pub(super) fn record_terminal(&mut self, bytes: &[u8]) {
        self.terminal.push(bytes, KEPT_TERMINAL_BYTES);
    }

    pub(super) fn write(&mut self, path: String, offset: usize, bytes: &[u8], unsent: u64) {
        // Twice the guest's limits, since a renamed file arrives before its old name goes.
        let path = SafePath::new(path).ok();
        let Some(path) = path.filter(|path| self.files.len() < 2 * MAX_LOG_FILES || self.files.contains_key(path))
        else {
            self.incomplete = true;
            return;
        };
        let (content, missing) = self.files.entry(path).or_default();
        self.bytes -= content.len();
        content.truncate(offset);
        let room = if content.len() == offset { (2 * MAX_LOG_BYTES).saturating_sub(self.bytes + offset) } else { 0 };
        let kept = bytes.len().min(room);
        content.extend_from_slice(&bytes[..kept]);
        *missing = unsent.saturating_add((bytes.len() - kept) as u64);
        self.bytes += content.len();
    }

    pub(super) fn remove(&mut self, path: &str) {
        self.bytes -= self.files.remove(path).map_or(0, |(content, _)| content.len());
    }

    /// The terminal recording, and the files by their path under `/logs/agent`. Every cut is marked.
    pub fn into_parts(self) -> (Vec<u8>, BTreeMap<SafePath, Vec<u8>>) {
        let terminal = excerpt_to_bytes(&self.terminal);
        let files = self.files.into_iter().map(|(path, (content, missing))| (path, join_at_cut(content, missing, &[])));
        (terminal, files.collect())
    }
}

/// Its two ends, with a mark where something was cut.
pub fn excerpt_to_bytes(excerpt: &Excerpt) -> Vec<u8> {
    join_at_cut(excerpt.head.to_vec(), excerpt.dropped(), &excerpt.tail)
}

/// Widens a cut to whole characters, so that text stays text.
fn join_at_cut(mut head: Vec<u8>, dropped: u64, mut tail: &[u8]) -> Vec<u8> {
    if dropped > 0 {
        let uncut = head.len() + tail.len();
        if let Some(unfinished) = str::from_utf8(&head).err().filter(|error| error.error_len().is_none()) {
            head.truncate(unfinished.valid_up_to());
        }
        tail = &tail[tail.iter().take(3).take_while(|byte| matches!(byte, 0x80..0xc0)).count()..];
        let dropped = dropped.saturating_add((uncut - head.len() - tail.len()) as u64);
        head.extend(cut_mark(dropped).bytes());
    }
    head.extend(tail);
    head
}
