//! Turns what was fetched into changes, judges them, and writes their patch.

use std::collections::BTreeMap;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::baseline::{Baseline, Original, mode_of};
use super::directory::{RawPath, base_name};
use super::findings::{Findings, Offence, name_largest};
use super::patch::{self, Change};
use super::submission::Submission;
use super::walk::Walked;
use crate::contract::CandidateCause::{
    AggregateArtifactLimit, BinaryPayload, OutOfScopeEdit, OversizedArtifact, Tampering,
};
use crate::contract::{Entry, MAX_AGGREGATE_BYTES, MAX_ARTIFACT_BYTES, SafePath, Stop, as_text};
use crate::frames::Kind;

/// Of an image's files that were changed or deleted.
const MAX_ORIGINAL_BYTES: u64 = 256_000_000;
const PROTECTED_NAMES: [&str; 6] =
    ["package.json", "package-lock.json", "bun.lock", "bun.lockb", "bunfig.toml", "tsconfig.json"];

/// The final tree, as far as it could be read.
#[derive(Default)]
pub struct Capture {
    pub submission: Submission,
    pub offence: Option<Stop>,
    /// The offending files.
    pub rejected: BTreeMap<SafePath, Vec<u8>>,
    pub left_out: Vec<String>,
}

/// Paths, with their sizes.
pub type Wanted = Vec<(RawPath, u64)>;
/// It lacks a file that could not be read.
pub type Contents = BTreeMap<RawPath, Bytes>;

pub struct Judge {
    pub baseline: Baseline,
    pub is_strict: bool,
    writable_prefixes: Vec<String>,
    /// The check at `submit` and the capture after it mostly see the same files, and a diff can take seconds.
    last_patch: Mutex<Option<(NewEntries, WrittenPatch)>>,
}

/// All that a patch depends on, since the baseline stays.
type NewEntries = Vec<(RawPath, Option<Entry>)>;

#[derive(Clone)]
struct WrittenPatch {
    text: String,
    oversized: Option<Offence>,
}

/// The changes of a working copy, with all that stands against returning them.
pub struct Judged {
    submission: Submission,
    findings: Findings,
    rejected: BTreeMap<SafePath, Vec<u8>>,
    out_of_scope: Option<Offence>,
    oversized: Option<Offence>,
}

impl Judge {
    pub fn new(baseline: Baseline, is_strict: bool, writable_prefixes: Vec<String>) -> Self {
        Self { baseline, is_strict, writable_prefixes, last_patch: Mutex::default() }
    }

    /// Whether the patch fits, whatever the files hold.
    pub fn surely_fits(&self, walked: &Walked) -> bool {
        // With lines of one byte, signs and hunk headers make a patch nearly five times its files.
        let most_bytes = |path: &RawPath, new_size: u64| {
            let old_size = self.baseline.file(path).map_or(0, Original::size);
            let headers = 32 * path.len() as u64 + 500;
            old_size.saturating_add(new_size).saturating_mul(5).saturating_add(headers)
        };
        let changed = walked.suspects.iter().map(|(path, stat)| most_bytes(path, stat.size));
        let deleted = walked.deleted.iter().map(|path| most_bytes(path, 0));
        changed.chain(deleted).fold(0, u64::saturating_add) <= MAX_ARTIFACT_BYTES as u64
    }

    /// Drops the changes that there is no room to fetch, which is an offence.
    pub fn limit(&self, mut walked: Walked) -> Walked {
        if self.is_strict {
            limit_strictly(&mut walked);
        } else {
            self.limit_new_contents(&mut walked);
            self.limit_originals(&mut walked);
        }
        walked
    }

    fn limit_new_contents(&self, walked: &mut Walked) {
        let sizes = || walked.suspects.iter().map(|(path, stat)| (&path[..], stat.size));
        if total(sizes()) > MAX_AGGREGATE_BYTES as u64 {
            let largest = name_largest(&self.baseline, sizes(), "bytes");
            let what =
                format!("has over {MAX_AGGREGATE_BYTES} bytes of new and changed files; the largest are {largest}");
            walked.findings.offend(b"", AggregateArtifactLimit, &what);
            // The edits that fit are still returned.
            let mut room = MAX_AGGREGATE_BYTES as u64;
            walked.suspects.retain(|path, stat| self.baseline.file(path).is_some() && take(&mut room, stat.size));
        }
    }

    fn limit_originals(&self, walked: &mut Walked) {
        let originals = self.originals_to_fetch(walked);
        let sizes = || originals.iter().map(|(path, size)| (&path[..], *size));
        if total(sizes()) > MAX_ORIGINAL_BYTES {
            let largest = name_largest(&self.baseline, sizes(), "bytes");
            let what =
                format!("has lost over {MAX_ORIGINAL_BYTES} bytes of the image's files; the largest were {largest}");
            walked.findings.offend(b"", AggregateArtifactLimit, &what);
            walked.deleted.clear();
            let mut room = MAX_ORIGINAL_BYTES;
            walked.suspects.retain(|path, _| take(&mut room, self.baseline.file(path).map_or(0, Original::size)));
        }
    }

    pub fn originals_to_fetch(&self, walked: &Walked) -> Wanted {
        let found = |path: &RawPath| match self.baseline.file(path)? {
            Original::Found(stat) => Some((path.clone(), stat.size)),
            Original::Packaged(_) => None,
        };
        walked.suspects.keys().chain(&walked.deleted).filter_map(found).collect()
    }

    /// What it returns after `give_up` is worthless.
    pub fn judge(&self, walked: Walked, now: &Contents, originals: &Contents, give_up: &CancellationToken) -> Judged {
        let Walked { suspects, deleted, mut findings } = walked;
        let mut news: Vec<_> = deleted.into_iter().map(|path| (path, None)).collect();
        for (path, stat) in suspects {
            match now.get(&path).cloned() {
                None => findings.offend_by_kind(&path, Kind::Unreadable),
                Some(content) if !self.is_strict => {
                    news.push((path, Some(Entry { mode: mode_of(stat.kind), content })))
                }
                Some(content) if as_text(&content).is_some() => news.push((path, Some(Entry::plain(content)))),
                Some(_) => findings.offend(&path, BinaryPayload, "has a NUL or is not UTF-8"),
            }
        }
        let mut changes = BTreeMap::new();
        for (path, new) in news {
            let old = match (self.baseline.file(&path), originals.get(&path).cloned()) {
                (None, _) => None,
                (Some(Original::Packaged(entry)), _) => Some(entry.clone()),
                (Some(original), Some(content)) => Some(Entry { mode: original.mode(), content }),
                // The agent's user could not read it as it was found either.
                (Some(_), None) => {
                    findings.leave_out(&path, Kind::File);
                    continue;
                }
            };
            if old != new {
                changes.insert(path, Change { old, new });
            }
        }
        let out_of_scope = changes.keys().find_map(|path| self.scope_offence(path));
        let rejected = self.offending_files(now, &changes, &findings);
        let WrittenPatch { text: patch, oversized } = self.patch_for(&changes, give_up);
        let package = match &self.baseline {
            Baseline::Package(tree) => tree.clone(),
            Baseline::Image(_) => Default::default(),
        };
        Judged { submission: Submission { package, changes, patch }, findings, rejected, out_of_scope, oversized }
    }

    fn offending_files(
        &self,
        now: &Contents,
        changes: &BTreeMap<RawPath, Change>,
        findings: &Findings,
    ) -> BTreeMap<SafePath, Vec<u8>> {
        let mut files = BTreeMap::new();
        for (path, content) in now {
            let Some(safe) = SafePath::from_bytes(path) else { continue };
            let is_symlink = changes.get(path).and_then(|change| change.new.as_ref()).is_some_and(Entry::is_symlink);
            if !is_symlink && (findings.offends(&safe) || self.scope_offence(path).is_some()) {
                files.insert(safe, content.to_vec());
            }
        }
        files
    }

    fn scope_offence(&self, path: &[u8]) -> Option<Offence> {
        if self.writable_prefixes.is_empty() {
            return None;
        }
        let name = String::from_utf8_lossy(path);
        if PROTECTED_NAMES.iter().any(|protected| protected.as_bytes() == base_name(path)) {
            return Some(Offence { cause: Tampering, detail: format!("{name:?} configures the build or the tests") });
        }
        if self.writable_prefixes.iter().any(|prefix| path.starts_with(prefix.as_bytes())) {
            return None;
        }
        let cause = if path.starts_with(b"tests/") { Tampering } else { OutOfScopeEdit };
        Some(Offence { cause, detail: format!("{name:?} is outside agent.writable_prefixes") })
    }

    fn patch_for(&self, changes: &BTreeMap<RawPath, Change>, give_up: &CancellationToken) -> WrittenPatch {
        let entries: NewEntries = changes.iter().map(|(path, change)| (path.clone(), change.new.clone())).collect();
        if let Some((last_entries, patch)) = &*self.last_patch.lock()
            && *last_entries == entries
        {
            return patch.clone();
        }
        let patch = self.write_patch(changes, give_up);
        if !give_up.is_cancelled() {
            *self.last_patch.lock() = Some((entries, patch.clone()));
        }
        patch
    }

    /// Under the strict rules, the patch's size is judged with the other artifacts.
    fn write_patch(&self, changes: &BTreeMap<RawPath, Change>, give_up: &CancellationToken) -> WrittenPatch {
        let mut parts = Vec::new();
        for (path, change) in changes.iter().take_while(|_| !give_up.is_cancelled()) {
            parts.push(PatchPart { path, change, text: self.write_part(path, change, give_up) });
        }
        let bytes = |parts: &[PatchPart]| parts.iter().map(|part| part.text.len()).sum::<usize>();
        if !self.is_strict && bytes(&parts) > MAX_ARTIFACT_BYTES {
            for part in &mut parts {
                if let Change { old: Some(old), new: None } = part.change {
                    part.text = patch::write_short_deletion(part.path, old);
                }
            }
        }
        let mut oversized = None;
        if !self.is_strict && bytes(&parts) > MAX_ARTIFACT_BYTES {
            let sizes = parts.iter().map(|part| (part.path, part.text.len() as u64));
            let detail = format!(
                "the patch would have {} bytes, and the limit is {MAX_ARTIFACT_BYTES}; its largest parts are {}",
                bytes(&parts),
                name_largest(&self.baseline, sizes, "bytes"),
            );
            oversized = Some(Offence { cause: OversizedArtifact, detail });
            // The edits that fit are still returned.
            let mut room = MAX_ARTIFACT_BYTES as u64;
            parts.retain(|part| part.change.old.is_some() && take(&mut room, part.text.len() as u64));
        }
        WrittenPatch { text: parts.into_iter().map(|part| part.text).collect(), oversized }
    }

    fn write_part(&self, path: &[u8], change: &Change, give_up: &CancellationToken) -> String {
        match change {
            // Its lines would never fit.
            Change { old: Some(old), new: None } if !self.is_strict && old.content.len() > MAX_ARTIFACT_BYTES => {
                patch::write_short_deletion(path, old)
            }
            _ => patch::write(path, change, give_up),
        }
    }
}

struct PatchPart<'a> {
    path: &'a [u8],
    change: &'a Change,
    text: String,
}

impl Judged {
    /// What keeps the changes from being returned at all.
    pub fn obstacle(&self) -> Option<&Offence> {
        self.findings.first_offence().or(self.oversized.as_ref())
    }

    pub fn into_capture(self) -> Capture {
        let offence = self.findings.first_offence().cloned().or(self.out_of_scope).or(self.oversized);
        Capture {
            submission: self.submission,
            offence: offence.map(|Offence { cause, detail }| cause.because(detail)),
            rejected: self.rejected,
            left_out: self.findings.into_left_out(),
        }
    }
}

fn limit_strictly(walked: &mut Walked) {
    let mut room = MAX_AGGREGATE_BYTES as u64;
    let first_over = walked.suspects.iter().find(|(_, stat)| !take(&mut room, stat.size));
    if let Some(path) = first_over.map(|(path, _)| path.clone()) {
        let what = format!("takes the changed files over {MAX_AGGREGATE_BYTES} bytes");
        walked.findings.offend(&path, AggregateArtifactLimit, &what);
        walked.suspects.split_off(&path);
    }
}

fn total<'a>(sizes: impl Iterator<Item = (&'a [u8], u64)>) -> u64 {
    sizes.map(|(_, size)| size).fold(0, u64::saturating_add)
}

/// Takes `size` out of `room`, if it is there.
fn take(room: &mut u64, size: u64) -> bool {
    let fits = size <= *room;
    if fits {
        *room -= size;
    }
    fits
}
