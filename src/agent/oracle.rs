//! The `oracle` agent: the task's reference solution.

use std::time::Duration;

use super::actor::Notes;
use crate::contract::CandidateCause::NonzeroExit;
use crate::contract::{OurFailure, Request, Stop};
use crate::frames::{Program, Run};
use crate::sandbox::{Sandbox, excerpt_to_bytes};

const SOLUTION: &str = "/solution";
const SCRIPT: &str = "solve.sh";
/// Of each end of its output.
const KEPT_OUTPUT_BYTES: usize = 1 << 20;

pub async fn run(request: &Request, sandbox: &Sandbox, notes: &mut Notes) -> Result<(), Stop> {
    sandbox.place_with_script(SOLUTION, &request.solution, SCRIPT).await?.map_err(OurFailure::ContainerStart)?;
    // The trial's own deadline ends it.
    let mut run = Run::new(Program::Script(format!("{SOLUTION}/{SCRIPT}")), Duration::MAX, KEPT_OUTPUT_BYTES);
    run.env.push(("DEBIAN_FRONTEND".into(), "noninteractive".into()));
    let ran = sandbox.ask(run).await?.map_err(OurFailure::ContainerStart)?;
    notes.oracle_output = Some(excerpt_to_bytes(&ran.output));
    notes.exit_status = ran.exit;
    match ran.exit {
        Some(0) | None => Ok(()),
        Some(status) => Err(NonzeroExit.because(format!("{SCRIPT} exited with status {status}"))),
    }
}
