//! The tree that the agent started from.

use std::sync::Arc;

use super::directory::RawPath;
use super::found::Found;
use super::ignores::Ignores;
use crate::contract::{Entry, Mode, Tree, has_directory};
use crate::frames::{Kind, Stat};

#[derive(Clone)]
pub enum Baseline {
    Package(Arc<Tree>),
    /// Its contents are not known until they are fetched from an untouched sandbox.
    Image(Arc<Found>),
}

/// A regular file or a symlink of the baseline.
#[derive(Clone, Copy)]
pub enum Original<'a> {
    Packaged(&'a Entry),
    Found(&'a Stat),
}

impl Baseline {
    pub fn file(&self, path: &[u8]) -> Option<Original<'_>> {
        match self {
            Self::Package(tree) => {
                let entry = tree.get(str::from_utf8(path).ok()?)?;
                (entry.mode != Mode::EmptyDirectory).then_some(Original::Packaged(entry))
            }
            Self::Image(found) => found.files.get(path).map(Original::Found),
        }
    }

    pub fn has_directory(&self, path: &[u8]) -> bool {
        match self {
            Self::Package(tree) => str::from_utf8(path).is_ok_and(|path| has_directory(tree, path)),
            Self::Image(found) => found.directories.contains(path),
        }
    }

    /// The paths of its files that `is_wanted`.
    pub fn paths(&self, is_wanted: impl Fn(&[u8]) -> bool) -> Vec<RawPath> {
        match self {
            Self::Package(tree) => {
                let files = tree.iter().filter(|(_, entry)| entry.mode != Mode::EmptyDirectory);
                let paths = files.map(|(path, _)| path.as_bytes());
                paths.filter(|path| is_wanted(path)).map(RawPath::copy_from_slice).collect()
            }
            Self::Image(found) => found.files.keys().filter(|path| is_wanted(path)).cloned().collect(),
        }
    }

    /// The image has it, and git would not have taken it.
    pub fn left_out(&self, path: &[u8]) -> bool {
        matches!(self, Self::Image(found) if found.left_out.contains(path))
    }

    /// Present if the directory was the root of a repository, where the rules from further out end.
    pub fn outer_ignores(&self, directory: &[u8]) -> Option<&Ignores> {
        match self {
            Self::Package(_) => None,
            Self::Image(found) => found.outer_ignores.get(directory),
        }
    }
}

impl Original<'_> {
    pub fn size(self) -> u64 {
        match self {
            Self::Packaged(entry) => entry.content.len() as u64,
            Self::Found(stat) => stat.size,
        }
    }

    pub fn mode(self) -> Mode {
        match self {
            Self::Packaged(entry) => entry.mode,
            Self::Found(stat) => mode_of(stat.kind),
        }
    }

    /// Whether its content is known to be that of `now`.
    pub fn has_content_of(self, now: &Stat) -> bool {
        match self {
            Self::Packaged(_) => now.as_in_package,
            Self::Found(stat) => stat.stamp == now.stamp && stat.size == now.size,
        }
    }
}

/// For a regular file or a symlink.
pub fn mode_of(kind: Kind) -> Mode {
    match kind {
        Kind::Executable => Mode::Executable,
        Kind::Symlink => Mode::Symlink,
        _ => Mode::File,
    }
}
