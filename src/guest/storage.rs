//! Holds `storage_mb` on a writable root, where most engines cannot set a size.
//!
//! The disk's free space is cheap to watch, but other trials use it too. So its losses only bound this sandbox's use,
//! and when that bound passes the limit, a walk finds the true figure.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use pier_bridge::frames::FromGuest;
use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, openat, statat, statvfs};

use crate::processes::{self, EVERYONE, Pause};
use crate::stream::Stream;

pub const WATCH_PERIOD: Duration = Duration::from_millis(50);
/// Not on the engine's disk, or not writable.
const SKIPPED_AT_ROOT: [&[u8]; 4] = [b"proc", b"sys", b"dev", b".pier"];
/// Even an empty file takes an inode.
const MIN_ENTRY_BYTES: u64 = 256;
/// File times lag behind the clock by up to a tick of the kernel.
const TICK: Duration = Duration::from_millis(20);

pub struct Storage {
    limit: u64,
    /// What has changed since then is the sandbox's own.
    since: Duration,
    last_free: u64,
    used_at_most: u64,
    measure_above: u64,
    pub is_full: bool,
}

impl Storage {
    pub fn new(limit: u64) -> Self {
        let since = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().saturating_sub(TICK);
        Self { limit, since, last_free: free_bytes(), used_at_most: 0, measure_above: limit, is_full: false }
    }

    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// On a full disk, new programs can still read and delete.
    pub fn max_file_bytes(&self) -> u64 {
        if self.is_full { 0 } else { self.limit }
    }

    /// Whether a walk is needed. `may_have_shrunk` asks a full disk to look again.
    pub fn is_in_doubt(&mut self, may_have_shrunk: bool) -> bool {
        let free = free_bytes();
        self.used_at_most += self.last_free.saturating_sub(free);
        self.last_free = free;
        self.used_at_most > self.measure_above || (self.is_full && may_have_shrunk)
    }

    /// Kills every process if the sandbox is over its limit and has grown. Returns for how long they were paused.
    pub fn enforce(&mut self, stream: &Stream) -> Duration {
        // Most walks are a neighbour's doing, so the sandbox is paused only if the disk is filling fast meanwhile.
        let pause_below = self.last_free.saturating_sub(self.margin());
        let mut pause = None;
        let used = deleted_but_open_bytes()
            + changed_bytes(self.since, || {
                stream.send(&FromGuest::Alive);
                if pause.is_none() && free_bytes() < pause_below {
                    pause = Some((Instant::now(), Pause::begin()));
                }
            });
        let was_full = std::mem::replace(&mut self.is_full, used >= self.limit);
        if self.is_full && (!was_full || used > self.measure_above) {
            processes::signal(EVERYONE, libc::SIGKILL);
        }
        self.used_at_most = used;
        self.measure_above = self.limit.max(used + self.margin());
        pause.map_or(Duration::ZERO, |(since, _)| since.elapsed())
    }

    /// It keeps a sandbox that is nearly full from walking for each of its neighbours' writes.
    fn margin(&self) -> u64 {
        self.limit / 16
    }
}

fn free_bytes() -> u64 {
    statvfs("/").map_or(0, |disk| disk.f_bfree * disk.f_frsize)
}

/// Goes by change times, which no process in a sandbox can set, and by descriptors, so that no depth hides a file.
fn changed_bytes(since: Duration, mut now_and_then: impl FnMut()) -> u64 {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let root = openat(CWD, "/", flags, Mode::empty()).and_then(Dir::new);
    let mut open: Vec<_> = root.into_iter().collect();
    let (mut bytes, mut visited) = (0, 0_u64);
    loop {
        let is_at_root = open.len() == 1;
        let Some(directory) = open.last_mut() else { return bytes };
        let Some(Ok(entry)) = directory.next() else {
            open.pop();
            continue;
        };
        let name = entry.file_name();
        if [c".", c".."].contains(&name) || (is_at_root && SKIPPED_AT_ROOT.contains(&name.to_bytes())) {
            continue;
        }
        let Ok(parent) = directory.fd() else { continue };
        let Ok(stat) = statat(parent, name, AtFlags::SYMLINK_NOFOLLOW) else { continue };
        let is_directory = FileType::from_raw_mode(stat.st_mode) == FileType::Directory;
        if Duration::new(stat.st_ctime as u64, stat.st_ctime_nsec as u32) >= since {
            let names = if is_directory { 1 } else { stat.st_nlink.max(1) };
            bytes += ((stat.st_blocks as f64 * 512.0 / names as f64) as u64).max(MIN_ENTRY_BYTES);
        }
        if is_directory && let Ok(child) = openat(parent, name, flags, Mode::empty()).and_then(Dir::new) {
            open.push(child);
        }
        visited += 1;
        if visited.is_multiple_of(512) {
            now_and_then();
        }
    }
}

fn deleted_but_open_bytes() -> u64 {
    let mut files = std::collections::BTreeMap::new();
    for pid in processes::all() {
        for descriptor in fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten() {
            let target = fs::read_link(descriptor.path()).unwrap_or_default();
            let target = target.as_os_str().as_encoded_bytes();
            let is_in_memory = target.starts_with(b"/memfd:") || target.starts_with(b"/dev/");
            if target.ends_with(b" (deleted)")
                && !is_in_memory
                && let Ok(file) = fs::metadata(descriptor.path())
            {
                files.insert((file.dev(), file.ino()), file.blocks() * 512);
            }
        }
    }
    files.values().sum()
}
