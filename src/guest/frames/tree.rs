//! The questions that make the working copy and read it back.
//!
//! Paths are bytes, relative to the working copy. Its root is `""`.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// Where the package's volume keeps a repository's own `instruction.md`, since the task has that name there.
/// With its backslash, it is no path that a package can have.
pub const DISPLACED_INSTRUCTION: &str = "instruction.md\\repository";

questions!(TreeQuestion in Ask::Tree {
    MakeWorkingCopy -> usize,
    Locate -> Bytes,
    List -> Vec<Result<Listing, Unlisted>>,
    Fetch -> Vec<Option<Bytes>>,
    Checksum -> Vec<Option<[u8; 32]>>,
});

/// Copies the package, less `task_files`. The answer is how many entries the package has.
#[derive(Serialize, Deserialize)]
pub struct MakeWorkingCopy {
    pub task_files: Vec<String>,
}

/// The working copy's absolute path, with no symlink in it.
#[derive(Serialize, Deserialize)]
pub struct Locate;

/// The answer covers the first directory, and as many more as fit a small message.
#[derive(Serialize, Deserialize)]
pub struct List {
    pub directories: Vec<Bytes>,
    pub compare: Compare,
    pub reads_gitignore: bool,
}

/// Which files are compared with the package's, byte for byte.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Compare {
    /// None is opened.
    Nothing,
    /// Those whose ctime is later than the copy. It is quick, but misses two directories that swapped names.
    Touched,
    Everything,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Listing {
    pub entries: Vec<(Bytes, Stat)>,
    /// Empty unless it is a regular file, as for git.
    pub gitignore: Bytes,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Unlisted {
    /// What is there instead of a readable directory.
    Found(Kind),
    TooLarge,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stat {
    pub kind: Kind,
    pub size: u64,
    pub linked: bool,
    /// The same path in the package has the same bytes, or the same target.
    pub as_in_package: bool,
    pub stamp: Stamp,
}

/// Every change to a file changes it, and no process in a sandbox can set it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    pub inode: u64,
    pub ctime_ns: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    File,
    Executable,
    Symlink,
    Directory,
    /// A FIFO, a socket or a device; or, in a working copy that is `/`, another file system.
    Special,
    Unreadable,
}

/// Parts of files, or the targets of symlinks. The answer has `None` for one that cannot be read.
#[derive(Serialize, Deserialize)]
pub struct Fetch(pub Vec<Part>);

#[derive(Clone, Serialize, Deserialize)]
pub struct Part {
    pub path: Bytes,
    pub offset: u64,
    /// The answer is shorter at the end of the file.
    pub length: u64,
}

/// The SHA-256 of files, or of the targets of symlinks. The answer has `None` for one that cannot be read.
#[derive(Serialize, Deserialize)]
pub struct Checksum(pub Vec<Part>);
