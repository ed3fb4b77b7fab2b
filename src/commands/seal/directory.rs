//! Reads a directory for `seal`, and says on stderr what it skips.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::fs::{self, FileType};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use ignore::WalkBuilder;

use crate::contract::{
    INSTRUCTION, MAX_FILES, MAX_LINE_BYTES, SCHEMA_VERSION, SafePath, WITHHELD_SEGMENTS, is_executable,
};

/// Templates hold no secrets, and tests often need them.
const ENV_TEMPLATES: [&str; 4] = [".example", ".sample", ".template", ".dist"];
const MAX_NAMED: usize = 10;

/// The files by their path in the package.
pub fn read(root: &Path) -> Result<BTreeMap<String, Vec<u8>>> {
    let root = root.canonicalize()?;
    ensure!(root.is_dir(), "it is not a directory");
    let in_git = root.ancestors().any(|directory| directory.join(".git").exists());
    let (unignored, tracked) = (unignored(&root, in_git)?, if in_git { tracked(&root) } else { HashSet::new() });
    let (mut files, mut bytes, mut ignored, mut demoted) = (BTreeMap::new(), 0, Vec::new(), Vec::new());
    let mut unread = vec![root.clone()];
    while let Some(directory) = unread.pop() {
        let mut entries = fs::read_dir(&directory)?.collect::<Result<Vec<_>, _>>()?;
        entries.sort_by_cached_key(fs::DirEntry::file_name);
        for entry in entries {
            let (full_path, kind) = (entry.path(), entry.file_type()?);
            let path = full_path.strip_prefix(&root)?;
            let name = path.to_string_lossy().into_owned();
            if entry.file_name() == ".git" {
                continue;
            } else if !unignored.contains(&full_path) && !tracked.contains(&full_path) {
                ignored.push(name);
            } else if let Some(why) = reason_to_skip(path, kind) {
                log::info!("skipped {name}: {why}");
            } else if !tracked.contains(&full_path) && is_own_output(&full_path) {
                log::info!("skipped {name}: it is the bridge's own output, which could show a model an earlier answer");
            } else if kind.is_dir() {
                unread.push(full_path);
            } else {
                let metadata = entry.metadata()?;
                bytes += metadata.len();
                ensure!(bytes < MAX_LINE_BYTES as u64, "it is over 256 MiB at {name}; list large files in .gitignore");
                ensure!(files.len() + 1 < MAX_FILES, "it has {MAX_FILES} files or more; list some in .gitignore");
                let content = fs::read(&full_path).with_context(|| name.clone())?;
                if metadata.mode() & 0o100 != 0 && !is_executable(&content) {
                    demoted.push(name.clone());
                }
                files.insert(format!("workspace/{name}"), content);
            }
        }
    }
    mention("skipped by .gitignore", &ignored);
    mention("not executable in the sandbox, for lack of a `#!`", &demoted);
    if files.is_empty() {
        log::info!("the repository has no files");
    }
    Ok(files)
}

fn mention(what: &str, names: &[String]) {
    match names.len() {
        0 => {}
        1..=MAX_NAMED => log::info!("{what}: {}", names.join(", ")),
        count => log::info!("{what}: {} and {} more", names[..MAX_NAMED].join(", "), count - MAX_NAMED),
    }
}

fn unignored(root: &Path, in_git: bool) -> Result<HashSet<PathBuf>> {
    let mut walk = WalkBuilder::new(root);
    walk.hidden(false).ignore(false).git_global(in_git).require_git(in_git).parents(in_git);
    walk.filter_entry(|entry| entry.file_name() != ".git");
    let entries = walk.build().take(10 * MAX_FILES).map(|entry| Ok(entry?.into_path()));
    let paths = entries.collect::<Result<HashSet<_>>>()?;
    ensure!(paths.len() < 10 * MAX_FILES, "it has far more than {MAX_FILES} files; list some in .gitignore");
    Ok(paths)
}

/// The files that git tracks, which it never ignores, and their directories.
fn tracked(root: &Path) -> HashSet<PathBuf> {
    let mut git = Command::new("git");
    // A repository's own `fsmonitor` would be a program of its choosing.
    let listed = git.args(["-c", "core.fsmonitor=false", "ls-files", "-z"]).current_dir(root).output();
    let mut paths = HashSet::new();
    for path in listed.map(|output| output.stdout).unwrap_or_default().split(|byte| *byte == 0) {
        root.join(OsStr::from_bytes(path)).ancestors().all(|path| paths.insert(path.to_owned()));
    }
    paths
}

/// An output directory, a file of request or result lines, or the file that this line is being written to.
fn is_own_output(path: &Path) -> bool {
    if path.extension().is_none_or(|extension| extension != "jsonl" && extension != "json") {
        return path.join("pier-bridge.json").exists();
    }
    let mut head = Vec::new();
    let _ = fs::File::open(path).and_then(|file| file.take(400).read_to_end(&mut head));
    let head = String::from_utf8_lossy(&head);
    (head.starts_with(r#"{"cell_id":"#) && head.contains(r#","outcome":{"kind":"#))
        || head.starts_with(&format!(r#"{{"schema_version":"{SCHEMA_VERSION}","#))
        || fs::read_link("/proc/self/fd/1").is_ok_and(|stdout| stdout == path)
}

fn reason_to_skip(path: &Path, kind: FileType) -> Option<String> {
    let name = path.file_name()?.to_string_lossy();
    let is_env = (name == ".envrc" || name.starts_with(".env.") || name.ends_with(".env"))
        && !ENV_TEMPLATES.iter().any(|template| name.ends_with(template));
    let why = match path.to_str() {
        _ if kind.is_symlink() => "a symlink",
        _ if !kind.is_file() && !kind.is_dir() => "a special file",
        _ if is_env && (kind.is_file() || name == ".env") => "it can hold secrets",
        _ if WITHHELD_SEGMENTS.contains(&&*name) => "a model must not see it",
        None => "its name is not UTF-8",
        Some(INSTRUCTION) => "the task has this name",
        Some(path) => return SafePath::new(format!("workspace/{path}")).err().map(|why| format!("its path {why}")),
    };
    Some(why.into())
}
