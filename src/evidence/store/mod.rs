//! The output directory, and what a running trial writes to it.

mod directory;
mod disk;
mod journal;
mod record;
mod trial;

pub use directory::{Attempt, Store};
pub use journal::{AgentEnding, Fingerprint, ToolReply};
pub use record::Record;
