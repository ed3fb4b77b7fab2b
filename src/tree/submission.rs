//! The changes that an agent made, and the artifacts that state them.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::patch::write_change;
use crate::contract::CandidateCause::{AggregateArtifactLimit, OversizedArtifact, Traversal};
use crate::contract::RejectionCause::PackageTooLarge;
use crate::contract::{
    AgentKind, Artifacts, MAX_AGGREGATE_BYTES, MAX_ARTIFACT_BYTES, MAX_ARTIFACTS, ModelFailure, Outcome, Ref,
    Rejection, Request, SafePath, Stop, Tree, tree_digest,
};

/// Kept free for the four JSON artifacts that every result has, at their smallest.
pub const RESERVED_BYTES: usize = 64_000;
pub const RESERVED_ARTIFACTS: usize = 4;

/// New text by path; `None` for a deleted file.
#[derive(Default)]
pub struct Submission(pub BTreeMap<SafePath, Option<String>>);

impl Submission {
    pub fn patch(&self, baseline: &Tree) -> String {
        let mut patch = String::new();
        for (path, new) in &self.0 {
            write_change(&mut patch, path, baseline.get(path).map(|old| &old[..]), new.as_deref());
        }
        patch
    }

    /// The outcome and the artifacts that only a candidate has, if they fit the limits.
    pub fn to_candidate(
        &self,
        baseline: &Tree,
        patch: &str,
        bound: bool,
        output: Option<&str>,
    ) -> Result<(Outcome, Artifacts), Stop> {
        let mut tree = baseline.clone();
        for (path, new) in &self.0 {
            match new {
                Some(text) => tree.insert(path.clone(), Bytes::from(text.clone())),
                None => tree.remove(path),
            };
        }
        let digest = tree_digest(&tree);
        let listed: Vec<_> = tree.iter().filter(|(path, _)| bound || self.0.contains_key(*path)).collect();
        let index = serde_json::json!(listed.iter().map(|(path, _)| path).collect::<Vec<_>>()).to_string();

        let files = listed.iter().map(|(path, content)| {
            // Nothing is lost: changes are text, and so is all of a bound package.
            (format!("candidate_files/{path}"), String::from_utf8_lossy(content))
        });
        let fixed =
            [("candidate.patch", patch), ("candidate-index.json", &index), ("tree-digest.txt", &digest.to_string())];
        let fixed = fixed.into_iter().chain(output.map(|output| ("output", output)));
        let mut artifacts = Artifacts::new();
        let mut bytes = RESERVED_BYTES;
        for (name, content) in files.chain(fixed.map(|(name, content)| (name.to_owned(), content.into()))) {
            bytes += content.len();
            if content.len() > MAX_ARTIFACT_BYTES {
                let size = content.len();
                return Err(
                    OversizedArtifact.because(format!("{name} has {size} bytes; the limit is {MAX_ARTIFACT_BYTES}"))
                );
            }
            if bytes > MAX_AGGREGATE_BYTES || artifacts.len() + RESERVED_ARTIFACTS >= MAX_ARTIFACTS {
                return Err(AggregateArtifactLimit.because(format!(
                    "the artifacts would be more than {MAX_ARTIFACTS}, or have more than {MAX_AGGREGATE_BYTES} bytes"
                )));
            }
            let path = SafePath::new(&name).map_err(|why| Traversal.because(format!("the artifact {name} {why}")))?;
            artifacts.insert(path, content.into_owned());
        }
        let outcome = Outcome::Candidate {
            patch_ref: Ref::of(patch),
            tree_digest: digest,
            baseline_tree_digest: tree_digest(baseline),
        };
        Ok((outcome, artifacts))
    }
}

/// A bound result returns every file, so a package can be too large before the agent has changed anything.
pub fn check_bound_package(request: &Request) -> Result<(), Rejection> {
    if !request.rules.returns_every_file {
        return Ok(());
    }
    let mut least = Submission::default();
    let output = matches!(request.agent.kind, AgentKind::Completion { .. }).then_some("x");
    least.0.extend(output.map(|output| (SafePath::new("output").expect("a constant"), Some(output.to_owned()))));
    match least.to_candidate(&request.package.repository, "", true, output) {
        Err(Stop::Model(ModelFailure::Offence(_, why))) => {
            Err(PackageTooLarge.because(format!("package: a bound result returns every file, and {why}")))
        }
        _ => Ok(()),
    }
}
