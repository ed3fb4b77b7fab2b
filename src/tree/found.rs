//! The image's own repository as it was found: which files git would have taken, and a stamp of each.
//!
//! It is made before the agent starts and kept on the host, so nothing in the sandbox can change it.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};

use super::directory::{Directory, RawPath, git_can_hold, is_environment};
use super::ignores::{Ignores, Place};
use crate::frames::{Kind, Listing, Stat, Unlisted};

#[derive(Default)]
pub struct Found {
    /// Regular files and symlinks.
    pub files: HashMap<RawPath, Stat>,
    pub directories: HashSet<RawPath>,
    /// No patch may touch these, or it would not apply to the image.
    pub left_out: HashSet<RawPath>,
    /// For the root and each repository in it, the rules that no `.gitignore` of the tree holds.
    pub outer_ignores: HashMap<RawPath, Ignores>,
}

/// The walk that makes a `Found`.
pub struct Survey {
    pub found: Found,
    pub unlisted: VecDeque<Directory>,
    tracked: BTreeSet<Vec<u8>>,
}

impl Survey {
    pub fn new() -> Self {
        Self { found: Found::default(), unlisted: [Directory::default()].into(), tracked: BTreeSet::new() }
    }

    /// `tracked` are paths from the working copy's root. It must come before the visit to `directory`.
    pub fn add_repository(&mut self, directory: RawPath, tracked: Vec<Vec<u8>>, ignores: Ignores) {
        self.tracked.extend(tracked);
        self.found.outer_ignores.insert(directory, ignores);
    }

    pub fn visit(&mut self, mut directory: Directory, listing: Result<Listing, Unlisted>) {
        let listing = match listing {
            Ok(listing) if !(directory.untracked && is_environment(&listing)) => listing,
            _ => {
                self.found.left_out.insert(directory.path);
                return;
            }
        };
        let outer = self.found.outer_ignores.get(&directory.path).unwrap_or(&directory.ignores);
        directory.ignores = outer.with(Place::directory(&directory.path), &listing.gitignore);
        for (name, stat) in listing.entries {
            self.visit_entry(&directory, directory.path_of(&name), stat);
        }
        self.found.directories.insert(directory.path);
    }

    fn visit_entry(&mut self, directory: &Directory, path: RawPath, stat: Stat) {
        let is_directory = stat.kind == Kind::Directory;
        // A submodule is tracked by its own path.
        let is_named = self.tracked.contains(&path[..]);
        let is_tracked = is_named || (is_directory && self.tracks_files_in(&path));
        let ignored = !is_named && directory.ignores_entry(&path, stat.kind, is_tracked);
        if (ignored && !is_tracked) || stat.kind == Kind::Unreadable || !git_can_hold(&path, stat.kind) {
            self.found.left_out.insert(path);
        } else if is_directory {
            let ignores = directory.ignores.clone();
            self.unlisted.push_back(Directory { path, ignores, ignored, untracked: !is_tracked });
        } else {
            self.found.files.insert(path, stat);
        }
    }

    fn tracks_files_in(&self, directory: &[u8]) -> bool {
        let prefix = [directory, b"/"].concat();
        self.tracked.range(prefix.clone()..).next().is_some_and(|path| path.starts_with(&prefix))
    }
}
