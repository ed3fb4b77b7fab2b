//! `pier-bridge export`: a Pier task directory and `TrialConfig` for each request line.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::check::answer_each_line;
use crate::contract::RejectionCause::{DuplicateCell, InvalidRequest};
use crate::contract::{INSTRUCTION, Rejection, Request, is_executable};
use crate::model::Routes;

const WORKTREE: &str = "submission/worktree";
// Only root can write to the log directories that Pier mounts. Pier keeps the container alive with a command of its
// own, and does not clear an entrypoint.
const DOCKERFILE_AFTER_FROM: &str = "COPY files/ /\nUSER root\nENTRYPOINT []\n";

pub fn run(directory: &Path, image: Option<&str>, routes: &Routes) -> Result<ExitCode> {
    let image = image.context("export needs --image: the locked image, which each task starts from")?;
    check_image_name(image)?;
    let root = fs::create_dir_all(directory).and_then(|()| directory.canonicalize());
    let root = root.with_context(|| format!("cannot create {}", directory.display()))?;
    ensure!(root.to_str().is_some(), "{} is not UTF-8, so a TrialConfig cannot name it", root.display());

    answer_each_line(routes, |request| export(&root, image, request))
}

/// The name goes into a Dockerfile, where a space, a newline or a `$` would mean something.
fn check_image_name(image: &str) -> Result<()> {
    let is_name = image.starts_with(|first: char| first.is_ascii_alphanumeric())
        && image.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-/:@".contains(&byte));
    ensure!(is_name, "--image {image:?} is not an image name, which has only letters, digits and _.-/:@");
    ensure!(!image.starts_with("sha256:"), "--image {image} is an id, and a Dockerfile needs a name; tag the image");
    Ok(())
}

fn export(root: &Path, image: &str, request: &Request) -> Result<Result<(), Rejection>> {
    let task = root.join(request.cell.trial_name());
    if task.symlink_metadata().is_ok() {
        let detail = format!("cell_id: {} exists; remove it, or export to another directory", task.display());
        return Ok(Err(DuplicateCell.because(detail)));
    }
    let write = || {
        // Renamed last, so that a task which exists is whole.
        let partial = tempfile::Builder::new().prefix(".partial-").tempdir_in(root)?;
        write_task(partial.path(), image, request)?;
        fs::write(task.with_added_extension("json"), format!("{:#}\n", trial_config(root, &task, request)))?;
        fs::rename(partial.path(), &task)
    };
    match write() {
        Err(error) if error.kind() == ErrorKind::InvalidFilename => {
            Ok(Err(InvalidRequest
                .because(format!("cell_id or a package path does not fit under {}: {error}", root.display()))))
        }
        written => written.map(Ok).with_context(|| format!("cannot write {}", task.display())),
    }
}

fn write_task(task: &Path, image: &str, request: &Request) -> io::Result<()> {
    let (package, environment) = (&request.package, task.join("environment"));
    fs::create_dir(&environment)?;
    fs::write(task.join("task.toml"), task_toml(request))?;
    fs::write(task.join(INSTRUCTION), &package.instruction)?;
    fs::write(environment.join("Dockerfile"), format!("FROM {image}\n{DOCKERFILE_AFTER_FROM}"))?;
    // Further down, where a repository's own Dockerfile or compose file means nothing to Pier.
    let files = environment.join("files");
    create_directories(&files.join(WORKTREE))?;
    for (path, text) in package.task_files() {
        write_file(&files.join("workspace").join(path), text.as_bytes())?;
    }
    for (path, content) in &package.repository {
        write_file(&files.join("workspace").join(&**path), content)?;
        write_file(&files.join(WORKTREE).join(&**path), content)?;
    }
    Ok(())
}

/// Modes go into the image, so they must not depend on the umask.
fn write_file(path: &Path, content: &[u8]) -> io::Result<()> {
    path.parent().map_or(Ok(()), create_directories)?;
    fs::write(path, content)?;
    fs::set_permissions(path, Permissions::from_mode(if is_executable(content) { 0o755 } else { 0o644 }))
}

fn create_directories(path: &Path) -> io::Result<()> {
    let missing: Vec<_> = path.ancestors().take_while(|directory| !directory.exists()).collect();
    fs::create_dir_all(path)?;
    missing.into_iter().try_for_each(|directory| fs::set_permissions(directory, Permissions::from_mode(0o755)))
}

fn task_toml(request: &Request) -> String {
    let (cell_id, package_digest) = (request.cell.to_string(), request.package.digest.to_string());
    let (timeout_s, cpus, memory_mb) = (request.limits.timeout_s, whole_cpus(request), request.limits.memory_mb);
    let workdir = format!("/{WORKTREE}");
    let table = toml::toml! {
        schema_version = "1.2"

        [metadata]
        cell_id = cell_id
        package_digest = package_digest

        [agent]
        network_mode = "no-network"
        timeout_sec = timeout_s

        [environment]
        network_mode = "no-network"
        cpus = cpus
        memory_mb = memory_mb
        workdir = workdir
    };
    table.to_string()
}

fn trial_config(root: &Path, task: &Path, request: &Request) -> Value {
    let Request { cell, route, limits, .. } = request;
    json!({
        "task": {"path": task},
        "trial_name": cell.trial_name(),
        "trials_dir": root.join("trials"),
        "agent": {
            "name": "mini-swe-agent",
            "model_name": route.model,
            "kwargs": {"provider": route.provider},
            "override_timeout_sec": limits.timeout_s,
            "max_timeout_sec": limits.timeout_s,
        },
        "environment": {
            "type": "docker",
            "override_cpus": whole_cpus(request),
            "override_memory_mb": limits.memory_mb,
            // Pier's default teardown deletes the image that it ran.
            "delete": false,
        },
        "verifier": {"disable": true},
    })
}

fn whole_cpus(request: &Request) -> u32 {
    (request.limits.cpu as u32).max(1)
}
