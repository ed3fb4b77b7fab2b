//! One trial, from a checked request to its result.
//!
//! `admission` turns a request into a `Trial`, or refuses it. `queue` waits for its images (`pulls`) and its turn
//! (`slots`, `memory`), and stores its result.
//! `pipeline` has the phases that every agent goes through, and `verdict` decides what they amount to.

mod admission;
mod admitted;
mod bridge;
mod cancel;
mod checks;
mod configuration;
mod fingerprint;
mod grading;
mod memory;
mod panics;
mod pipeline;
mod pulls;
mod queue;
mod report;
mod reward;
mod runtime;
mod slots;
mod verdict;

pub use admission::Admission;
pub use admitted::{Trial, Vetted};
pub use bridge::{Bridge, Settings};
pub use cancel::Cancel;
pub use checks::{check, check_for_a_live_run};
pub use panics::crashed;
