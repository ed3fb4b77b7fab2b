//! Decides, from listings alone, which entries of the final tree may have changed, are left out or break a rule.

use std::collections::{BTreeMap, HashSet, VecDeque};

use tokio_util::sync::CancellationToken;

use super::baseline::{Baseline, mode_of};
use super::directory::{Directory, RawPath, base_name, git_can_hold, is_environment, is_repository, parents};
use super::findings::{Findings, name_largest};
use super::ignores::Place;
use super::package_ignores::PackageIgnores;
use crate::contract::CandidateCause::{
    EntryLimit, HardLinkSubmission, NonUtf8Path, OutOfScopeEdit, OversizedArtifact, Traversal,
};
use crate::contract::{MAX_ARTIFACT_BYTES, SafePath};
use crate::frames::{Kind, Listing, Stat, Unlisted};

const MAX_NEW_ENTRIES_WHEN_STRICT: usize = 4096;
/// More files than this fit no patch, and neither do longer paths, each of which a patch names twice.
const MAX_NEW_ENTRIES: usize = 100_000;
const MAX_NEW_PATH_BYTES: usize = MAX_ARTIFACT_BYTES / 2;
/// In tries of a short pattern: some tens of seconds.
const MAX_IGNORE_WORK: usize = 2_000_000_000;

pub enum WalkRules {
    Strict(PackageIgnores),
    Git,
}

pub struct Walk {
    baseline: Baseline,
    rules: WalkRules,
    /// Breadth first, so that nothing under an ignored directory is even listed.
    pub unlisted: VecDeque<Directory>,
    /// The baseline's files that are still there, changed or not.
    present: HashSet<RawPath>,
    /// Directories whose content is unknown, so that nothing under them counts as deleted.
    unread: HashSet<RawPath>,
    suspects: BTreeMap<RawPath, Stat>,
    findings: Findings,
    new_entries: usize,
    new_path_bytes: usize,
    ignore_work: usize,
    /// A limit was passed, and nothing new is looked at any more.
    is_full: bool,
}

pub struct Walked {
    /// What is new, or not known to be unchanged.
    pub suspects: BTreeMap<RawPath, Stat>,
    pub deleted: Vec<RawPath>,
    pub findings: Findings,
}

impl Walk {
    pub fn new(baseline: Baseline, rules: WalkRules) -> Self {
        Self {
            baseline,
            rules,
            unlisted: [Directory::default()].into(),
            present: HashSet::new(),
            unread: HashSet::new(),
            suspects: BTreeMap::new(),
            findings: Findings::default(),
            new_entries: 0,
            new_path_bytes: 0,
            ignore_work: 0,
            is_full: false,
        }
    }

    /// Takes the listings of the first of `unlisted`.
    pub fn visit(&mut self, listings: Vec<Result<Listing, Unlisted>>, give_up: &CancellationToken) {
        let count = listings.len().min(self.unlisted.len());
        let directories: Vec<_> = self.unlisted.drain(..count).collect();
        for (directory, listing) in directories.into_iter().zip(listings) {
            match (listing, &self.rules) {
                (Err(why), _) => self.visit_unlisted(directory, why),
                (Ok(listing), WalkRules::Git) => self.visit_as_git(directory, listing, give_up),
                (Ok(listing), WalkRules::Strict(_)) => self.visit_strictly(&directory, listing),
            }
        }
        if matches!(self.rules, WalkRules::Strict(_)) && self.new_entries > MAX_NEW_ENTRIES_WHEN_STRICT {
            self.stop_strictly();
        }
    }

    pub fn finish(self) -> Walked {
        let is_unread = |path: &[u8]| parents(path).chain([&b""[..]]).any(|parent| self.unread.contains(parent));
        let deleted = self.baseline.paths(|path| !self.present.contains(path) && !is_unread(path));
        Walked { suspects: self.suspects, deleted, findings: self.findings }
    }

    fn visit_unlisted(&mut self, directory: Directory, why: Unlisted) {
        match (why, &self.rules) {
            (Unlisted::TooLarge, WalkRules::Strict(_)) => self.stop_strictly(),
            (Unlisted::TooLarge, WalkRules::Git) => {
                self.findings.offend(&directory.path, EntryLimit, "has too many entries to list");
            }
            // Git only warns of it.
            (Unlisted::Found(_), WalkRules::Git) if directory.untracked => {
                self.findings.leave_out(&directory.path, Kind::Directory);
            }
            (Unlisted::Found(kind), _) => self.findings.offend_by_kind(&directory.path, kind),
        }
        self.unread.insert(directory.path);
    }

    fn keep_only_edits(&mut self) {
        self.suspects.retain(|path, _| self.baseline.file(path).is_some());
    }
}

/// What `git add -A` would take.
impl Walk {
    fn visit_as_git(&mut self, mut directory: Directory, listing: Listing, give_up: &CancellationToken) {
        if directory.untracked && (is_repository(&listing) || is_environment(&listing)) {
            return self.findings.leave_out(&directory.path, Kind::Directory);
        }
        let outer = self.baseline.outer_ignores(&directory.path).unwrap_or(&directory.ignores);
        directory.ignores = outer.with(Place::directory(&directory.path), &listing.gitignore);
        for (name, stat) in listing.entries {
            if give_up.is_cancelled() {
                return;
            }
            let path = directory.path_of(&name);
            if self.baseline.left_out(&path) || !git_can_hold(&path, stat.kind) {
                self.findings.leave_out(&path, stat.kind);
            } else if stat.kind == Kind::Directory {
                self.visit_directory(&directory, path);
            } else {
                self.visit_file(&directory, path, stat);
            }
        }
    }

    fn visit_directory(&mut self, parent: &Directory, path: RawPath) {
        let untracked = !self.baseline.has_directory(&path);
        let ignored = if self.is_full {
            true
        } else if untracked {
            !self.takes_new(parent, &path, Kind::Directory)
        } else {
            // The rules of one repository have no say in another.
            self.baseline.outer_ignores(&path).is_none() && self.is_ignored(parent, &path, Kind::Directory, true)
        };
        if !(ignored && untracked) {
            self.unlisted.push_back(Directory { path, ignores: parent.ignores.clone(), ignored, untracked });
        }
    }

    fn visit_file(&mut self, parent: &Directory, path: RawPath, stat: Stat) {
        if let Some(original) = self.baseline.file(&path) {
            self.present.insert(path.clone());
            if original.has_content_of(&stat) && original.mode() == mode_of(stat.kind) {
                return;
            }
        } else if self.is_full || !self.takes_new(parent, &path, stat.kind) {
            return;
        }
        if stat.kind == Kind::Unreadable {
            return self.findings.offend_by_kind(&path, stat.kind);
        }
        self.suspects.insert(path, stat);
    }

    fn takes_new(&mut self, parent: &Directory, path: &[u8], kind: Kind) -> bool {
        if self.is_ignored(parent, path, kind, false) {
            self.findings.leave_out(path, kind);
            return false;
        }
        self.new_entries += 1;
        if kind != Kind::Directory {
            self.new_path_bytes += path.len();
        }
        if self.new_entries > MAX_NEW_ENTRIES || self.new_path_bytes > MAX_NEW_PATH_BYTES {
            let new_files = self.suspects.keys().filter(|path| self.baseline.file(path).is_none());
            let directories = self.unlisted.iter().map(|directory| &directory.path);
            let seen = new_files.chain(directories).map(|path| (&path[..], 1));
            let largest = name_largest(&self.baseline, seen, "or more");
            self.become_full(&format!("has more new entries than a patch can hold; the most are in {largest}"));
        }
        !self.is_full
    }

    fn is_ignored(&mut self, parent: &Directory, path: &[u8], kind: Kind, holds_tracked_files: bool) -> bool {
        self.ignore_work += parent.ignores.weight() * (1 + path.len() / 256);
        if self.ignore_work > MAX_IGNORE_WORK {
            self.become_full("has too many entries for the size of its .gitignore files");
        }
        parent.ignores_entry(path, kind, holds_tracked_files)
    }

    /// The walk goes on through the baseline's directories, so that the edits are still returned.
    fn become_full(&mut self, why: &str) {
        self.is_full = true;
        self.findings.offend(b"", EntryLimit, why);
        self.unlisted.retain(|directory| !directory.untracked);
        self.keep_only_edits();
    }
}

/// Assay's rules: regular files with safe names, whose modes do not count.
impl Walk {
    fn visit_strictly(&mut self, directory: &Directory, listing: Listing) {
        for (name, stat) in listing.entries {
            self.visit_entry_strictly(directory, directory.path_of(&name), stat);
        }
    }

    fn visit_entry_strictly(&mut self, directory: &Directory, path: RawPath, stat: Stat) {
        let WalkRules::Strict(package_ignores) = &self.rules else { return };
        let text = String::from_utf8_lossy(&path);
        let is_directory = stat.kind == Kind::Directory;
        let is_new =
            if is_directory { !self.baseline.has_directory(&path) } else { self.baseline.file(&path).is_none() };
        let ignored = (is_new || is_directory) && (directory.ignored || package_ignores.has(&text, is_directory));
        if path == ".git" || (is_new && ignored) {
            return self.findings.leave_out(&path, stat.kind);
        }
        if is_new {
            self.new_entries += 1;
        } else if !is_directory {
            self.present.insert(path.clone());
        }
        if text.as_bytes() != path {
            return self.findings.offend(&path, NonUtf8Path, "is not UTF-8");
        }
        if base_name(&path) == b".git" {
            return self.findings.offend(&path, OutOfScopeEdit, "is a nested repository");
        }
        if let Err(why) = SafePath::new(text) {
            return self.findings.offend(&path, Traversal, why);
        }
        let is_unchanged = stat.as_in_package && !is_new;
        match stat.kind {
            Kind::Directory => self.unlisted.push_back(Directory { path, ignored, ..Directory::default() }),
            Kind::File | Kind::Executable => self.visit_file_strictly(path, stat, is_unchanged),
            Kind::Symlink if is_unchanged => {}
            other => self.findings.offend_by_kind(&path, other),
        }
    }

    fn visit_file_strictly(&mut self, path: RawPath, stat: Stat, is_unchanged: bool) {
        if stat.linked {
            self.findings.offend(&path, HardLinkSubmission, "is a hard link");
        }
        if is_unchanged {
            return;
        }
        if stat.size > MAX_ARTIFACT_BYTES as u64 {
            let what = format!("has {} bytes; the limit is {MAX_ARTIFACT_BYTES}", stat.size);
            return self.findings.offend(&path, OversizedArtifact, &what);
        }
        self.suspects.insert(path, stat);
    }

    /// Edits of the package's own files are still returned, as far as they have been seen.
    fn stop_strictly(&mut self) {
        self.findings.offend(b"", EntryLimit, &format!("has more than {MAX_NEW_ENTRIES_WHEN_STRICT} new entries"));
        self.unread.extend(self.unlisted.drain(..).map(|directory| directory.path));
        self.keep_only_edits();
    }
}

#[cfg(test)]
mod tests;
