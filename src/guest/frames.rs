//! What the bridge and the guest say to each other on the attach stream: a length, then postcard.

use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub const GUEST: &str = "/.pier/guest";
pub const WORKSPACE: &str = "/workspace";
pub const WORKTREE: &str = "/submission/worktree";
pub const LOGS: &str = "/logs/agent";
/// Each sandbox has its own loopback, so one number serves all and no request holds a random one.
pub const RELAY_PORT: u16 = 47_400;
pub const MAX_CONNECTIONS: usize = 32;
pub const MAX_LOG_FILES: usize = 2048;
pub const MAX_LOG_BYTES: usize = 32 << 20;
const MAX_FRAME_BYTES: usize = 96 << 20;

#[derive(Serialize, Deserialize)]
pub enum ToGuest {
    /// Exit unless another lease arrives within this time. Answered by `Alive`.
    Lease(Duration),
    Ask(u32, Request),
    Keys(Bytes),
    /// Nobody is at the keyboard any more.
    KeysEnded,
    Resize(TerminalSize),
    /// Bytes for a relay connection; `None` closes it.
    Tunnel(u32, Option<Bytes>),
}

/// Each comment names the type of the answer, where that is not `()`.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Makes the working copy out of the workspace, less `task_files`. `Observed`.
    Prepare {
        env: Vec<(String, String)>,
        task_files: Vec<String>,
    },
    /// Keeps `keep` bytes of each end of the output. `Ran`.
    Run {
        program: Program,
        timeout: Duration,
        keep: usize,
    },
    /// `Page`.
    Read {
        path: String,
        start_line: u64,
        end_line: u64,
        keep: usize,
    },
    Write {
        path: String,
        content: String,
    },
    Replace {
        path: String,
        old: String,
        new: String,
    },
    /// Stores the `completion` agent's answer.
    Output(String),
    /// Starts an installed agent on a terminal. Its exit status, an `i32`.
    Launch(Launch),
    /// Copies the newest file under `~/<directory>` whose name has the prefix and one of the suffixes.
    CopyNewest {
        directory: String,
        prefix: String,
        suffixes: Vec<String>,
        to: String,
    },
    /// Kills every other process and sends the last of the logs. `Vitals`.
    Halt,
    /// Lists directories of the working copy; `""` is its root. `Option<Vec<Listing>>`, `None` for too many entries.
    List(Vec<String>),
    /// `Vec<Option<Bytes>>`, `None` for a file that cannot be read.
    Fetch(Vec<String>),
}

#[derive(Serialize, Deserialize)]
pub enum Program {
    Script(String),
    Argv(Vec<String>),
}

#[derive(Serialize, Deserialize)]
pub struct Launch {
    pub argv: Vec<String>,
    pub directories: Vec<String>,
    pub files: Vec<(String, String)>,
    /// `None` when nobody is at the keyboard, so that every read finds the end of input.
    pub attended: Option<TerminalSize>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct TerminalSize {
    pub rows: u16,
    pub columns: u16,
}

#[derive(Serialize, Deserialize)]
pub enum FromGuest {
    Alive,
    /// The encoded answer to an `Ask`, or why it was refused.
    Answer {
        id: u32,
        oom_kills: u64,
        answer: Result<Bytes, String>,
    },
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

/// The sandbox as the kernel shows it from inside. A limit that is absent or unreadable is 0.
#[derive(Debug, Serialize, Deserialize)]
pub struct Observed {
    pub uid: u32,
    pub gid: u32,
    pub unprivileged: bool,
    pub root_read_only: bool,
    pub workspace_read_only: bool,
    pub submission_tmpfs_bytes: u64,
    pub scratch_tmpfs_bytes: u64,
    pub only_loopback: bool,
    pub cpus: f64,
    pub memory_bytes: u64,
    pub swapless: bool,
    pub pids: u64,
    pub has_shell: bool,
    pub workspace_files: usize,
}

#[derive(Serialize, Deserialize)]
pub struct Ran {
    /// `None` after a timeout.
    pub exit: Option<i32>,
    pub output: Excerpt,
    /// Background jobs had used up the pids limit and were killed to make room.
    pub evicted_jobs: bool,
}

/// The two ends of a stream of any length.
#[derive(Default, Serialize, Deserialize)]
pub struct Excerpt {
    pub head: BytesMut,
    pub tail: BytesMut,
    pub total: u64,
}

impl Excerpt {
    pub fn push(&mut self, bytes: &[u8], keep: usize) {
        self.total += bytes.len() as u64;
        let (head, tail) = bytes.split_at(keep.saturating_sub(self.head.len()).min(bytes.len()));
        self.head.extend_from_slice(head);
        self.tail.extend_from_slice(tail);
        self.tail.advance(self.tail.len().saturating_sub(keep));
    }

    pub fn dropped(&self) -> u64 {
        self.total.saturating_sub((self.head.len() + self.tail.len()) as u64)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Page {
    pub bytes: Bytes,
    /// The asked lines go on after `bytes`.
    pub cut: bool,
    pub file_bytes: u64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Vitals {
    pub peak_memory_bytes: Option<u64>,
    pub submission_free_bytes: u64,
    pub scratch_free_bytes: u64,
}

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

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    let mut frame = postcard::to_extend(message, vec![0; 4]).expect("frames hold only plain data");
    let length = u32::try_from(frame.len() - 4).unwrap_or(u32::MAX);
    frame[..4].copy_from_slice(&length.to_le_bytes());
    frame
}

#[derive(Default)]
pub struct Decoder(BytesMut);

impl Decoder {
    pub fn push(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    /// The next message, once all of it has arrived.
    pub fn pop<T: DeserializeOwned>(&mut self) -> Result<Option<T>, String> {
        let Some((length, rest)) = self.0.split_first_chunk() else { return Ok(None) };
        let length = u32::from_le_bytes(*length) as usize;
        if length > MAX_FRAME_BYTES {
            return Err(format!("a frame of {length} bytes is over the limit"));
        }
        let Some(frame) = rest.get(..length) else { return Ok(None) };
        let message = postcard::from_bytes(frame).map_err(|error| format!("a frame is malformed: {error}"))?;
        self.0.advance(4 + length);
        if self.0.is_empty() {
            // Gives back the room that a large frame took.
            self.0 = BytesMut::new();
        }
        Ok(Some(message))
    }
}
