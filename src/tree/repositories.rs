//! Reads what an image's git repositories say of its files, before the agent can change that.

use super::guest::fetch_whole;
use super::ignores::{Ignores, Place};
use super::index;
use crate::off_thread::off_thread;
use crate::sandbox::{Loss, Sandbox};

/// An index of some two million files.
const MAX_FILE_BYTES: usize = 256 << 20;
/// For a working copy that is `/`: the places that belong to the run, not to the task.
const IGNORED_AT_THE_ROOT: &str = "/logs/\n/run/\n/scratch/\n/solution/\n/tmp/\n/var/tmp/\n.cache/\n.bash_history";

/// The files of one repository's `.git`.
pub struct Repository {
    /// The index, and the shared one if it is split.
    indexes: Vec<index::Index>,
    /// `info/exclude`.
    pub exclude: Vec<u8>,
}

impl Repository {
    /// `directory` ends in `/`, or is the working copy's root.
    pub async fn at(sandbox: &Sandbox, directory: &[u8]) -> Result<Option<Self>, Loss> {
        let mut git = [directory, b".git"].concat();
        // That of a submodule or a linked working tree is a file that says where it is.
        if let Some(file) = fetch_whole(sandbox, &git, MAX_FILE_BYTES).await?
            && let Some(place) = file.trim_ascii_end().strip_prefix(b"gitdir: ")
        {
            git = if place.starts_with(b"/") { place.into() } else { [directory, place].concat() };
        }
        let read =
            async |name: &str| fetch_whole(sandbox, &[&git[..], b"/", name.as_bytes()].concat(), MAX_FILE_BYTES).await;
        if read("HEAD").await?.is_none() {
            return Ok(None);
        }
        let mut indexes = Vec::new();
        indexes.extend(parse(read("index").await?).await);
        if let Some(shared) = indexes.first().and_then(|index| index.shared.clone()) {
            indexes.extend(parse(read(&shared).await?).await);
        }
        Ok(Some(Self { indexes, exclude: read("info/exclude").await?.unwrap_or_default() }))
    }

    /// From its own root.
    pub fn tracked(&self) -> impl Iterator<Item = &[u8]> {
        self.indexes.iter().flat_map(|index| &index.paths).map(Vec::as_slice)
    }
}

async fn parse(index: Option<Vec<u8>>) -> Option<index::Index> {
    off_thread(move || index::read(&index?)).await
}

/// What holds at the root of a working copy.
#[derive(Default)]
pub struct Surroundings {
    pub tracked: Vec<Vec<u8>>,
    pub ignores: Ignores,
}

/// Finds the repository that `working_copy`, an absolute path, lies in. One that tracks nothing there has no say.
pub async fn around(sandbox: &Sandbox, working_copy: &[u8]) -> Result<Surroundings, Loss> {
    let mut ignores = Ignores::default();
    let path = if working_copy == b"/" {
        ignores = ignores.with(Place::directory(b""), IGNORED_AT_THE_ROOT.as_bytes());
        working_copy.to_vec()
    } else {
        [working_copy, b"/"].concat()
    };
    // Where each directory from `/` to the working copy ends.
    let ends: Vec<_> = memchr::memchr_iter(b'/', &path).map(|slash| slash + 1).collect();
    for (depth, end) in ends.iter().enumerate().rev() {
        let Some(repository) = Repository::at(sandbox, &path[..*end]).await? else { continue };
        let way = &path[*end..];
        let tracked: Vec<_> = repository.tracked().filter_map(|path| path.strip_prefix(way)).map(Vec::from).collect();
        if tracked.is_empty() && !way.is_empty() {
            break;
        }
        ignores = ignores.with(Place::Above(way.into()), &repository.exclude);
        for end in &ends[depth..ends.len() - 1] {
            let gitignore = fetch_whole(sandbox, &[&path[..*end], b".gitignore"].concat(), MAX_FILE_BYTES).await?;
            ignores = ignores.with(Place::Above(path[*end..].into()), &gitignore.unwrap_or_default());
        }
        return Ok(Surroundings { tracked, ignores });
    }
    Ok(Surroundings { tracked: Vec::new(), ignores })
}
