//! The questions that grading needs.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub const VERIFIER_LOGS: &str = "/logs/verifier";
pub const ARTIFACTS: &str = "/logs/artifacts";
pub const REWARD_FILES: [&str; 2] = ["reward.json", "reward.txt"];
/// The guest's own programs, as its first argument, and the option of the first.
pub const PACK: &str = "pack";
pub const UNPACK: &str = "unpack";
pub const PLACE: &str = "place";
pub const PACK_EXCLUDE: &str = "--exclude";

questions!(GradingQuestion in Ask::Grading {
    ShareVerifierLogs -> (),
    ReadVerifierLogs -> Vec<(String, Bytes)>,
    ReadPacked -> Bytes,
    WritePacked -> (),
});

#[derive(Serialize, Deserialize)]
pub struct ShareVerifierLogs;

#[derive(Serialize, Deserialize)]
pub struct ReadVerifierLogs;

/// A piece of what `PACK` made. It is empty at the end.
#[derive(Serialize, Deserialize)]
pub struct ReadPacked {
    pub offset: u64,
}

/// The next piece for `UNPACK` or `PLACE`.
#[derive(Serialize, Deserialize)]
pub struct WritePacked {
    pub offset: u64,
    pub bytes: Bytes,
}
