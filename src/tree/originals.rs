//! The contents that an image's own files had before the agent started.
//!
//! Those of a small repository are read at the start. Those of a large one come from a second container at the end.

use std::sync::Arc;

use parking_lot::Mutex;

use super::changes::{Contents, Wanted};
use super::directory::RawPath;
use super::found::Found;
use super::guest;
use crate::sandbox::{Loss, Sandbox};

/// Reading this much takes a fraction of a container's start, and it stays in memory for as long as the trial runs.
const MAX_KEPT_BYTES: u64 = 4 << 20;
/// What opening a file costs, as if it were bytes.
const BYTES_PER_FILE: u64 = 4096;

pub enum Originals {
    Kept(Arc<Contents>),
    /// The second container, once it has been started.
    InImage(Mutex<Option<Sandbox>>),
}

/// Originals that can be read now.
pub enum OpenOriginals {
    Kept(Arc<Contents>),
    Untouched(Sandbox),
}

impl Originals {
    /// For a package, which has its own.
    pub fn none() -> Self {
        Self::Kept(Arc::default())
    }

    /// It must come before the agent starts.
    pub async fn of(sandbox: &Sandbox, found: &Found) -> Result<Self, Loss> {
        let costs = found.files.values().map(|stat| stat.size.saturating_add(BYTES_PER_FILE));
        if costs.fold(0, u64::saturating_add) > MAX_KEPT_BYTES {
            return Ok(Self::InImage(Mutex::default()));
        }
        let files: Wanted = found.files.iter().map(|(path, stat)| (path.clone(), stat.size)).collect();
        Ok(Self::Kept(Arc::new(guest::fetch(sandbox, &files).await?)))
    }

    /// Lets the second container start while the working copy is walked.
    pub fn expect_need(&self, sandbox: &Sandbox) {
        if let Self::InImage(untouched) = self {
            untouched.lock().get_or_insert_with(|| sandbox.start_untouched());
        }
    }

    /// Removes the second container.
    pub fn release(&self) {
        if let Self::InImage(untouched) = self {
            untouched.lock().take();
        }
    }

    pub async fn open(&self, sandbox: &Sandbox) -> Result<OpenOriginals, Loss> {
        match self {
            Self::Kept(contents) => Ok(OpenOriginals::Kept(contents.clone())),
            Self::InImage(untouched) => {
                let started = untouched.lock().take();
                let untouched = started.unwrap_or_else(|| sandbox.start_untouched());
                untouched.check_as_second().await?;
                Ok(OpenOriginals::Untouched(untouched))
            }
        }
    }
}

impl OpenOriginals {
    /// The answer lacks the files that cannot be read.
    pub async fn fetch(&self, files: &Wanted) -> Result<Contents, Loss> {
        match self {
            Self::Kept(contents) => {
                let kept = |(path, _): &(RawPath, u64)| Some((path.clone(), contents.get(path)?.clone()));
                Ok(files.iter().filter_map(kept).collect())
            }
            Self::Untouched(untouched) => guest::fetch(untouched, files).await,
        }
    }

    /// Those of the files, which have kept their sizes, whose bytes in `sandbox` differ or cannot be read.
    pub async fn differing(&self, sandbox: &Sandbox, files: &Wanted) -> Result<Vec<RawPath>, Loss> {
        match self {
            Self::Kept(contents) => {
                let now = guest::fetch(sandbox, files).await?;
                let is_same = |path: &RawPath| now.get(path).is_some_and(|bytes| contents.get(path) == Some(bytes));
                Ok(files.iter().map(|(path, _)| path.clone()).filter(|path| !is_same(path)).collect())
            }
            Self::Untouched(untouched) => guest::differing(sandbox, untouched, files).await,
        }
    }
}
