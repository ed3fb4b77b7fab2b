//! A directory that a walk has come to, and what is left out of it.

use bytes::Bytes;
use gix_glob::pattern::Case;

use super::ignores::Ignores;
use crate::frames::{Kind, Listing};

/// Relative to the working copy, whose root is empty. Git takes names that are not UTF-8.
pub type RawPath = Bytes;

pub const CACHES: [&[u8]; 2] = [b"__pycache__", b".pytest_cache"];
/// By these, Python and conda know their environments.
const ENVIRONMENT_MARKS: [&[u8]; 2] = [b"pyvenv.cfg", b"conda-meta"];

#[derive(Clone, Default)]
pub struct Directory {
    pub path: RawPath,
    /// The rules that come from outside it.
    pub ignores: Ignores,
    /// It is ignored, and listed only because tracked files lie in it.
    pub ignored: bool,
    /// No tracked file lies in it.
    pub untracked: bool,
}

impl Directory {
    pub fn path_of(&self, name: &[u8]) -> RawPath {
        let slash: &[u8] = if self.path.is_empty() { b"" } else { b"/" };
        [&self.path, slash, name].concat().into()
    }

    /// Whether an untracked entry of it is ignored. Caches and `node_modules` are, unless a pattern says otherwise.
    pub fn ignores_entry(&self, path: &[u8], kind: Kind, holds_tracked_files: bool) -> bool {
        if self.ignored {
            return true;
        }
        let is_directory = kind == Kind::Directory;
        let name = base_name(path);
        let is_litter = is_directory && (CACHES.contains(&name) || (name == b"node_modules" && !holds_tracked_files));
        self.ignores.decide(path, is_directory, Case::Sensitive).unwrap_or(is_litter)
    }
}

pub fn is_environment(listing: &Listing) -> bool {
    listing.entries.iter().any(|(name, _)| ENVIRONMENT_MARKS.contains(&&name[..]))
}

pub fn is_repository(listing: &Listing) -> bool {
    listing.entries.iter().any(|(name, _)| name == ".git")
}

pub fn base_name(path: &[u8]) -> &[u8] {
    path.rsplit(|byte| *byte == b'/').next().unwrap_or_default()
}

/// `a` and `a/b`, for `a/b/c`.
pub fn parents(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    memchr::memchr_iter(b'/', path).map(|end| &path[..end])
}

/// Whether git could have it in a commit, and `git apply` would write it.
pub fn git_can_hold(path: &[u8], kind: Kind) -> bool {
    const PATH_MAX: usize = 4096;
    let name = String::from_utf8_lossy(base_name(path));
    let is_reserved = name.split('\\').any(crate::contract::names_git_directory)
        || (kind == Kind::Symlink && name.eq_ignore_ascii_case(".gitmodules"));
    kind != Kind::Special && path.len() < PATH_MAX && !is_reserved
}
