//! `pier-bridge export`: a Pier task directory and `TrialConfig` for each request line.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::check::answer_each_line;
use crate::contract::RejectionCause::{DuplicateCell, InvalidRequest};
use crate::contract::{Entry, Environment, INSTRUCTION, Limits, Mode, Rejection, Request};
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
    if request.environment != Environment::default() || !request.agent.calls_a_model() {
        let detail =
            "environment, agent: export writes tasks for a model on a package in --image, with no `environment`";
        return Ok(Err(InvalidRequest.because(detail)));
    }
    let task = root.join(request.cell.trial_name());
    if task.symlink_metadata().is_ok() {
        let detail = format!("cell_id: {} exists; remove it, or export to another directory", task.display());
        return Ok(Err(DuplicateCell.because(detail)));
    }
    let write = || {
        // Renamed last, so that a task which exists is whole.
        let partial = tempfile::Builder::new().prefix(".partial-").tempdir_in(root)?;
        write_task(partial.path(), image, request)?;
        // So is this, which replaces a symlink of that name and does not follow it.
        let config = partial.path().join("config.json");
        fs::write(&config, format!("{:#}\n", trial_config(root, &task, request)))?;
        fs::rename(config, task.with_added_extension("json"))?;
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
    let package = &request.package;
    let environment = task.join("environment");
    fs::create_dir(&environment)?;
    fs::write(task.join("task.toml"), task_toml(request))?;
    fs::write(task.join(INSTRUCTION), &package.instruction)?;
    fs::write(environment.join("Dockerfile"), format!("FROM {image}\n{DOCKERFILE_AFTER_FROM}"))?;
    // Further down, where a repository's own Dockerfile or compose file means nothing to Pier.
    let files = environment.join("files");
    let mut entries = Vec::new();
    for (path, text) in package.task_files() {
        entries.push((files.join("workspace").join(path), Entry { mode: Mode::File, content: text.to_owned().into() }));
    }
    for (path, entry) in package.repository.iter() {
        entries.push((files.join(WORKTREE).join(&**path), entry.clone()));
        // In `/workspace`, the task has this name.
        if &**path != INSTRUCTION {
            entries.push((files.join("workspace").join(&**path), entry.clone()));
        }
    }
    // Every directory comes first, so that no path leads through a symlink even where the file system folds case.
    create_directories(&files.join(WORKTREE))?;
    for (path, _) in &entries {
        create_directories(path.parent().unwrap_or(&files))?;
    }
    for (path, entry) in &entries {
        create_entry(path, entry)?;
    }
    Ok(())
}

/// Modes go into the image, so they must not depend on the umask.
fn create_entry(path: &Path, entry: &Entry) -> io::Result<()> {
    let mode = match entry.mode {
        Mode::File => 0o644,
        Mode::Executable => 0o755,
        Mode::Symlink => return symlink(OsStr::from_bytes(&entry.content), path),
        Mode::EmptyDirectory => return create_directory(path),
    };
    let mut file = File::create_new(path)?;
    file.write_all(&entry.content)?;
    file.set_permissions(Permissions::from_mode(mode))
}

fn create_directories(path: &Path) -> io::Result<()> {
    let missing: Vec<_> = path.ancestors().take_while(|directory| !directory.exists()).collect();
    for directory in missing.into_iter().rev() {
        create_directory(directory)?;
    }
    Ok(())
}

fn create_directory(path: &Path) -> io::Result<()> {
    fs::create_dir(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o755))
}

fn task_toml(request: &Request) -> String {
    let cell_id = request.cell.to_string();
    let package_digest = request.package.digest.to_string();
    let Limits { timeout_s, memory_mb, .. } = request.limits;
    let cpus = whole_cpus(request);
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
