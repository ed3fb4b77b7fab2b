//! Where things are in a sandbox.

use serde::{Deserialize, Serialize};

pub const HOSTNAME: &str = "sandbox";
pub const GUEST: &str = "/.pier/guest";
/// The bridge's own `git` is here, first on the `PATH`.
pub const SHIMS: &str = "/.pier/bin";
/// `--tools`, last on the `PATH`.
pub const TOOLS: &str = "/.pier/tools";
pub const USUAL_WORKING_COPY: &str = "/submission/worktree";
pub const WORKSPACE: &str = "/workspace";
pub const LOGS: &str = "/logs/agent";
/// Each sandbox has its own loopback, so one number serves all and no request holds a random one.
pub const RELAY_PORT: u16 = 47_400;

/// The places that differ from trial to trial. None ends in a slash, but for `/` itself.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Places {
    /// Where the agent edits, and where its commands start.
    pub working_copy: String,
    /// The package, read-only: the task's files, and the repository unless that is the image's own.
    pub package: String,
    /// For what is thrown away.
    pub scratch: String,
    /// The working copy is the image's own repository, and the root is writable.
    pub in_place: bool,
}

impl Places {
    /// A task's text can name the usual working copy, which then has to lead to the real one.
    pub fn links_usual_working_copy(&self) -> bool {
        !self.in_place && self.submission() != "/submission"
    }

    /// The mount that holds the working copy, unless that is in place.
    pub fn submission(&self) -> &str {
        if self.working_copy.starts_with("/submission/") { "/submission" } else { &self.working_copy }
    }
}
