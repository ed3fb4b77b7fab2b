//! Reads a directory for `seal`, and says on stderr what it skips.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use ignore::{DirEntry, WalkBuilder};

use crate::contract::{INSTRUCTION, MAX_FILES, MAX_LINE_BYTES, SafePath, WITHHELD_SEGMENTS};

/// Templates hold no secrets, and tests often need them.
const ENV_TEMPLATES: [&str; 4] = [".example", ".sample", ".template", ".dist"];

/// The files by their path in the package.
pub fn read(root: &Path) -> Result<BTreeMap<String, Vec<u8>>> {
    ensure!(std::fs::metadata(root)?.is_dir(), "it is not a directory");
    let mut walk = WalkBuilder::new(root);
    // Only what a fresh clone would have too: rules from outside the repository would make the digest differ by machine.
    walk.hidden(false).ignore(false).git_global(false).require_git(is_in_git(root)).parents(is_in_git(root));
    let skipped = Arc::new(Mutex::new(BTreeMap::new()));
    let (noted, prefix) = (skipped.clone(), root.to_owned());
    walk.filter_entry(move |entry| {
        let path = entry.path().strip_prefix(&prefix).unwrap_or(entry.path());
        let Some(why) = reason_to_skip(entry, path) else { return true };
        noted.lock().unwrap_or_else(PoisonError::into_inner).insert(path.to_owned(), why);
        false
    });

    let (mut files, mut bytes) = (BTreeMap::new(), 0);
    for entry in walk.build() {
        let entry = entry?;
        if entry.depth() == 0 || entry.file_type().is_some_and(|kind| kind.is_dir()) {
            continue;
        }
        let path = entry.path().strip_prefix(root)?.to_string_lossy().into_owned();
        bytes += entry.metadata()?.len();
        ensure!(bytes < MAX_LINE_BYTES as u64, "it is over 256 MiB at {path}; list large files in .gitignore");
        ensure!(files.len() + 1 < MAX_FILES, "it has {MAX_FILES} files or more; list some in .gitignore");
        files.insert(format!("workspace/{path}"), std::fs::read(entry.path()).with_context(|| path.clone())?);
    }
    for (path, why) in skipped.lock().unwrap_or_else(PoisonError::into_inner).iter() {
        log::info!("skipped {}: {why}", path.display());
    }
    Ok(files)
}

fn is_in_git(root: &Path) -> bool {
    root.canonicalize().is_ok_and(|root| root.ancestors().any(|directory| directory.join(".git").exists()))
}

fn reason_to_skip(entry: &DirEntry, path: &Path) -> Option<String> {
    let (kind, name) = (entry.file_type()?, entry.file_name().to_string_lossy());
    let is_env = (name == ".env" || name == ".envrc" || name.starts_with(".env.") || name.ends_with(".env"))
        && !ENV_TEMPLATES.iter().any(|template| name.ends_with(template));
    let why = match path.to_str() {
        _ if name == ".git" => "git's own data",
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
