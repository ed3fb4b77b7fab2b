//! What a request line is answered with.

use std::io;

use super::framing::write_line;
use crate::contract::{CheckedLine, TrialResult};

pub enum AnswerLine {
    Rejected(CheckedLine),
    Ran(Box<TrialResult>),
    /// From the output directory.
    Stored(Box<TrialResult>),
}

impl AnswerLine {
    pub fn result(&self) -> Option<&TrialResult> {
        match self {
            Self::Rejected(_) => None,
            Self::Ran(result) | Self::Stored(result) => Some(result),
        }
    }

    /// About how much memory it holds.
    pub fn bytes(&self) -> usize {
        self.result().map_or(0, |result| result.artifacts.values().map(String::len).sum())
    }

    pub fn write(&self) -> io::Result<()> {
        match self {
            Self::Rejected(line) => write_line(line),
            Self::Ran(result) | Self::Stored(result) => write_line(result),
        }
    }
}
