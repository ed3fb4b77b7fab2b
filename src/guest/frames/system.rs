//! The questions about the sandbox as a whole.

use serde::{Deserialize, Serialize};

use super::places::Places;

/// The guest's own program that prints a NUL, this word and a NUL, and then its variables with a NUL after each.
pub const PRINT_VARIABLES: &str = "print-variables";

questions!(SystemQuestion in Ask::System {
    Prepare -> Observed,
    SetAgentEnv -> (),
    Halt -> Vitals,
});

/// The first question.
#[derive(Serialize, Deserialize)]
pub struct Prepare {
    pub places: Places,
    /// These give way to the image's own variables.
    pub default_env: Vec<(String, String)>,
    /// These win over them.
    pub env: Vec<(String, String)>,
    /// In place, where the guest is root: the agent's user.
    pub user: Option<String>,
    /// In place, where the engine holds no limit on storage.
    pub storage_bytes: Option<u64>,
    /// In place: a missing working copy is made, and is no mistake of the request's.
    pub makes_working_copy: bool,
    pub wants_git_shim: bool,
    pub has_tools: bool,
}

/// The variables that programs get on top of those of `Prepare`, from now on.
#[derive(Serialize, Deserialize)]
pub struct SetAgentEnv(pub Vec<(String, String)>);

/// Kills every other process, and sends the last of the logs. What runs afterwards gets `storage_bytes` anew.
#[derive(Serialize, Deserialize)]
pub struct Halt;

/// The sandbox as the kernel shows it from inside. A limit that is absent or unreadable is 0.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Observed {
    /// The agent's.
    pub uid: u32,
    pub gid: u32,
    /// All that any process has or could get, one bit each.
    pub capabilities: u64,
    pub no_new_privileges: bool,
    pub root_read_only: bool,
    pub package_read_only: bool,
    /// Root could otherwise write to the guest's files under /proc.
    pub guest_proc_read_only: bool,
    pub submission_tmpfs_bytes: u64,
    pub scratch_tmpfs_bytes: u64,
    /// What the guest itself holds a writable root to.
    pub disk_bytes: u64,
    pub only_loopback: bool,
    pub cpus: f64,
    pub memory_bytes: u64,
    pub swapless: bool,
    pub pids: u64,
    pub has_shell: bool,
    pub has_bashrc: bool,
}

/// The kernel's count also rises when the whole machine runs out of memory, and agents are its first choice then.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct OomKills {
    pub count: u64,
    pub peak_memory_bytes: Option<u64>,
    /// The kernel says that the sandbox's own limit never ran out.
    pub limit_sufficed: bool,
}

impl OomKills {
    pub fn were_the_machines(&self, limit_bytes: u64) -> bool {
        let stayed_below = self.peak_memory_bytes.is_some_and(|peak| peak < limit_bytes / 10 * 9);
        self.count > 0 && (self.limit_sufficed || stayed_below)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Vitals {
    pub peak_memory_bytes: Option<u64>,
    /// The working copy's place has under 1 MiB free or, in place, is over its limit.
    pub working_copy_is_full: bool,
    pub scratch_is_full: bool,
}
