//! The tars that carry the guest and the package into the engine.

use std::collections::BTreeSet;

use bytes::Bytes;
use tar::{Builder, EntryType, Header};

use crate::contract::{Package, is_executable};

const PIECE_BYTES: usize = 256 << 10;
/// Fixed, so that nothing under `/workspace` tells the time, and late enough for zip.
const MODIFIED: u64 = 1_600_000_000;

/// Everything in it belongs to root.
pub struct Archive(Builder<Vec<u8>>);

impl Default for Archive {
    fn default() -> Self {
        Self(Builder::new(Vec::new()))
    }
}

impl Archive {
    pub fn file(&mut self, path: &str, mode: u32, content: &[u8]) {
        self.append(EntryType::Regular, path, mode, content);
    }

    pub fn directory(&mut self, path: &str, mode: u32) {
        self.append(EntryType::Directory, path, mode, &[]);
    }

    pub fn finish(self) -> Bytes {
        self.0.into_inner().expect("writing to memory").into()
    }

    fn append(&mut self, kind: EntryType, path: &str, mode: u32, content: &[u8]) {
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(MODIFIED);
        header.set_size(content.len() as u64);
        self.0.append_data(&mut header, path, content).expect("a safe path, written to memory");
    }
}

/// The tar of `/workspace`, made piece by piece as it is sent.
pub fn workspace(package: &Package, mount_points: &[&str]) -> impl Iterator<Item = Bytes> + use<> {
    let task = package.task_files().map(|(path, text)| (path.to_owned(), Bytes::from(text.to_owned())));
    let repository = package.repository.iter().map(|(path, content)| (path.to_string(), content.clone()));
    let files: Vec<_> = task.chain(repository).collect();

    let mount_points: Vec<_> = mount_points.iter().map(|path| format!("{path}/")).collect();
    let paths = files.iter().map(|(path, _)| path).chain(&mount_points);
    let directories: BTreeSet<_> =
        paths.flat_map(|path| path.match_indices('/').map(|(end, _)| &path[..end])).collect();
    let mut archive = Archive::default();
    // First, since the engine would take a name like `BZh` at the very start for a compression format.
    archive.directory("./", 0o755);
    directories.into_iter().for_each(|path| archive.directory(path, 0o755));

    let (mut files, mut unfinished) = (files.into_iter(), Some(archive));
    std::iter::from_fn(move || {
        let archive = unfinished.as_mut()?;
        for (path, content) in files.by_ref() {
            archive.file(&path, if is_executable(&content) { 0o755 } else { 0o644 }, &content);
            if archive.0.get_ref().len() >= PIECE_BYTES {
                return Some(std::mem::take(archive.0.get_mut()).into());
            }
        }
        unfinished.take().map(Archive::finish)
    })
}
