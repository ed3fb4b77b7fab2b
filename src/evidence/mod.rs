//! What a trial leaves behind: the patch, the trajectory, the artifacts and the output directory.
//! Knows nothing about Docker or HTTP.

mod artifacts;
mod atif;
mod cut;
mod diff;
mod ledger;
mod patch;
mod store;
mod submission;
mod trajectory;
mod viewer;

pub use artifacts::{Files, Report, assemble, check_bound_package};
pub use atif::text_of;
pub use store::{Attempt, Store};
pub use submission::Submission;
pub use trajectory::{Answer, Call, Record, Recording, Tokens, Trajectory};

/// Appends a JSON line in one write.
fn append_line(mut file: &std::fs::File, value: &impl serde::Serialize) -> std::io::Result<()> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    std::io::Write::write_all(&mut file, &line)
}
