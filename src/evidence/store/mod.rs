//! The output directory, and what a running trial writes to it.

mod directory;
mod disk;
mod format;
mod journal;
mod record;
mod trial;

pub use directory::{Attempt, Store};
pub use format::FormatMarker;
pub use journal::{AgentEnding, Fingerprint, ToolReply};
pub use record::Record;
