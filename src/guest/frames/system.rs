//! The questions about the sandbox as a whole.

use serde::{Deserialize, Serialize};

use super::places::Places;

questions!(SystemQuestion in Ask::System {
    Prepare -> Observed,
    Halt -> Vitals,
});

/// The first question.
#[derive(Serialize, Deserialize)]
pub struct Prepare {
    pub places: Places,
    pub env: Vec<(String, String)>,
}

/// Kills every other process, and sends the last of the logs.
#[derive(Serialize, Deserialize)]
pub struct Halt;

/// The sandbox as the kernel shows it from inside. A limit that is absent or unreadable is 0.
#[derive(Debug, Serialize, Deserialize)]
pub struct Observed {
    pub uid: u32,
    pub gid: u32,
    pub unprivileged: bool,
    pub root_read_only: bool,
    pub package_read_only: bool,
    pub submission_tmpfs_bytes: u64,
    pub scratch_tmpfs_bytes: u64,
    pub only_loopback: bool,
    pub cpus: f64,
    pub memory_bytes: u64,
    pub swapless: bool,
    pub pids: u64,
    pub has_shell: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Vitals {
    pub peak_memory_bytes: Option<u64>,
    pub submission_free_bytes: u64,
    pub scratch_free_bytes: u64,
}
