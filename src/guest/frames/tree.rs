//! The questions that make the working copy and read it back.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

questions!(TreeQuestion in Ask::Tree {
    MakeWorkingCopy -> usize,
    List -> Option<Vec<Listing>>,
    Fetch -> Vec<Option<Bytes>>,
});

/// Copies the package, less `task_files`. The answer is how many files the package has.
#[derive(Serialize, Deserialize)]
pub struct MakeWorkingCopy {
    pub task_files: Vec<String>,
}

/// Directories of the working copy; `""` is its root. The answer is `None` for too many entries.
#[derive(Serialize, Deserialize)]
pub struct List(pub Vec<String>);

/// Files of the working copy. The answer has `None` for one that cannot be read.
#[derive(Serialize, Deserialize)]
pub struct Fetch(pub Vec<String>);

/// Names and what they are, or what was found instead of a readable directory.
pub type Listing = Result<Vec<(Bytes, Entry)>, Entry>;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Entry {
    /// `as_in_workspace` says that the same path under `/workspace` has the same bytes.
    File {
        size: u64,
        linked: bool,
        as_in_workspace: bool,
    },
    Directory,
    Symlink,
    Special,
    Unreadable,
}
