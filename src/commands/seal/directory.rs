//! Reads a directory for `seal`, and says on stderr what it skips.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::fs::{self, FileType};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use ignore::WalkBuilder;

use crate::contract::{INSTRUCTION, MAX_FILES, MAX_LINE_BYTES, SafePath, WITHHELD_SEGMENTS};

/// Templates hold no secrets, and tests often need them.
const ENV_TEMPLATES: [&str; 4] = [".example", ".sample", ".template", ".dist"];
const MAX_NAMED_IGNORED: usize = 10;

/// The files by their path in the package.
pub fn read(root: &Path) -> Result<BTreeMap<String, Vec<u8>>> {
    let root = root.canonicalize()?;
    ensure!(root.is_dir(), "it is not a directory");
    let wanted = not_ignored(&root)?;
    let (mut files, mut bytes, mut ignored) = (BTreeMap::new(), 0, Vec::new());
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
            } else if !wanted.contains(&full_path) {
                ignored.push(name);
            } else if let Some(why) = reason_to_skip(path, kind) {
                log::info!("skipped {name}: {why}");
            } else if kind.is_dir() {
                unread.push(full_path);
            } else {
                bytes += entry.metadata()?.len();
                ensure!(bytes < MAX_LINE_BYTES as u64, "it is over 256 MiB at {name}; list large files in .gitignore");
                ensure!(files.len() + 1 < MAX_FILES, "it has {MAX_FILES} files or more; list some in .gitignore");
                files.insert(format!("workspace/{name}"), fs::read(&full_path).context(name)?);
            }
        }
    }
    if !ignored.is_empty() {
        let more = ignored.len().checked_sub(MAX_NAMED_IGNORED + 1).map(|more| format!(" and {} more", more + 1));
        ignored.truncate(MAX_NAMED_IGNORED);
        log::info!("skipped by .gitignore: {}{}", ignored.join(", "), more.unwrap_or_default());
    }
    Ok(files)
}

/// The files and directories that git would not ignore.
fn not_ignored(root: &Path) -> Result<HashSet<PathBuf>> {
    let in_git = root.ancestors().any(|directory| directory.join(".git").exists());
    let mut walk = WalkBuilder::new(root);
    walk.hidden(false).ignore(false).git_global(in_git).require_git(in_git).parents(in_git);
    walk.filter_entry(|entry| entry.file_name() != ".git");
    let entries = walk.build().take(10 * MAX_FILES).map(|entry| Ok(entry?.into_path()));
    let mut paths = entries.collect::<Result<HashSet<_>>>()?;
    ensure!(paths.len() < 10 * MAX_FILES, "it has far more than {MAX_FILES} files; list some in .gitignore");

    // Git never ignores a file that it tracks. A repository's own `fsmonitor` would be a program of its choosing.
    let mut git = Command::new("git");
    git.args(["-c", "core.fsmonitor=false", "ls-files", "-z", "--cached", "--ignored", "--exclude-standard"]);
    let tracked = in_git.then(|| git.current_dir(root).output().ok()).flatten().map(|output| output.stdout);
    for path in tracked.unwrap_or_default().split(|byte| *byte == 0) {
        paths.extend(root.join(OsStr::from_bytes(path)).ancestors().map(Path::to_owned));
    }
    Ok(paths)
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
