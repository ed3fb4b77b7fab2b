//! The tars that carry the guest and the package into the engine.

use std::collections::BTreeSet;

use bytes::Bytes;
use tar::{Builder, EntryType, Header};

use crate::contract::{Entry, INSTRUCTION, Mode, Package, Tree};
use crate::frames::{DISPLACED_INSTRUCTION, HOSTNAME};

static GUEST_BINARY: &[u8] = include_bytes!(env!("PIER_GUEST_BINARY"));
static GIT_SCRIPT: &[u8] = include_bytes!("git.sh");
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
        self.append(header(EntryType::Regular, mode), path, content);
    }

    pub fn finish(self) -> Bytes {
        self.0.into_inner().expect("writing to memory").into()
    }

    fn entry(&mut self, path: &str, entry: &Entry) {
        match entry.mode {
            Mode::File => self.file(path, 0o644, &entry.content),
            Mode::Executable => self.file(path, 0o755, &entry.content),
            Mode::Symlink => self.symlink(path, &entry.content),
            Mode::EmptyDirectory => self.append(header(EntryType::Directory, 0o755), path, b""),
        }
    }

    /// The library's own way would tidy the target, which has to stay as it is.
    fn symlink(&mut self, path: &str, target: &[u8]) {
        let mut link = header(EntryType::Symlink, 0o777);
        if link.set_link_name_literal(target).is_err() {
            self.append(header(EntryType::GNULongLink, 0o644), "@LongLink", &[target, b"\0"].concat());
        }
        self.append(link, path, b"");
    }

    fn append(&mut self, mut header: Header, path: &str, content: &[u8]) {
        header.set_size(content.len() as u64);
        self.0.append_data(&mut header, path, content).expect("a safe path, written to memory");
    }
}

fn header(kind: EntryType, mode: u32) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(MODIFIED);
    header
}

/// What goes into one volume, which the loader mounts under the volume's name.
pub struct VolumeContent {
    volume: String,
    /// Each directory comes before what is in it.
    entries: Vec<(String, Entry)>,
}

pub fn base(volume: &str) -> VolumeContent {
    let hosts = format!("127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n");
    let entries = vec![
        ("guest".into(), Entry { mode: Mode::Executable, content: Bytes::from_static(GUEST_BINARY) }),
        ("hosts".into(), Entry::plain(hosts)),
        ("bin/git".into(), Entry::plain(GIT_SCRIPT)),
    ];
    VolumeContent { volume: volume.into(), entries: with_directories(entries) }
}

pub fn workspace(volume: &str, package: &Package, mount_points: &[String]) -> VolumeContent {
    let mut entries = Vec::new();
    for (path, text) in package.task_files() {
        entries.push((path.to_owned(), Entry { mode: Mode::File, content: text.to_owned().into() }));
    }
    for (path, entry) in package.repository.iter() {
        let path = if &**path == INSTRUCTION { DISPLACED_INSTRUCTION } else { path };
        entries.push((path.to_owned(), entry.clone()));
    }
    entries.extend(mount_points.iter().map(|path| (path.clone(), directory())));
    VolumeContent { volume: volume.into(), entries: with_directories(entries) }
}

/// The files of a verifier or a solution.
pub fn of_tree(tree: &Tree) -> Bytes {
    let mut archive = Archive::default();
    let entries = tree.iter().map(|(path, entry)| (path.to_string(), entry.clone())).collect();
    for (path, entry) in with_directories(entries) {
        archive.entry(&path, &entry);
    }
    archive.finish()
}

fn with_directories(entries: Vec<(String, Entry)>) -> Vec<(String, Entry)> {
    let mut parents = BTreeSet::new();
    for (path, _) in &entries {
        for (end, _) in path.rmatch_indices('/') {
            // Those further up are known then.
            if !parents.insert(&path[..end]) {
                break;
            }
        }
    }
    let mut all: Vec<_> = parents.into_iter().map(|path| (path.to_owned(), directory())).collect();
    all.extend(entries);
    all
}

fn directory() -> Entry {
    Entry { mode: Mode::EmptyDirectory, content: Bytes::new() }
}

/// One tar, made piece by piece as it is sent.
pub fn pieces(contents: Vec<VolumeContent>) -> impl Iterator<Item = Bytes> {
    let mut entries = contents.into_iter().flat_map(|VolumeContent { volume, entries }| {
        entries.into_iter().map(move |(path, entry)| (format!("{volume}/{path}"), entry))
    });
    let mut unfinished = Some(Archive::default());
    std::iter::from_fn(move || {
        let archive = unfinished.as_mut()?;
        for (path, entry) in entries.by_ref() {
            archive.entry(&path, &entry);
            if archive.0.get_ref().len() >= PIECE_BYTES {
                return Some(std::mem::take(archive.0.get_mut()).into());
            }
        }
        unfinished.take().map(Archive::finish)
    })
}
