//! The changes that an agent made, and the artifacts that state them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::directory::RawPath;
use super::patch::Change;
use crate::contract::CandidateCause::{AggregateArtifactLimit, OversizedArtifact, Traversal};
use crate::contract::RejectionCause::PackageTooLarge;
use crate::contract::{
    AgentKind, Artifacts, Entry, MAX_AGGREGATE_BYTES, MAX_ARTIFACT_BYTES, MAX_ARTIFACTS, ModelFailure, Outcome, Ref,
    Rejection, Request, SafePath, Stop, Tree, TreeRules, files_digest,
};

/// Kept free for the four JSON artifacts that every result has, at their smallest.
pub const RESERVED_BYTES: usize = 64_000;
const RESERVED_ARTIFACTS: usize = 4;
/// For a reward and a verifier's output, where `candidate_files/` can give way.
const SPARE_ARTIFACTS: usize = 4;
const SPARE_BYTES: usize = 64_000;

#[derive(Default)]
pub struct Submission {
    /// The package's repository, which is empty for one in place.
    pub(super) package: Arc<Tree>,
    pub(super) changes: BTreeMap<RawPath, Change>,
    pub(super) patch: String,
}

/// The outcome and the artifacts that only a candidate has.
pub struct Candidate {
    pub outcome: Outcome,
    pub artifacts: Artifacts,
    /// How many text files found no room under `candidate_files/`.
    pub files_omitted: usize,
}

/// In byte order of path.
type FilesByPath<'a> = BTreeMap<&'a [u8], &'a Entry>;

impl Submission {
    /// `None` if it is too large for an artifact.
    pub fn fitting_patch(&self) -> Option<&str> {
        (self.patch.len() <= MAX_ARTIFACT_BYTES).then_some(&self.patch)
    }

    /// Fails if the artifacts do not fit the limits. It hashes the whole package, so it blocks.
    pub fn candidate(&self, request: &Request, output: Option<&str>) -> Result<Candidate, Stop> {
        let rules = &request.rules;
        let before = self.files(|change| &change.old);
        let after = self.files(|change| &change.new);
        let tree_digest = files_digest(after.iter().map(|(path, entry)| (*path, *entry)));
        let digest_text = tree_digest.to_string();
        let mut fixed = vec![("candidate.patch", &*self.patch), ("tree-digest.txt", &digest_text)];
        fixed.extend(output.map(|output| ("output", output)));

        let is_listed = |path: &[u8]| rules.returns_every_file || self.changes.contains_key(path);
        let listed = after.iter().filter(|(path, _)| is_listed(path));
        let mut files_omitted = 0;
        let artifacts = if rules.tree == TreeRules::Git {
            let texts: Vec<_> = listed.filter_map(|(path, entry)| returnable_text(path, entry)).collect();
            match bundle(&texts, &fixed) {
                Ok(artifacts) if leaves_spare_room(&artifacts) => artifacts,
                // The patch says it all.
                _ => {
                    files_omitted = texts.len();
                    bundle(&[], &fixed)?
                }
            }
        } else {
            // Nothing is lost: under these rules, all that is listed is UTF-8 with a safe path.
            let text = |bytes| str::from_utf8(bytes).unwrap_or_default();
            bundle(&listed.map(|(path, entry)| (text(path), text(&entry.content))).collect::<Vec<_>>(), &fixed)?
        };
        let outcome = Outcome::Candidate {
            patch_ref: Ref::of(&self.patch),
            tree_digest,
            baseline_tree_digest: files_digest(before),
        };
        Ok(Candidate { outcome, artifacts, files_omitted })
    }

    /// The package's files, with one side of each change.
    fn files(&self, side: fn(&Change) -> &Option<Entry>) -> FilesByPath<'_> {
        let mut files: FilesByPath = self.package.iter().map(|(path, entry)| (path.as_bytes(), entry)).collect();
        for (path, change) in &self.changes {
            match side(change) {
                Some(entry) => files.insert(path, entry),
                None => files.remove(&path[..]),
            };
        }
        files
    }
}

fn returnable_text<'a>(path: &'a [u8], entry: &'a Entry) -> Option<(&'a str, &'a str)> {
    SafePath::from_bytes(path)?;
    Some((str::from_utf8(path).ok()?, entry.text()?))
}

fn leaves_spare_room(artifacts: &Artifacts) -> bool {
    let bytes: usize = artifacts.values().map(String::len).sum();
    artifacts.len() + RESERVED_ARTIFACTS + SPARE_ARTIFACTS <= MAX_ARTIFACTS
        && bytes + RESERVED_BYTES + SPARE_BYTES <= MAX_AGGREGATE_BYTES
}

/// `files` go under `candidate_files/`, and into the index.
fn bundle(files: &[(&str, &str)], fixed: &[(&str, &str)]) -> Result<Artifacts, Stop> {
    let index = serde_json::json!(files.iter().map(|(path, _)| path).collect::<Vec<_>>()).to_string();
    let files = files.iter().map(|(path, text)| (format!("candidate_files/{path}"), *text));
    let fixed = fixed.iter().map(|(name, text)| (name.to_string(), *text));
    let mut artifacts = Artifacts::new();
    let mut bytes = RESERVED_BYTES;
    for (name, text) in files.chain(fixed).chain([("candidate-index.json".into(), &*index)]) {
        let size = text.len();
        if size > MAX_ARTIFACT_BYTES {
            return Err(
                OversizedArtifact.because(format!("{name} has {size} bytes; the limit is {MAX_ARTIFACT_BYTES}"))
            );
        }
        bytes += size;
        if bytes > MAX_AGGREGATE_BYTES || artifacts.len() + RESERVED_ARTIFACTS >= MAX_ARTIFACTS {
            return Err(AggregateArtifactLimit.because(format!(
                "the artifacts would be more than {MAX_ARTIFACTS}, or have more than {MAX_AGGREGATE_BYTES} bytes"
            )));
        }
        let path = SafePath::new(&name).map_err(|why| Traversal.because(format!("the artifact {name} {why}")))?;
        artifacts.insert(path, text.to_owned());
    }
    Ok(artifacts)
}

/// A bound result returns every file, so a package can be too large before the agent has changed anything.
pub fn check_bound_package(request: &Request) -> Result<(), Rejection> {
    if !request.rules.returns_every_file {
        return Ok(());
    }
    let mut least = Submission { package: request.package.repository.clone(), ..Submission::default() };
    let output = matches!(request.agent.kind, AgentKind::Completion { .. }).then_some("x");
    if let Some(output) = output {
        least.changes.insert("output".into(), Change { old: None, new: Some(Entry::plain(output)) });
    }
    match least.candidate(request, output) {
        Err(Stop::Model(ModelFailure::Offence(_, why))) => {
            Err(PackageTooLarge.because(format!("package: a bound result returns every file, and {why}")))
        }
        _ => Ok(()),
    }
}
