//! Opens things in a tree that the agent controls, without blocking or following a symlink.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use pier_bridge::frames::Places;
use rustix::fs::{CWD, Mode, OFlags, RawDir, openat, readlinkat};
use rustix::io::Errno;
use rustix::path::Arg;

use crate::files::{CAREFULLY, only_regular};

pub fn open_working_copy(places: &Places) -> Result<OwnedFd, Errno> {
    if places.in_place {
        // An image's working directory can be a symlink.
        return openat(CWD, &places.working_copy, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
    }
    open_directory(CWD, &places.working_copy)
}

pub fn open_directory(parent: impl AsFd, path: impl Arg) -> Result<OwnedFd, Errno> {
    openat(parent, path, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
}

pub fn open_file(parent: impl AsFd, path: impl Arg) -> io::Result<File> {
    only_regular(openat(parent, path, CAREFULLY, Mode::empty())?.into())
}

pub fn read_link(parent: impl AsFd, path: impl Arg) -> io::Result<Vec<u8>> {
    Ok(readlinkat(parent, path, Vec::new())?.into_bytes())
}

/// Without `.` and `..`. It reads from the descriptor itself, since opening a directory again is slow on FUSE.
pub fn names(directory: &OwnedFd, buffer: &mut [MaybeUninit<u8>]) -> impl Iterator<Item = Result<CString, Errno>> {
    let mut entries = RawDir::new(directory, buffer);
    let names = std::iter::from_fn(move || Some(entries.next()?.map(|entry| entry.file_name().to_owned())));
    names.filter(|name| !matches!(name, Ok(name) if [c".", c".."].contains(&name.as_c_str())))
}
