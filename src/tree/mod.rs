//! The final tree: reading it out of a sandbox, and stating it as a patch.

mod diff;
mod ignored;
mod patch;
mod submission;
mod walk;

pub use submission::{RESERVED_BYTES, Submission, check_bound_package};
pub use walk::{Capture, read};
