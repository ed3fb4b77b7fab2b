//! Mirrors `/logs/agent` to the bridge as it is written, so that logs survive the sandbox's sudden death.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Metadata};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bytes::Bytes;
use pier_bridge::frames::{FromGuest, LOGS, MAX_LOG_BYTES, MAX_LOG_FILES};
use rustix::event::{PollFd, PollFlags};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use crate::stream::Stream;

/// The longest wait between two looks. It alone applies once the host's inotify quota for uid 1000 is used up.
const TICK: Duration = Duration::from_millis(200);
const PIECE_BYTES: u64 = 256 << 10;

pub struct LogWatcher {
    watcher: Option<OwnedFd>,
    sent: BTreeMap<String, Sent>,
    /// Looking is paced, so that a busy writer cannot take all of the guest's time.
    rested: Instant,
    due: Instant,
}

struct Sent {
    /// Inode, size and change time.
    stamp: (u64, u64, i64, i64),
    bytes: usize,
}

impl LogWatcher {
    pub fn new() -> Self {
        let watcher = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
        Self { watcher, sent: BTreeMap::new(), rested: Instant::now(), due: Instant::now() }
    }

    pub fn source(&self) -> Option<PollFd<'_>> {
        let watcher = self.watcher.as_ref().filter(|_| self.due > self.rested)?;
        Some(PollFd::new(watcher, PollFlags::IN))
    }

    pub fn next_look(&self) -> Instant {
        self.due
    }

    pub fn pump(&mut self, buffer: &mut [u8], stream: &Stream) {
        if self.watcher.as_ref().is_some_and(|watcher| rustix::io::read(watcher, buffer).is_ok()) {
            self.due = self.rested;
        }
        let started = Instant::now();
        if started >= self.due {
            self.send_changes(stream);
            self.rested = Instant::now() + (4 * started.elapsed()).clamp(Duration::from_millis(1), TICK);
            self.due = self.rested + TICK;
        }
    }

    /// A file that grew was taken to have been appended to. This corrects any that was rewritten instead.
    pub fn send_everything(&mut self, stream: &Stream) {
        self.sent.values_mut().for_each(|sent| sent.stamp = Default::default());
        self.send_changes(stream);
    }

    fn send_changes(&mut self, stream: &Stream) {
        let watch = |directory: &Path| {
            let events = WatchFlags::MODIFY | WatchFlags::CREATE | WatchFlags::MOVED_TO | WatchFlags::DONT_FOLLOW;
            let _ = self.watcher.as_ref().map(|watcher| inotify::add_watch(watcher, directory, events));
        };
        let (mut files, complete) = regular_files(Path::new(LOGS), watch);
        if !complete {
            stream.send(&FromGuest::LogsOverflowed);
        }
        // Small files first, so that one sparse giant cannot crowd out the rest.
        files.sort_by_key(|(_, metadata)| metadata.len());
        let mut earlier = std::mem::take(&mut self.sent);
        let mut room = MAX_LOG_BYTES;
        for (path, metadata) in files {
            let name = path.strip_prefix(LOGS).unwrap_or(&path).to_string_lossy().into_owned();
            let stamp = (metadata.ino(), metadata.len(), metadata.ctime(), metadata.ctime_nsec());
            let before = earlier.remove(&name);
            let bytes = match before {
                Some(sent) if sent.stamp == stamp => sent.bytes,
                _ => {
                    let appended = before.as_ref().filter(|sent| sent.stamp.0 == stamp.0 && sent.stamp.1 < stamp.1);
                    let offset = appended.map_or(0, |sent| sent.bytes);
                    let sent = send_file(&path, &name, offset, metadata.len(), room, stream);
                    sent.unwrap_or(before.map_or(0, |sent| sent.bytes))
                }
            };
            room = room.saturating_sub(bytes);
            self.sent.insert(name, Sent { stamp, bytes });
        }
        // A crowded directory's listing changes from look to look, and what drops out must not keep its room.
        // A directory that the walk no longer reaches keeps what was sent of it.
        let reached: BTreeSet<_> = self.sent.keys().map(|name| Path::new(name).parent()).collect();
        for name in earlier.into_keys().filter(|name| complete || reached.contains(&Path::new(name).parent())) {
            stream.send(&FromGuest::LogRemoved(name));
        }
    }
}

fn send_file(path: &Path, name: &str, mut offset: usize, size: u64, room: usize, stream: &Stream) -> io::Result<usize> {
    let mut file = open_regular(path, File::options().read(true), LOGS)?;
    file.seek(SeekFrom::Start(offset as u64))?;
    let end = size.min(room as u64);
    loop {
        let mut piece = Vec::new();
        let count = (&file).take(PIECE_BYTES.min(end.saturating_sub(offset as u64))).read_to_end(&mut piece)?;
        stream.send(&FromGuest::Log { path: name.into(), offset, bytes: Bytes::from(piece), unsent: size - end });
        offset += count;
        if count == 0 || offset as u64 >= end {
            return Ok(offset);
        }
    }
}

pub fn copy_newest(directory: &Path, prefix: &str, suffixes: &[String], to: &str) -> io::Result<()> {
    let matches = |name: &str| name.starts_with(prefix) && suffixes.iter().any(|suffix| name.ends_with(suffix));
    let (files, _) = regular_files(directory, |_| {});
    let candidates =
        files.into_iter().filter(|(path, _)| path.file_name().and_then(|name| name.to_str()).is_some_and(matches));
    let Some((newest, _)) =
        candidates.max_by_key(|(path, metadata)| (metadata.mtime(), metadata.mtime_nsec(), path.clone()))
    else {
        return Ok(());
    };
    let mut target = open_regular(Path::new(to), File::options().write(true).create(true), LOGS)?;
    target.set_len(0)?;
    let source = open_regular(&newest, File::options().read(true), &directory.to_string_lossy())?;
    io::copy(&mut source.take(MAX_LOG_BYTES as u64), &mut target).map(drop)
}

/// Opens only a regular file of the directory's own file system.
pub fn open_regular(path: &Path, options: &mut fs::OpenOptions, directory: &str) -> io::Result<File> {
    let file = crate::files::open_regular(path, options)?;
    if rustix::fs::fstatfs(&file)?.f_type != rustix::fs::statfs(directory)?.f_type {
        return Err(io::Error::other("not a regular file"));
    }
    Ok(file)
}

/// Breadth first and never through a symlink. Also says whether that was all of them.
pub fn regular_files(root: &Path, on_directory: impl Fn(&Path)) -> (Vec<(PathBuf, Metadata)>, bool) {
    let mut files = Vec::new();
    let mut directories = vec![root.to_owned()];
    let mut next = 0;
    while let Some(directory) = directories.get(next).cloned() {
        next += 1;
        on_directory(&directory);
        for (count, entry) in fs::read_dir(directory).into_iter().flatten().flatten().enumerate() {
            if count.max(files.len()).max(directories.len()) >= MAX_LOG_FILES {
                return (files, false);
            }
            match entry.metadata() {
                Ok(metadata) if metadata.is_dir() => directories.push(entry.path()),
                Ok(metadata) if metadata.is_file() => files.push((entry.path(), metadata)),
                _ => {}
            }
        }
    }
    (files, true)
}
