//! The scripted provider, the request builder, the runner and the test images.

pub mod bridge;
pub mod docker;
pub mod mock;
pub mod proxy;
pub mod request;

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

pub use bridge::{Bridge, KEY, Line};
pub use mock::{Mock, Reply, call, completion, run, submit};
pub use request::Request;
pub use serde_json::{Value, json};

/// Skips the test, loudly, unless the engine or the image is there.
macro_rules! need {
    ($what:expr) => {
        match $what {
            Some(it) => it,
            None => return,
        }
    };
}

pub fn eventually(what: &str, within: Duration, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < within, "not within {within:?}: {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

pub fn soon(what: &str, holds: impl FnMut() -> bool) {
    eventually(what, Duration::from_secs(60), holds);
}

pub fn write_files(root: &Path, files: impl IntoIterator<Item = (impl AsRef<Path>, impl AsRef<[u8]>)>) {
    for (path, content) in files {
        let path = root.join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content).unwrap();
    }
}

pub type Tree = std::collections::BTreeMap<String, Vec<u8>>;

pub fn read_tree(root: &Path) -> Tree {
    let files = ignore::WalkBuilder::new(root).standard_filters(false).build().map(Result::unwrap);
    let files = files.filter(|entry| entry.file_type().unwrap().is_file()).map(|entry| entry.into_path());
    files
        .map(|path| (path.strip_prefix(root).unwrap().to_str().unwrap().into(), std::fs::read(&path).unwrap()))
        .collect()
}

/// The tree that real `git apply` makes of `baseline`.
pub fn git_apply(baseline: &Tree, patch: &str) -> Tree {
    let directory = tempfile::tempdir().unwrap();
    let root = directory.path().join("repository");
    std::fs::create_dir(&root).unwrap();
    write_files(&root, baseline);
    std::fs::write(directory.path().join("patch"), patch).unwrap();
    if !patch.is_empty() {
        let mut git = Command::new("git");
        git.args(["apply", "../patch"]).current_dir(&root).env("GIT_CONFIG_GLOBAL", "/dev/null");
        let output = git.env("GIT_CEILING_DIRECTORIES", directory.path()).output().unwrap();
        assert!(output.status.success(), "{}\n{patch}", String::from_utf8_lossy(&output.stderr));
    }
    read_tree(&root)
}
