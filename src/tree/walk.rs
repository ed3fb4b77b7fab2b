//! Reads the final tree out of the sandbox, moving only what changed, and checks it against the tree and scope rules.

use std::collections::{BTreeMap, HashSet};

use bytes::Bytes;

use super::ignored::Ignored;
use super::submission::Submission;
use crate::contract::CandidateCause::{self, *};
use crate::contract::{MAX_AGGREGATE_BYTES, MAX_ARTIFACT_BYTES, Package, Request, SafePath, Stop, as_text};
use crate::frames::{self, Entry, Listing};
use crate::sandbox::{Loss, Sandbox};

const MAX_NEW_ENTRIES: usize = 4096;
const MAX_NAMED_LEFT_OUT: usize = 1000;
/// Small, since the guest holds a batch in the sandbox's own memory.
const BATCH_BYTES: u64 = 1 << 20;
const PROTECTED_NAMES: [&str; 6] =
    ["package.json", "package-lock.json", "bun.lock", "bun.lockb", "bunfig.toml", "tsconfig.json"];

#[derive(Default)]
pub struct Capture {
    /// The changes that could be read and put into a patch.
    pub submission: Submission,
    pub offence: Option<Stop>,
    pub rejected: BTreeMap<SafePath, Vec<u8>>,
    pub left_out: Vec<String>,
}

pub async fn read(sandbox: &Sandbox, request: &Request) -> Result<Capture, Loss> {
    let mut walk = Walk::new(request);
    // Level by level, so that nothing under an ignored directory is even listed.
    while !walk.unlisted.is_empty() {
        let directories = std::mem::take(&mut walk.unlisted);
        let names = directories.iter().map(|directory| directory.path.clone()).collect();
        let listings: Option<Vec<Listing>> = sandbox.demand(frames::List(names)).await?;
        match listings.filter(|listings| listings.len() == directories.len()) {
            Some(listings) => {
                directories.iter().zip(listings).for_each(|(directory, listing)| walk.visit(directory, listing))
            }
            None => walk.stop_at_entry_limit(directories),
        }
        if walk.new_entries > MAX_NEW_ENTRIES {
            walk.stop_at_entry_limit(Vec::new());
        }
    }
    let mut contents = Vec::new();
    for batch in walk.batches() {
        let names = batch.iter().map(|path| path.to_string()).collect();
        let fetched: Vec<Option<Bytes>> = sandbox.demand(frames::Fetch(names)).await?;
        contents.extend(batch.into_iter().zip(fetched.into_iter().chain(std::iter::repeat(None))));
    }
    Ok(walk.finish(contents, &request.agent.writable_prefixes))
}

struct Directory {
    path: String,
    /// It is only listed for the package's files in it.
    ignored: bool,
}

struct Walk<'a> {
    package: &'a Package,
    ignored: Ignored<'a>,
    unlisted: Vec<Directory>,
    /// The package's files that are still there, changed or not.
    present: HashSet<&'a str>,
    /// Directories whose content is unknown, so nothing under them counts as deleted.
    unread: HashSet<String>,
    changed: BTreeMap<SafePath, u64>,
    new_entries: usize,
    /// By path, so that the first in byte order decides.
    offences: BTreeMap<String, Stop>,
    left_out: Vec<String>,
}

impl<'a> Walk<'a> {
    fn new(request: &'a Request) -> Self {
        Self {
            package: &request.package,
            ignored: Ignored::new(request),
            unlisted: vec![Directory { path: String::new(), ignored: false }],
            present: HashSet::new(),
            unread: HashSet::new(),
            changed: BTreeMap::new(),
            new_entries: 0,
            offences: BTreeMap::new(),
            left_out: Vec::new(),
        }
    }

    fn offend(&mut self, path: &str, cause: CandidateCause, what: &str) {
        let name = if path.is_empty() { "the working copy".into() } else { format!("{path:?}") };
        self.offences.entry(path.to_owned()).or_insert_with(|| cause.because(format!("{name} {what}")));
    }

    fn offend_by_kind(&mut self, path: &str, entry: Entry) {
        match entry {
            Entry::Symlink => self.offend(path, EscapingSymlink, "is a symlink"),
            Entry::Special => self.offend(path, OutOfScopeEdit, "is a special file"),
            _ => self.offend(path, WorkspaceCapturePermission, "cannot be read"),
        }
    }

    /// Edits of the package's own files are still returned, as far as they have been seen.
    fn stop_at_entry_limit(&mut self, unlisted: Vec<Directory>) {
        self.offend("", EntryLimit, &format!("has more than {MAX_NEW_ENTRIES} new entries"));
        self.unread.extend(unlisted.into_iter().chain(self.unlisted.drain(..)).map(|directory| directory.path));
        self.changed.retain(|path, _| self.package.repository.contains_key(path));
    }

    fn visit(&mut self, directory: &Directory, listing: Listing) {
        match listing {
            Ok(entries) => entries.into_iter().for_each(|(name, entry)| self.visit_entry(directory, &name, entry)),
            Err(found) => {
                self.offend_by_kind(&directory.path, found);
                self.unread.insert(directory.path.clone());
            }
        }
    }

    fn visit_entry(&mut self, directory: &Directory, raw_name: &[u8], entry: Entry) {
        let name = String::from_utf8_lossy(raw_name);
        let path = if directory.path.is_empty() { name.to_string() } else { format!("{}/{name}", directory.path) };
        let (is_directory, is_utf8) = (entry == Entry::Directory, name.as_bytes() == raw_name);
        let original = self.package.repository.get_key_value(&*path).filter(|_| is_utf8 && !is_directory);
        let is_new = original.is_none() && !(is_utf8 && is_directory && self.package.has_directory(&path));
        let ignored = (is_new || is_directory) && (directory.ignored || self.ignored.has(&path, is_directory));
        if path == ".git" || (is_new && ignored) {
            return self.left_out.push(if is_directory { path + "/" } else { path });
        }
        self.new_entries += usize::from(is_new);
        self.present.extend(original.map(|(path, _)| &**path));
        let safe = match SafePath::new(&path) {
            _ if !is_utf8 => return self.offend(&path, NonUtf8Path, "is not UTF-8"),
            _ if name == ".git" => return self.offend(&path, OutOfScopeEdit, "is a nested repository"),
            Err(why) => return self.offend(&path, Traversal, why),
            Ok(safe) => safe,
        };
        match entry {
            Entry::Directory => self.unlisted.push(Directory { path, ignored }),
            Entry::File { size, linked, as_in_workspace } => {
                if linked {
                    self.offend(&path, HardLinkSubmission, "is a hard link");
                }
                if as_in_workspace && !is_new {
                    return;
                }
                if size > MAX_ARTIFACT_BYTES as u64 {
                    self.offend(
                        &path,
                        OversizedArtifact,
                        &format!("has {size} bytes; the limit is {MAX_ARTIFACT_BYTES}"),
                    );
                } else {
                    self.changed.insert(safe, size);
                }
            }
            other => self.offend_by_kind(&path, other),
        }
    }

    /// The changed files, as far as they can be returned.
    fn batches(&mut self) -> Vec<Vec<SafePath>> {
        let mut batches: Vec<Vec<SafePath>> = Vec::new();
        let (mut total, mut in_batch) = (0, u64::MAX);
        for (path, size) in std::mem::take(&mut self.changed) {
            total += size;
            if total > MAX_AGGREGATE_BYTES as u64 {
                let what = format!("takes the changed files over {MAX_AGGREGATE_BYTES} bytes");
                self.offend(&path, AggregateArtifactLimit, &what);
                break;
            }
            in_batch = in_batch.saturating_add(size);
            match batches.last_mut() {
                Some(batch) if in_batch <= BATCH_BYTES => batch.push(path),
                _ => {
                    in_batch = size;
                    batches.push(vec![path]);
                }
            }
        }
        batches
    }

    fn finish(mut self, contents: Vec<(SafePath, Option<Bytes>)>, writable_prefixes: &[String]) -> Capture {
        let mut capture = Capture::default();
        let is_unread =
            |path: &SafePath| path.directories().chain([""]).any(|directory| self.unread.contains(directory));
        let deleted =
            self.package.repository.keys().filter(|path| !self.present.contains(&***path) && !is_unread(path));
        capture.submission.0.extend(deleted.map(|path| (path.clone(), None)));
        for (path, content) in &contents {
            match content.as_deref().map(as_text) {
                None => self.offend_by_kind(path, Entry::Unreadable),
                Some(None) => self.offend(path, BinaryPayload, "has a NUL or is not UTF-8"),
                Some(Some(text)) => drop(capture.submission.0.insert(path.clone(), Some(text.to_owned()))),
            }
        }
        let out_of_scope = |path: &SafePath| scope_offence(path, writable_prefixes);
        let offends = |path: &SafePath| self.offences.contains_key(&**path) || out_of_scope(path).is_some();
        let offenders = contents.into_iter().filter(|(path, _)| offends(path));
        capture.rejected = offenders.filter_map(|(path, content)| Some((path, content?.into()))).collect();
        capture.offence =
            self.offences.into_values().next().or_else(|| capture.submission.0.keys().find_map(out_of_scope));

        self.left_out.sort();
        let unnamed = self.left_out.len().saturating_sub(MAX_NAMED_LEFT_OUT);
        self.left_out.truncate(MAX_NAMED_LEFT_OUT);
        self.left_out.extend((unnamed > 0).then(|| format!("[and {unnamed} more]")));
        Capture { left_out: self.left_out, ..capture }
    }
}

fn scope_offence(path: &SafePath, writable_prefixes: &[String]) -> Option<Stop> {
    if writable_prefixes.is_empty() {
        None
    } else if PROTECTED_NAMES.contains(&path.base_name()) {
        Some(Tampering.because(format!("{:?} configures the build or the tests", &**path)))
    } else if writable_prefixes.iter().any(|prefix| path.starts_with(prefix)) {
        None
    } else {
        let cause = if path.starts_with("tests/") { Tampering } else { OutOfScopeEdit };
        Some(cause.because(format!("{:?} is outside agent.writable_prefixes", &**path)))
    }
}
