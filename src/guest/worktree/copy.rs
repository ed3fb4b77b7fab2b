//! Makes the working copy out of the package.

use std::fs::File;
use std::io::{self, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::OnceLock;

use pier_bridge::frames::{DISPLACED_INSTRUCTION, Places};
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, fstat, mkdirat, openat, statat, symlinkat, unlinkat};
use rustix::time::{ClockId, clock_gettime};

use super::disk::{names, open_directory, open_file, read_link};
use crate::CHUNK_BYTES;

/// By the clock that stamps files. What has an earlier ctime is as it was copied.
pub static COPIED_AT_NS: OnceLock<u64> = OnceLock::new();

/// Returns how many entries the package has: files, symlinks and empty directories.
pub fn make(places: &Places, task_files: &[String]) -> io::Result<usize> {
    std::fs::create_dir_all(&places.working_copy)?;
    let package = open_directory(CWD, &places.package)?;
    let working_copy = open_directory(CWD, &places.working_copy)?;
    let device = fstat(&package)?.st_dev;
    let mut buffer = vec![0; CHUNK_BYTES];
    let mut entries = 0;
    let mut skipped = Vec::new();
    let mut unread = vec![String::from(".")];
    while let Some(directory) = unread.pop() {
        let source = open_directory(&package, &directory)?;
        let target = open_directory(&working_copy, &directory)?;
        let names: Vec<_> = names(&source, &mut [MaybeUninit::uninit(); CHUNK_BYTES]).collect::<Result<_, _>>()?;
        entries += usize::from(names.is_empty());
        for name in names {
            let name = name.into_string().map_err(io::Error::other)?;
            let path = if directory == "." { name.clone() } else { format!("{directory}/{name}") };
            let stat = statat(&source, &name, AtFlags::SYMLINK_NOFOLLOW)?;
            let is_directory = FileType::from_raw_mode(stat.st_mode) == FileType::Directory;
            entries += usize::from(!is_directory);
            // A `VOLUME` of the image can be mounted inside the package.
            let is_mount_point = is_directory && stat.st_dev != device;
            if is_mount_point || task_files.contains(&path) {
                skipped.push(path);
            } else if is_directory {
                mkdirat(&target, &name, Mode::from_raw_mode(0o755))?;
                unread.push(path);
            } else {
                copy_entry(&source, &target, &name, stat.st_mode, &mut buffer)?;
            }
        }
    }
    // A directory that held only what was skipped is no part of the repository.
    for directory in skipped.iter().flat_map(|path| Path::new(path).ancestors().skip(1)) {
        let _ = unlinkat(&working_copy, directory, AtFlags::REMOVEDIR);
    }
    let now = clock_gettime(ClockId::RealtimeCoarse);
    COPIED_AT_NS.get_or_init(|| nanoseconds(now.tv_sec, now.tv_nsec as u64));
    Ok(entries)
}

pub fn nanoseconds(seconds: i64, nanoseconds: u64) -> u64 {
    (seconds as u64).wrapping_mul(1_000_000_000).wrapping_add(nanoseconds)
}

fn copy_entry(source: &OwnedFd, target: &OwnedFd, name: &str, mode: u32, buffer: &mut [u8]) -> io::Result<()> {
    let own_name = if name == DISPLACED_INSTRUCTION { "instruction.md" } else { name };
    if FileType::from_raw_mode(mode) == FileType::Symlink {
        return Ok(symlinkat(read_link(source, name)?, target, own_name)?);
    }
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let mut copy = File::from(openat(target, own_name, flags, Mode::from_raw_mode(mode))?);
    let mut original = open_file(source, name)?;
    while let count @ 1.. = original.read(buffer)? {
        copy.write_all(&buffer[..count])?;
    }
    Ok(())
}
