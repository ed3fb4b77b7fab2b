//! `--build`: makes an image from a task's Dockerfile, with the `docker` command.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};

use crate::contract::Ref;

const REPOSITORY: &str = "pier-bridge-task";
const SHOWN_LINES: usize = 20;

/// Returns a tag that is made of the image's id, so that a later build cannot change what a sealed line runs in.
pub fn build(context: &Path) -> Result<String> {
    log::info!("building {}", context.display());
    let printed = docker(Command::new("docker").args(["build", "--quiet", "--force-rm", "."]).current_dir(context))?;
    // Podman prints the digits alone.
    let id = format!("sha256:{}", printed.lines().last().unwrap_or_default().trim_start_matches("sha256:"));
    let id = Ref::try_from(id).map_err(anyhow::Error::msg).context("`docker build` printed no image id")?;
    let tag = format!("{REPOSITORY}:{}", &id.hex()[..16]);
    docker(Command::new("docker").args(["tag", &id.to_string(), &tag]))?;
    Ok(tag)
}

fn docker(command: &mut Command) -> Result<String> {
    let output = command.stdin(Stdio::null()).output().context("--build needs the `docker` command")?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
    }
    let complaint = String::from_utf8_lossy(&output.stderr);
    let lines: Vec<_> = complaint.lines().collect();
    for line in &lines[lines.len().saturating_sub(SHOWN_LINES)..] {
        log::error!("docker: {line}");
    }
    bail!("its build failed; Docker's last lines are above")
}
