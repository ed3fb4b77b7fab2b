//! The steps that read a working copy: walk it, fetch what changed, and judge that.

use std::collections::HashSet;
use std::sync::Arc;

use super::abandonable::abandonable;
use super::baseline::{Baseline, Original, mode_of};
use super::changes::{Capture, Judge, Judged, Wanted};
use super::directory::{RawPath, is_repository};
use super::findings::Offence;
use super::found::{Found, Survey};
use super::guest;
use super::ignores::{Ignores, Place};
use super::originals::{OpenOriginals, Originals};
use super::package_ignores::PackageIgnores;
use super::repositories::{self, Repository};
use super::walk::{Walk, WalkRules, Walked};
use crate::contract::{AgentKind, Request, TreeRules};
use crate::frames::{Compare, Locate};
use crate::off_thread::off_thread;
use crate::sandbox::{Loss, Sandbox};

/// A trial's working copy, with what it held before the agent started.
pub struct WorkingCopy {
    judge: Arc<Judge>,
    rules: TreeRules,
    /// The `completion` agent's one new file is its answer, whatever a pattern says of `output`.
    follows_gitignore: bool,
    /// Its verifier looks at the sandbox, whatever becomes of the patch.
    is_graded: bool,
    originals: Originals,
}

impl WorkingCopy {
    /// It must come before the agent starts. Only a repository in place is looked at.
    pub async fn find(sandbox: &Sandbox, request: &Request) -> Result<Self, Loss> {
        let (baseline, originals) = if request.environment.in_place() {
            let found = survey(sandbox).await?;
            let originals = Originals::of(sandbox, &found).await?;
            (Baseline::Image(Arc::new(found)), originals)
        } else {
            (Baseline::Package(request.package.repository.clone()), Originals::none())
        };
        let rules = if request.environment.in_place() { TreeRules::Git } else { request.rules.tree };
        let writable_prefixes = request.agent.writable_prefixes.clone();
        Ok(Self {
            judge: Arc::new(Judge::new(baseline, rules != TreeRules::Git, writable_prefixes)),
            rules,
            follows_gitignore: !matches!(request.agent.kind, AgentKind::Completion { .. }),
            is_graded: request.verifier.is_some(),
            originals,
        })
    }

    /// Reads the final tree, once nothing else in the sandbox is alive. Dropping the future gives up the diff.
    pub async fn capture(&self, sandbox: &Sandbox) -> Result<Capture, Loss> {
        let walked = self.walk(sandbox, Compare::Everything).await?;
        Ok(self.fetch_and_judge(sandbox, walked).await?.into_capture())
    }

    /// Words for the model, if the working copy could not be returned as it is now. The agent's jobs may still run.
    /// A model is never told under the strict rules, or led to delete what a verifier may need.
    pub async fn check(&self, sandbox: &Sandbox) -> Result<Option<String>, Loss> {
        if self.judge.is_strict || self.is_graded {
            return Ok(None);
        }
        let walked = self.walk(sandbox, Compare::Touched).await?;
        let obstacle = match walked.findings.first_offence() {
            Some(offence) => Some(offence.clone()),
            None if self.judge.surely_fits(&walked) => None,
            None => self.fetch_and_judge(sandbox, walked).await?.obstacle().cloned(),
        };
        let Some(Offence { detail, .. }) = obstacle else { return Ok(None) };
        // The trial goes on, perhaps for hours.
        self.originals.release();
        Ok(Some(format!("{detail}. Undo or delete what is not part of your work, or list it in .gitignore")))
    }

    async fn walk(&self, sandbox: &Sandbox, compare: Compare) -> Result<Walked, Loss> {
        let baseline = self.judge.baseline.clone();
        self.originals.expect_need(sandbox);
        let compare = match baseline {
            Baseline::Package(_) => compare,
            Baseline::Image(_) => Compare::Nothing,
        };
        let rules = match (self.rules, baseline.clone()) {
            (TreeRules::Git, _) => WalkRules::Git,
            (TreeRules::StrictWithPackageIgnores, Baseline::Package(tree)) if self.follows_gitignore => {
                WalkRules::Strict(off_thread(move || PackageIgnores::of(&tree)).await)
            }
            _ => WalkRules::Strict(PackageIgnores::default()),
        };
        let reads_gitignore = self.follows_gitignore && !self.judge.is_strict;
        let mut walk = Walk::new(baseline, rules);
        while !walk.unlisted.is_empty() {
            let listings = guest::list(sandbox, &walk.unlisted, compare, reads_gitignore).await?;
            walk = abandonable(move |give_up| {
                walk.visit(listings, give_up);
                walk
            })
            .await;
        }
        Ok(off_thread(move || walk.finish()).await)
    }

    async fn fetch_and_judge(&self, sandbox: &Sandbox, mut walked: Walked) -> Result<Judged, Loss> {
        let originals = if self.judge.originals_to_fetch(&walked).is_empty() {
            self.originals.release();
            OpenOriginals::Kept(Arc::default())
        } else {
            self.originals.open(sandbox).await?
        };
        self.drop_merely_touched(sandbox, &originals, &mut walked).await?;
        let judge = self.judge.clone();
        let walked = off_thread(move || judge.limit(walked)).await;
        let suspects: Wanted = walked.suspects.iter().map(|(path, stat)| (path.clone(), stat.size)).collect();
        let now = guest::fetch(sandbox, &suspects).await?;
        let originals = originals.fetch(&self.judge.originals_to_fetch(&walked)).await?;
        let judge = self.judge.clone();
        Ok(abandonable(move |give_up| judge.judge(walked, &now, &originals, give_up)).await)
    }

    /// A `touch`, a `chown` or a `git stash` gives a file a new stamp, and it must not count against any limit.
    async fn drop_merely_touched(
        &self,
        sandbox: &Sandbox,
        originals: &OpenOriginals,
        walked: &mut Walked,
    ) -> Result<(), Loss> {
        let mut alike = Wanted::new();
        for (path, stat) in &walked.suspects {
            let Some(Original::Found(found)) = self.judge.baseline.file(path) else { continue };
            if found.size == stat.size && mode_of(found.kind) == mode_of(stat.kind) {
                alike.push((path.clone(), stat.size));
            }
        }
        let differing: HashSet<_> = originals.differing(sandbox, &alike).await?.into_iter().collect();
        for (path, _) in alike.iter().filter(|(path, _)| !differing.contains(path)) {
            walked.suspects.remove(path);
        }
        Ok(())
    }
}

async fn survey(sandbox: &Sandbox) -> Result<Found, Loss> {
    let around = repositories::around(sandbox, &sandbox.demand(Locate).await?).await?;
    let mut survey = Survey::new();
    let mut repositories = vec![(RawPath::new(), around.tracked, around.ignores)];
    while !survey.unlisted.is_empty() {
        let listings = guest::list(sandbox, &survey.unlisted, Compare::Nothing, true).await?;
        let listed: Vec<_> = survey.unlisted.drain(..listings.len()).zip(listings).collect();
        for (directory, listing) in &listed {
            if directory.path.is_empty() || !listing.as_ref().is_ok_and(is_repository) {
                continue;
            }
            if let Some(repository) = Repository::at(sandbox, &directory.path_of(b"")).await? {
                let tracked = repository.tracked().map(|path| directory.path_of(path).into()).collect();
                let ignores = Ignores::default().with(Place::directory(&directory.path), &repository.exclude);
                repositories.push((directory.path.clone(), tracked, ignores));
            }
        }
        let repositories = std::mem::take(&mut repositories);
        survey = off_thread(move || {
            for (directory, tracked, ignores) in repositories {
                survey.add_repository(directory, tracked, ignores);
            }
            for (directory, listing) in listed {
                survey.visit(directory, listing);
            }
            survey
        })
        .await;
    }
    Ok(survey.found)
}
