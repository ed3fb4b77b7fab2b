//! The messages of the stream, in each direction.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::files::FileQuestion;
use super::grading::GradingQuestion;
use super::processes::{ProcessQuestion, TerminalSize};
use super::system::OomKills;
use super::system::SystemQuestion;
use super::time::TimeReport;
use super::tree::TreeQuestion;

pub const MAX_CONNECTIONS: usize = 32;
pub const MAX_LOG_FILES: usize = 2048;
pub const MAX_LOG_BYTES: usize = 32 << 20;

#[derive(Serialize, Deserialize)]
pub enum ToGuest {
    /// Exit unless another lease arrives within this time. Answered by `Alive`.
    Lease(Duration),
    Ask(u32, Ask),
    Keys(Bytes),
    /// Nobody is at the keyboard any more.
    KeysEnded,
    Resize(TerminalSize),
    /// Bytes for a relay connection; `None` closes it.
    Tunnel(u32, Option<Bytes>),
}

#[derive(Serialize, Deserialize)]
pub enum Ask {
    System(SystemQuestion),
    Process(ProcessQuestion),
    File(FileQuestion),
    Tree(TreeQuestion),
    Grading(GradingQuestion),
}

#[derive(Serialize, Deserialize)]
pub enum FromGuest {
    Alive,
    /// The encoded answer to an `Ask`, or why it was refused.
    Answer {
        id: u32,
        oom_kills: OomKills,
        time: TimeReport,
        answer: Result<Bytes, String>,
    },
    Time(TimeReport),
    Terminal(Bytes),
    /// The file now ends with `bytes` at `offset`, and has `unsent` more that are over the limit.
    Log {
        path: String,
        offset: usize,
        bytes: Bytes,
        unsent: u64,
    },
    LogRemoved(String),
    /// There are more than `MAX_LOG_FILES` logs.
    LogsOverflowed,
    Connected(u32),
    /// Bytes from a relay connection; `None` ends them.
    Tunnel(u32, Option<Bytes>),
}
