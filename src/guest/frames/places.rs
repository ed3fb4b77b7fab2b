//! Where things are in a sandbox.

use serde::{Deserialize, Serialize};

pub const GUEST: &str = "/.pier/guest";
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
    /// The mount that holds the working copy, unless that is in place.
    pub fn submission(&self) -> &str {
        if self.working_copy.starts_with("/submission/") { "/submission" } else { &self.working_copy }
    }
}
