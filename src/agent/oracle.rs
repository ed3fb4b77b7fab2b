//! The `oracle` agent: the task's reference solution.

use crate::contract::{OurFailure, Request, Stop};
use crate::sandbox::Sandbox;

pub async fn run(_request: &Request, _sandbox: &Sandbox, _exit_status: &mut Option<i32>) -> Result<(), Stop> {
    Err(OurFailure::ContainerStart("the oracle needs a repository in place".into()).into())
}
