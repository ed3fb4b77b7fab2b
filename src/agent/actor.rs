//! What every agent acts on, and what it leaves behind besides the working copy.

use std::sync::Arc;

use super::session::Session;
use crate::clock::Clock;
use crate::contract::Request;
use crate::model::Model;
use crate::sandbox::Sandbox;
use crate::tree::WorkingCopy;

/// The request's agent, with all that it acts on.
pub struct Actor<'a> {
    pub request: &'a Request,
    pub model: &'a Arc<Model>,
    pub sandbox: &'a Sandbox,
    pub working_copy: &'a WorkingCopy,
    pub clock: &'a Clock,
    /// Only a command agent uses it.
    pub session: &'a Session,
}

/// It is filled in as the agent goes, so a stop loses none of it.
#[derive(Default)]
pub struct Notes {
    pub summary: Option<String>,
    /// The `completion` agent's answer.
    pub output: Option<String>,
    /// How many of the sandbox's OOM kills the agent has had the chance to deal with.
    pub oom_kills_known: u64,
    pub exit_status: Option<i32>,
    pub oracle_output: Option<Vec<u8>>,
}
