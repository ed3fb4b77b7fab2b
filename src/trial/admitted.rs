//! A request that may run, with all that was looked up for it.

use std::sync::Arc;

use super::bridge::Bridge;
use crate::contract::{OurFailure, Request};
use crate::model::Route;
use crate::sandbox::{Engine, Image};

pub struct Trial {
    pub(super) bridge: Arc<Bridge>,
    pub(super) request: Arc<Request>,
    pub(super) route: Arc<Route>,
    /// Without an engine or an image, a trial still gets its result: this failure.
    pub(super) runtime: Result<Runtime, OurFailure>,
}

/// What a trial runs on.
pub struct Runtime {
    pub engine: Arc<Engine>,
    pub image: Arc<Image>,
    /// Only for a separate verifier that names one.
    pub verifier_image: Option<Arc<Image>>,
}
