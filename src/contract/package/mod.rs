//! The sealed package: all that a trial can see.

mod entry;
mod tree;

use std::fmt;
use std::sync::Arc;

pub use entry::{Entry, Mode, WireEntry, as_text};
pub use tree::{Tree, entries_digest, files_digest, has_directory, package_digest, tree_digest};

use super::digest::Ref;
use super::path::SafePath;
use super::rejection::Rejection;
use super::rejection::RejectionCause::{InvalidPackage, PackageDigestMismatch, PackageTooLarge};
use super::strict::UniqueMap;

pub const INSTRUCTION: &str = "instruction.md";
pub const CONTRACT: &str = "submission/CONTRACT.md";
pub const MAX_FILES: usize = 100_000;
/// Names under which graders keep what a model must not see.
pub const WITHHELD_SEGMENTS: [&str; 3] = ["hidden_tests", "hidden-tests", "reference_solutions"];

pub type WirePackage = UniqueMap<WireEntry, { MAX_FILES + 1 }>;

pub struct Package {
    pub digest: Ref,
    pub instruction: String,
    pub contract: Option<String>,
    /// What was under `workspace/`, without that prefix.
    pub repository: Arc<Tree>,
}

/// A tmpfs stores whole pages.
pub fn bytes_on_tmpfs(files: impl Iterator<Item = impl AsRef<[u8]>>) -> u64 {
    files.map(|content| content.as_ref().len().next_multiple_of(4096) as u64).sum()
}

impl Package {
    pub(super) fn unseal(wire: WirePackage, claimed: &Ref, bound: bool) -> Result<Self, Rejection> {
        if bound && let Some((name, _)) = wire.0.iter().find(|(_, content)| !matches!(content, WireEntry::Text(_))) {
            let why = "is an object, such as base64, which only a request without `exchange` may use";
            return Err(invalid("package", name, why));
        }
        let entries = read_entries("package", wire)?;
        let digest = entries_digest(entries.iter().map(|(path, entry)| (&**path, entry)));
        let package = Self::sort_out(entries, digest)?;
        check_layout("package", "workspace/", &package.repository)?;
        package.check_task_files(bound)?;
        if package.digest != *claimed {
            let detail = format!("package_digest: is {claimed}, but the digest of `package` is {}", package.digest);
            return Err(PackageDigestMismatch.because(detail));
        }
        Ok(package)
    }

    fn sort_out(entries: Vec<(SafePath, Entry)>, digest: Ref) -> Result<Self, Rejection> {
        let mut instruction = String::new();
        let mut contract = None;
        let mut repository = Vec::new();
        for (path, entry) in entries {
            let refuse = |why: &str| invalid("package", &path, why);
            if path.split('/').any(|segment| WITHHELD_SEGMENTS.contains(&segment)) {
                return Err(refuse(&format!("has a segment of {WITHHELD_SEGMENTS:?}, which no model may see")));
            }
            match (&*path, path.strip_prefix("workspace/")) {
                (INSTRUCTION, _) => instruction = task_text(entry).map_err(refuse)?,
                (CONTRACT, _) => contract = Some(task_text(entry).map_err(refuse)?),
                (_, Some(inner)) => repository.push((SafePath::new(inner).map_err(refuse)?, entry)),
                _ => return Err(refuse(&format!("is not {INSTRUCTION}, {CONTRACT} or under workspace/"))),
            }
        }
        if instruction.trim().is_empty() {
            return Err(invalid("package", INSTRUCTION, "is missing or blank; it must hold the task"));
        }
        Ok(Self { digest, instruction, contract, repository: Arc::new(Tree::from_iter(repository)) })
    }

    /// The task's files and the repository share one directory once `workspace/` is stripped. Only an unbound
    /// repository's own `instruction.md` can step aside there.
    fn check_task_files(&self, bound: bool) -> Result<(), Rejection> {
        let is_file = |path: &str| self.repository.get(path).is_some_and(|entry| entry.mode != Mode::EmptyDirectory);
        let meeting = if self.has_directory(INSTRUCTION) || (bound && is_file(INSTRUCTION)) {
            INSTRUCTION
        } else if self.contract.is_some() && (self.has_directory(CONTRACT) || is_file(CONTRACT)) {
            CONTRACT
        } else if self.contract.is_some() && self.repository.contains_key("submission") {
            "submission"
        } else {
            return Ok(());
        };
        let why = "would meet a file of the task once `workspace/` is stripped; rename it";
        Err(invalid("package", &format!("workspace/{meeting}"), why))
    }

    /// The files that are not part of the repository.
    pub fn task_files(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let contract = self.contract.as_deref().map(|text| (CONTRACT, text));
        [(INSTRUCTION, self.instruction.as_str())].into_iter().chain(contract)
    }

    pub fn has_directory(&self, directory: &str) -> bool {
        has_directory(&self.repository, directory)
    }

    /// What the working copy takes up.
    pub fn bytes_on_tmpfs(&self) -> u64 {
        bytes_on_tmpfs(self.repository.values().map(|entry| &entry.content))
    }
}

/// The files of a verifier or a solution.
pub(super) fn unseal_files(field: &str, wire: WirePackage) -> Result<Tree, Rejection> {
    let tree = Tree::from_iter(read_entries(field, wire)?);
    check_layout(field, "", &tree)?;
    Ok(tree)
}

fn read_entries(field: &str, wire: WirePackage) -> Result<Vec<(SafePath, Entry)>, Rejection> {
    if wire.0.len() > MAX_FILES {
        return Err(PackageTooLarge.because(format!("{field}: has more than {MAX_FILES} files")));
    }
    let mut entries = Vec::with_capacity(wire.0.len());
    for (name, content) in wire.0 {
        let path = SafePath::new(&name).map_err(|why| invalid(field, &name, why))?;
        let entry = Entry::try_from(content).map_err(|why| invalid(field, &name, why))?;
        entries.push((path, entry));
    }
    Ok(entries)
}

/// No entry lies under another, so writing a tree never leads through one of its symlinks.
fn check_layout(field: &str, prefix: &str, tree: &Tree) -> Result<(), Rejection> {
    for path in tree.keys() {
        if let Some(other) = path.directories().find(|directory| tree.contains_key(*directory)) {
            let why = format!("needs {other:?} to be a directory, but that is an entry of its own");
            return Err(invalid(field, &format!("{prefix}{path}"), why));
        }
    }
    Ok(())
}

fn task_text(entry: Entry) -> Result<String, &'static str> {
    match entry.mode {
        Mode::File | Mode::Executable => String::from_utf8(entry.content.into()).map_err(|_| "is not UTF-8"),
        Mode::Symlink | Mode::EmptyDirectory => Err("is not a regular file"),
    }
}

fn invalid(field: &str, path: &str, why: impl fmt::Display) -> Rejection {
    InvalidPackage.because(format!("{field}: the path {path:?} {why}"))
}
