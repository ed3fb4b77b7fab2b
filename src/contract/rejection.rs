//! The answer to a line that is not run.

use std::fmt;

use schemars::JsonSchema;
use serde::Serialize;

use super::result::clip_detail;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum RejectionCause {
    InvalidJson,
    LineTooLong,
    InvalidRequest,
    InvalidPackage,
    PackageDigestMismatch,
    PackageTooLarge,
    UnknownRoute,
    MissingApiKey,
    ImageMismatch,
    DuplicateCell,
    UnsupportedNetworkPolicy,
    UnsupportedLimits,
}

impl RejectionCause {
    pub fn because(self, detail: impl Into<String>) -> Rejection {
        Rejection { cause: self, detail: clip_detail(detail.into()) }
    }
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct Rejection {
    pub cause: RejectionCause,
    pub detail: String,
}

pub(super) fn require(
    holds: bool,
    field: &str,
    found: impl fmt::Display,
    wanted: impl fmt::Display,
) -> Result<(), Rejection> {
    if holds {
        return Ok(());
    }
    Err(RejectionCause::InvalidRequest.because(format!("{field}: is {found}, but must be {wanted}")))
}

/// A rejection, with the cell that the line seemed to name.
#[derive(Debug)]
pub struct Refused {
    pub cell_id: Option<String>,
    pub rejection: Rejection,
}

/// A line that was rejected or, by `check`, accepted.
#[derive(Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CheckedLine {
    pub cell_id: Option<String>,
    /// Counts from 1, blank and cancel lines included.
    pub line: u64,
    pub outcome: CheckOutcome,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum CheckOutcome {
    Accepted,
    Rejected(Rejection),
}

impl Refused {
    pub fn at(self, line: u64) -> CheckedLine {
        CheckedLine { cell_id: self.cell_id, line, outcome: CheckOutcome::Rejected(self.rejection) }
    }
}
