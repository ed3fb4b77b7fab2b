//! The questions that run programs.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::cut::Excerpt;

questions!(ProcessQuestion in Ask::Process {
    Run -> Ran,
    Launch -> i32,
    CopyNewest -> (),
});

#[derive(Serialize, Deserialize)]
pub struct Run {
    pub program: Program,
    /// In the sandbox's fair time.
    pub timeout: Duration,
    /// How many bytes to keep of each end of the output.
    pub keep: usize,
    /// `None` for the agent's own.
    pub user: Option<String>,
    /// On top of the sandbox's variables.
    pub env: Vec<(String, String)>,
}

impl Run {
    pub fn new(program: Program, timeout: Duration, keep: usize) -> Self {
        Self { program, timeout, keep, user: None, env: Vec::new() }
    }
}

#[derive(Serialize, Deserialize)]
pub enum Program {
    Script(String),
    Argv(Vec<String>),
}

#[derive(Serialize, Deserialize)]
pub struct Ran {
    /// `None` after a timeout.
    pub exit: Option<i32>,
    pub output: Excerpt,
    /// Background jobs had used up the pids limit and were killed to make room.
    pub evicted_jobs: bool,
    /// The working copy or the scratch space is full. In place, going over the limit has killed every process.
    pub disk_is_full: bool,
}

/// Starts an installed agent on a terminal. The answer is its exit status.
#[derive(Serialize, Deserialize)]
pub struct Launch {
    pub argv: Vec<String>,
    pub directories: Vec<String>,
    pub files: Vec<(String, String)>,
    /// `None` when nobody is at the keyboard, so that every read finds the end of input.
    pub attended: Option<Attended>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Attended {
    pub size: TerminalSize,
    /// The program then reads a pipe too, since a terminal cuts lines at 4,096 bytes.
    pub input_is_piped: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct TerminalSize {
    pub rows: u16,
    pub columns: u16,
}

/// Copies the newest file under `~/<directory>` whose name has the prefix and one of the suffixes.
#[derive(Serialize, Deserialize)]
pub struct CopyNewest {
    pub directory: String,
    pub prefix: String,
    pub suffixes: Vec<String>,
    pub to: String,
}
