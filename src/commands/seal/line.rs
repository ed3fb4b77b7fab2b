//! The request line, which is read back as the bridge will read it before it is printed.

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Serialize;

use super::agent::AgentTemplate;
use super::files::{PackedFiles, digest};
use super::limits::LimitFlags;
use crate::commands::failed::Failed;
use crate::contract::{
    CellId, Collect, Environment, Limits, Line, MAX_LINE_BYTES, Ref, Rejection, RouteName, SCHEMA_VERSION,
    SeparateVerifier, Variables, parse_line,
};
use crate::model::Routes;
use crate::serve::write_line;
use crate::trial;

/// A later repeat has a longer cell id.
const REPEAT_DIGITS: usize = 20;

/// What all the lines of one `seal` share.
pub struct Sealer<'a> {
    pub routes: &'a Routes,
    pub agent: AgentTemplate,
    pub limits: &'a LimitFlags,
    /// `--image`, which wins over a task's own.
    pub image: Option<&'a str>,
    pub repeats: u32,
}

/// What one task puts into its lines.
#[derive(Serialize)]
pub struct Task {
    pub limits: Limits,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub environment: Option<Environment>,
    pub package: PackedFiles,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub verifier: Option<Verifier>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub solution: Option<PackedFiles>,
    /// Goes into the oracle's `agent.env`.
    #[serde(skip)]
    pub solution_env: Variables,
}

#[derive(Serialize)]
pub struct Verifier {
    pub timeout_s: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    #[serde(skip_serializing_if = "Variables::is_empty")]
    pub env: Variables,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub collect: Vec<Collect>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub separate: Option<SeparateVerifier>,
    pub files: PackedFiles,
}

/// A line that `check` accepts.
#[derive(Serialize)]
pub struct Sealed {
    schema_version: &'static str,
    cell_id: String,
    package_digest: Ref,
    #[serde(skip_serializing_if = "Option::is_none")]
    model_route: Option<RouteName>,
    agent: serde_json::Value,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    verify: bool,
    #[serde(flatten)]
    task: Task,
}

impl Task {
    /// A task that nothing grades.
    pub fn ungraded(limits: Limits, environment: Option<Environment>, package: PackedFiles) -> Self {
        Self { limits, environment, package, verifier: None, solution: None, solution_env: Variables::new() }
    }
}

impl Sealer<'_> {
    pub fn seal(&self, cell: &CellId, task: Task) -> Result<Sealed> {
        let mut agent = self.agent.clone();
        agent.env.extend(task.solution_env.clone());
        let sealed = Sealed {
            schema_version: SCHEMA_VERSION,
            cell_id: cell.to_string(),
            package_digest: digest(&task.package),
            agent: agent.to_wire(),
            model_route: agent.route,
            verify: task.verifier.is_some(),
            task,
        };
        self.check(&sealed)?;
        Ok(sealed)
    }

    fn check(&self, sealed: &Sealed) -> Result<()> {
        let refused = |rejection: Rejection| anyhow!("the bridge would reject this request: {}", rejection.detail);
        let line = serde_json::to_vec(sealed)?;
        ensure!(
            line.len() + REPEAT_DIGITS <= MAX_LINE_BYTES,
            "the request would be over 256 MiB; leave large files out"
        );
        match parse_line(&line) {
            Line::Request(request) => trial::check_for_a_live_run(self.routes, &request).map(drop).map_err(refused),
            Line::Refused(line) => Err(refused(line.rejection)),
            Line::Cancel(_) => bail!("a request was read as a cancel"),
        }
    }

    /// Prints the line once for each repeat, counting up from that of `first`.
    pub fn print(&self, first: &CellId, mut sealed: Sealed) -> Result<()> {
        let (subject, arm, digits) = first.parts();
        for step in 0..self.repeats {
            if step > 0 {
                let repeat: u64 =
                    digits.parse().with_context(|| format!("--repeats cannot count up from w{digits}"))?;
                sealed.cell_id = format!("{subject}:{arm}:w{}", u128::from(repeat) + u128::from(step));
            }
            write_line(&sealed).context("cannot write to stdout").context(Failed)?;
        }
        Ok(())
    }
}
