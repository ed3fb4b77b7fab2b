//! `--tools`: a directory of this machine, packed once, for every sandbox to read.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures_util::Stream;
use sha2::{Digest, Sha256};

use crate::contract::Ref;

const PIECE_BYTES: usize = 1 << 20;

pub struct Tools {
    /// Of the names, modes and contents, but not of times or owners.
    pub digest: Ref,
    /// A tar of `tools/`.
    archive: File,
}

impl Tools {
    /// Symlinks stay symlinks. It blocks.
    pub fn pack(directory: &Path) -> Result<Arc<Self>> {
        ensure!(directory.is_dir(), "it is not a directory");
        let root = directory.canonicalize()?;
        let archive = tempfile::tempfile()?;
        let mut builder = tar::Builder::new(BufWriter::new(&archive));
        builder.follow_symlinks(false);
        builder.sparse(false);
        builder.mode(tar::HeaderMode::Deterministic);
        let mut walk = ignore::WalkBuilder::new(&root);
        for entry in walk.standard_filters(false).sort_by_file_name(Ord::cmp).build() {
            let path = entry?.into_path();
            let name = Path::new("tools").join(path.strip_prefix(&root)?);
            builder.append_path_with_name(&path, name).with_context(|| path.display().to_string())?;
        }
        builder.into_inner()?.flush()?;

        let mut hasher = Sha256::new();
        let mut offset = 0;
        while let Some(piece) = read_piece(&archive, offset)? {
            offset += piece.len() as u64;
            hasher.update(piece);
        }
        Ok(Arc::new(Self { digest: Ref::of(hasher.finalize()), archive }))
    }

    /// A failed read ends the tar early, which the engine refuses.
    pub(super) fn pieces(self: Arc<Self>) -> impl Stream<Item = Bytes> {
        futures_util::stream::unfold(0, move |offset| {
            let tools = self.clone();
            async move {
                let piece =
                    tokio::task::spawn_blocking(move || read_piece(&tools.archive, offset)).await.ok()?.ok()??;
                let next = offset + piece.len() as u64;
                Some((piece, next))
            }
        })
    }
}

fn read_piece(archive: &File, offset: u64) -> std::io::Result<Option<Bytes>> {
    let mut piece = vec![0; PIECE_BYTES];
    let count = archive.read_at(&mut piece, offset)?;
    piece.truncate(count);
    Ok((count > 0).then(|| piece.into()))
}
