//! A trial's trajectory, and the forms in which a result holds it.

mod document;
mod history;
mod turns;

pub use document::TRAJECTORY_FORMAT;
pub(super) use document::stop_cause;
pub use history::*;
pub use turns::TrajectoryFacts;
