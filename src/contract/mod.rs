//! The wire: what a request may say and what a result says. Pure: no runtime, no Docker, no HTTP.

mod agent;
mod cell;
mod digest;
mod identity;
mod line;
mod package;
mod path;
mod rejection;
mod request;
mod result;
mod stop;
mod strict;

pub use agent::{Agent, AgentKind, AgentOptions, CallLimits, RepositoryOptions};
pub use cell::CellId;
pub use digest::{Ref, package_digest, tree_digest};
pub use identity::Identity;
pub use line::{Line, MAX_LINE_BYTES, parse_line, without_bom};
pub use package::{
    CONTRACT, INSTRUCTION, MAX_FILES, Package, Tree, WITHHELD_SEGMENTS, as_text, bytes_on_tmpfs, is_executable,
};
pub use path::SafePath;
pub use rejection::{CheckOutcome, CheckedLine, Refused, Rejection, RejectionCause};
pub use request::{Exchange, Limits, MIB, Request, RouteName, SCHEMA_VERSION, TrialRequest};
pub use result::{
    Artifacts, CandidateCause, Effective, InfrastructureCause, MAX_AGGREGATE_BYTES, MAX_ARTIFACT_BYTES, MAX_ARTIFACTS,
    Outcome, TrialResult, Usage, cut_mark,
};
pub use stop::{Fault, GaveUp, Stop};

/// Shortens a message to the 2,000 characters that a `detail` may have. The end stays, since it holds the remedy.
fn clip_detail(detail: String) -> String {
    let length = detail.chars().count();
    if length <= 2000 {
        return detail;
    }
    let (head, tail) = (detail.chars().take(1000), detail.chars().skip(length - 990));
    head.chain(" [...] ".chars()).chain(tail).collect()
}
