//! What a reading of the working copy has to say of it, beside the changes.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::baseline::Baseline;
use super::directory::parents;
use crate::contract::CandidateCause::{self, EscapingSymlink, OutOfScopeEdit, WorkspaceCapturePermission};
use crate::frames::Kind;

const MAX_NAMED_LEFT_OUT: usize = 1000;
const MAX_NAMED_LARGEST: usize = 5;
/// So that a few paths fit a reply to the model.
const MAX_NAMED_CHARACTERS: usize = 200;

#[derive(Clone, Debug, PartialEq)]
pub struct Offence {
    pub cause: CandidateCause,
    pub detail: String,
}

#[derive(Default)]
pub struct Findings {
    /// By path, since the first in byte order decides.
    offences: BTreeMap<String, Offence>,
    /// The first in byte order.
    left_out: BTreeSet<String>,
    left_out_count: usize,
}

impl Findings {
    /// `what` completes a sentence that starts with the path. A path's first offence stands.
    pub fn offend(&mut self, path: &[u8], cause: CandidateCause, what: &str) {
        let path = String::from_utf8_lossy(path).into_owned();
        let name = if path.is_empty() { "the working copy".into() } else { format!("{path:?}") };
        self.offences.entry(path).or_insert_with(|| Offence { cause, detail: format!("{name} {what}") });
    }

    pub fn offend_by_kind(&mut self, path: &[u8], kind: Kind) {
        match kind {
            Kind::Symlink => self.offend(path, EscapingSymlink, "is a symlink"),
            Kind::Special => self.offend(path, OutOfScopeEdit, "is a special file"),
            _ => self.offend(path, WorkspaceCapturePermission, "cannot be read"),
        }
    }

    pub fn offends(&self, path: &str) -> bool {
        self.offences.contains_key(path)
    }

    pub fn first_offence(&self) -> Option<&Offence> {
        self.offences.values().next()
    }

    pub fn leave_out(&mut self, path: &[u8], kind: Kind) {
        let slash = if kind == Kind::Directory { "/" } else { "" };
        self.left_out.insert(format!("{}{slash}", String::from_utf8_lossy(path)));
        self.left_out_count += 1;
        if self.left_out.len() > MAX_NAMED_LEFT_OUT {
            self.left_out.pop_last();
        }
    }

    pub fn into_left_out(self) -> Vec<String> {
        let unnamed = self.left_out_count.saturating_sub(MAX_NAMED_LEFT_OUT);
        let rest = (unnamed > 0).then(|| format!("[and {unnamed} more]"));
        self.left_out.into_iter().chain(rest).collect()
    }
}

/// Names what weighs most, with each new directory as a whole.
pub fn name_largest<'a>(baseline: &Baseline, weights: impl Iterator<Item = (&'a [u8], u64)>, unit: &str) -> String {
    let mut sums = HashMap::new();
    for (path, weight) in weights {
        let new_directory = parents(path).find(|parent| !baseline.has_directory(parent));
        let group = new_directory.map_or(path, |directory| &path[..=directory.len()]);
        let sum: &mut u64 = sums.entry(group).or_default();
        *sum = sum.saturating_add(weight);
    }
    let mut sums: Vec<_> = sums.into_iter().collect();
    sums.sort_by_key(|(group, sum)| (std::cmp::Reverse(*sum), *group));
    let describe = |(group, sum): &(&[u8], u64)| {
        let name: String = String::from_utf8_lossy(group).chars().take(MAX_NAMED_CHARACTERS).collect();
        format!("{name:?} ({sum} {unit})")
    };
    sums.iter().take(MAX_NAMED_LARGEST).map(describe).collect::<Vec<_>>().join(", ")
}
