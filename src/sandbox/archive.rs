//! The tars that carry the guest and the package into the engine.

use std::collections::BTreeSet;

use bytes::Bytes;
use tar::{Builder, EntryType, Header};

use super::spec::HOSTNAME;
use crate::contract::{Package, Tree, is_executable};

static GUEST_BINARY: &[u8] = include_bytes!(env!("PIER_GUEST_BINARY"));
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

/// What goes into one volume, which the loader mounts under the volume's name.
pub struct Content {
    volume: String,
    directories: BTreeSet<String>,
    /// With their modes.
    files: Vec<(String, u32, Bytes)>,
}

pub fn base(volume: &str) -> Content {
    let hosts = format!("127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n");
    let files = vec![("guest".into(), 0o755, Bytes::from_static(GUEST_BINARY)), ("hosts".into(), 0o644, hosts.into())];
    Content { volume: volume.into(), directories: BTreeSet::new(), files }
}

pub fn workspace(volume: &str, package: &Package, mount_points: &[String]) -> Content {
    let task = package.task_files().map(|(path, text)| (path.to_owned(), 0o644, Bytes::from(text.to_owned())));
    let mode = |content: &[u8]| if is_executable(content) { 0o755 } else { 0o644 };
    let repository =
        package.repository.iter().map(|(path, content)| (path.to_string(), mode(content), content.clone()));
    let files: Vec<_> = task.chain(repository).collect();
    let paths = files.iter().map(|(path, ..)| path).chain(mount_points);
    let parents: BTreeSet<_> = paths.flat_map(|path| path.match_indices('/').map(|(end, _)| &path[..end])).collect();
    let directories = parents.into_iter().map(str::to_owned).chain(mount_points.iter().cloned()).collect();
    Content { volume: volume.into(), directories, files }
}

/// The files of a verifier or a solution.
pub fn of_tree(tree: &Tree) -> Bytes {
    let mut archive = Archive::default();
    for (path, content) in tree {
        archive.file(path, if is_executable(content) { 0o755 } else { 0o644 }, content);
    }
    archive.finish()
}

/// One tar, made piece by piece as it is sent.
pub fn pieces(contents: Vec<Content>) -> impl Iterator<Item = Bytes> {
    let mut entries = contents.into_iter().flat_map(|Content { volume, directories, files }| {
        let directories = directories.into_iter().map(|path| (EntryType::Directory, (path, 0o755, Bytes::new())));
        let entries = directories.chain(files.into_iter().map(|file| (EntryType::Regular, file)));
        entries.map(move |(kind, (path, mode, content))| (kind, format!("{volume}/{path}"), mode, content))
    });
    let mut unfinished = Some(Archive::default());
    std::iter::from_fn(move || {
        let archive = unfinished.as_mut()?;
        for (kind, path, mode, content) in entries.by_ref() {
            archive.append(kind, &path, mode, &content);
            if archive.0.get_ref().len() >= PIECE_BYTES {
                return Some(std::mem::take(archive.0.get_mut()).into());
            }
        }
        unfinished.take().map(Archive::finish)
    })
}
