//! A request that may run, with all that was looked up for it.

use std::sync::Arc;

use super::bridge::Bridge;
use super::pulls::PullTicket;
use super::runtime::Runtime;
use crate::contract::{OurFailure, Request};
use crate::model::Route;

/// What the checks have worked out about a request.
pub struct Vetted {
    pub route: Arc<Route>,
    /// `None` unless the bridge itself prompts the model.
    pub first_request_bytes: Option<usize>,
}

pub struct Trial {
    pub(super) bridge: Arc<Bridge>,
    pub(super) request: Arc<Request>,
    pub(super) vetted: Vetted,
    /// Without an engine or an image, a trial still gets its result: this failure.
    pub(super) runtime: Result<Runtime, OurFailure>,
    /// Set if `--pull` has to bring an image. Until it has, `runtime` is only what earlier pulls tell.
    pub(super) pull: Option<PullTicket>,
}
