//! The final tree: reading it out of a sandbox, and stating it as a patch.
//!
//! `working_copy.rs` has the steps. Only it, `guest.rs`, `originals.rs` and `repositories.rs` wait for a sandbox.

mod abandonable;
mod baseline;
mod changes;
mod diff;
mod directory;
mod findings;
mod found;
mod guest;
mod ignores;
mod index;
mod originals;
mod package_ignores;
mod patch;
mod repositories;
mod submission;
mod walk;
mod working_copy;

pub use changes::Capture;
pub use ignores::{Ignores, Place};
pub use submission::{Candidate, RESERVED_BYTES, Submission, check_bound_package};
pub use working_copy::WorkingCopy;
