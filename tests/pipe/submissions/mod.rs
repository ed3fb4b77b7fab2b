//! What the final tree may hold, and what `seal` and `export` carry.

mod as_git;
mod git_command;
mod in_place;
mod neighbours;
mod sealing;
mod strict;

use std::path::Path;
use std::process::Command;

use crate::support::*;

/// Runs a script on this machine, with no git configuration but the repository's.
#[track_caller]
fn bash(directory: &Path, script: &str) -> String {
    let mut bash = Command::new("timeout");
    bash.args(["120", "bash", "-ec", script]).current_dir(directory);
    bash.env("GIT_CONFIG_GLOBAL", "/dev/null").env("GIT_CONFIG_NOSYSTEM", "1").env("XDG_CONFIG_HOME", "/dev/null");
    for role in ["AUTHOR", "COMMITTER"] {
        bash.env(format!("GIT_{role}_NAME"), "test").env(format!("GIT_{role}_EMAIL"), "test@localhost");
    }
    let output = bash.output().unwrap();
    assert!(output.status.success(), "{script:.2000}\n{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into()
}

fn seal(directory: &Path, options: &[&str]) -> bridge::Finished {
    let usual = ["--task", "a", "--cell-id", "a:a:w0", "--model", request::MODEL, "--agent", "repository"];
    let bridge = Bridge::offline().env("GIT_CONFIG_GLOBAL", "/dev/null").env("XDG_CONFIG_HOME", "/dev/null");
    bridge.path("seal", directory).args(usual).args(options).feed("")
}

/// The request, with the repository that `seal` finds in the directory.
fn with_sealed(request: Request, directory: &Path) -> Request {
    let sealed = seal(directory, &[]);
    let line = sealed.lines.first().unwrap_or_else(|| panic!("{}", sealed.stderr));
    request.set("package", line["package"].clone()).set("package_digest", line["package_digest"].clone())
}

/// The paths that a patch names, where none needs quotes.
fn patched_paths(patch: &str) -> Vec<&str> {
    let headers = patch.lines().filter_map(|line| line.strip_prefix("diff --git a/"));
    let mut paths: Vec<_> = headers.map(|names| names.split(' ').next().unwrap()).collect();
    paths.dedup();
    paths
}

fn left_out(line: &Line) -> Vec<String> {
    serde_json::from_value(line.json("result.json")["left_out"].clone()).unwrap()
}
