//! Asks a sandbox's guest about its tree, in messages that stay small: the guest holds each in the sandbox's memory.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;

use super::directory::{Directory, RawPath};
use crate::frames::{Checksum, Compare, Fetch, List, Listing, Part, Unlisted};
use crate::sandbox::{Loss, Sandbox};

const QUESTION_BYTES: u64 = 64 << 10;
const FETCH_BYTES: u64 = 1 << 20;
/// The guest answers nothing else while it hashes.
const CHECKSUM_BYTES: u64 = 16 << 20;
/// What a path costs beyond its name.
const OVERHEAD_BYTES: u64 = 16;

/// Lists at least the first directory.
pub async fn list(
    sandbox: &Sandbox,
    unlisted: &VecDeque<Directory>,
    compare: Compare,
    reads_gitignore: bool,
) -> Result<Vec<Result<Listing, Unlisted>>, Loss> {
    let count = count_fitting(unlisted.iter().map(|directory| directory.path.len() as u64), QUESTION_BYTES);
    let directories = unlisted.iter().take(count).map(|directory| directory.path.clone()).collect();
    let listings = sandbox.demand(List { directories, compare, reads_gitignore }).await?;
    if !(1..=count).contains(&listings.len()) {
        return Err(Loss::Broken("the guest listed other directories than it was asked for".into()));
    }
    Ok(listings)
}

/// The answer lacks the files that cannot be read.
pub async fn fetch(sandbox: &Sandbox, files: &[(RawPath, u64)]) -> Result<BTreeMap<RawPath, Bytes>, Loss> {
    let mut contents = BTreeMap::new();
    let mut unreadable = Vec::new();
    for batch in batches(files, FETCH_BYTES) {
        let fetched = sandbox.demand(Fetch(batch.clone())).await?;
        for (part, bytes) in batch.into_iter().zip(fetched) {
            match bytes {
                Some(bytes) if bytes.len() as u64 <= part.length => {
                    contents.entry(part.path).or_insert_with(Vec::new).extend_from_slice(&bytes);
                }
                _ => unreadable.push(part.path),
            }
        }
    }
    for path in unreadable {
        contents.remove(&path);
    }
    Ok(contents.into_iter().map(|(path, content)| (path, content.into())).collect())
}

/// A file whose size is not known, up to `max_bytes` of it. The path may be absolute.
pub async fn fetch_whole(sandbox: &Sandbox, path: &[u8], max_bytes: usize) -> Result<Option<Vec<u8>>, Loss> {
    let mut content = Vec::new();
    loop {
        let part = Part { path: Bytes::copy_from_slice(path), offset: content.len() as u64, length: FETCH_BYTES };
        let Some(bytes) = sandbox.demand(Fetch(vec![part])).await?.pop().flatten() else { return Ok(None) };
        content.extend_from_slice(&bytes);
        if (bytes.len() as u64) < FETCH_BYTES || content.len() >= max_bytes {
            return Ok(Some(content));
        }
    }
}

/// Those of the files, which have the same size in both sandboxes, whose bytes differ or cannot be read.
pub async fn differing(one: &Sandbox, other: &Sandbox, files: &[(RawPath, u64)]) -> Result<Vec<RawPath>, Loss> {
    let mut paths = Vec::new();
    for batch in batches(files, CHECKSUM_BYTES) {
        let sums = tokio::try_join!(one.demand(Checksum(batch.clone())), other.demand(Checksum(batch.clone())))?;
        for (index, part) in batch.into_iter().enumerate() {
            let sum = sums.0.get(index).copied().flatten();
            if sum.is_none() || Some(&sum) != sums.1.get(index) {
                paths.push(part.path);
            }
        }
    }
    Ok(paths)
}

/// Cuts large files into parts, and gathers small ones.
fn batches(files: &[(RawPath, u64)], max_bytes: u64) -> impl Iterator<Item = Vec<Part>> {
    let parts = files.iter().flat_map(move |(path, size)| {
        // An empty file has one part.
        let offsets = (0..(*size).max(1)).step_by(max_bytes as usize);
        offsets.map(move |offset| Part { path: path.clone(), offset, length: max_bytes.min(size - offset) })
    });
    let mut parts: VecDeque<_> = parts.collect();
    std::iter::from_fn(move || {
        let count = count_fitting(parts.iter().map(|part| part.length + part.path.len() as u64), max_bytes);
        (count > 0).then(|| parts.drain(..count).collect())
    })
}

/// At least one, if there is one.
fn count_fitting(sizes: impl Iterator<Item = u64>, max_bytes: u64) -> usize {
    let mut count = 0;
    let mut bytes = 0;
    for size in sizes {
        bytes += size + OVERHEAD_BYTES;
        if count > 0 && bytes > max_bytes {
            break;
        }
        count += 1;
    }
    count
}
