//! Makes the working copy, and reads it back once nothing else is alive to change it.
//!
//! Paths are relative to an open root, so that the longest safe path still fits PATH_MAX.

use std::ffi::CStr;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;

use bytes::Bytes;
use pier_bridge::frames::{Entry, Listing, Places, TreeQuestion};
use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, mkdirat, openat, statat};
use rustix::io::Errno;
use rustix::path::Arg;

use crate::CHUNK_BYTES;
use crate::stream::Stream;

const MAX_LISTED_BYTES: usize = 32 << 20;

pub fn answer(id: u32, question: TreeQuestion, places: &Places, stream: &Stream) {
    match question {
        TreeQuestion::MakeWorkingCopy(it) => stream.serve(id, it, |it| create(places, &it.task_files)),
        TreeQuestion::List(it) => stream.serve(id, it, |it| list(places, &it.0)),
        TreeQuestion::Fetch(it) => stream.serve(id, it, |it| Ok(fetch(places, &it.0))),
    }
}

/// Returns how many files the workspace has.
fn create(places: &Places, task_files: &[String]) -> io::Result<usize> {
    std::fs::create_dir_all(&places.working_copy)?;
    let (workspace, worktree) = (open_directory(CWD, &places.package)?, open_directory(CWD, &places.working_copy)?);
    let mut buffer = vec![0; CHUNK_BYTES];
    let (mut directories, mut files) = (Vec::new(), 0);
    let mut unread = vec![String::from(".")];
    while let Some(directory) = unread.pop() {
        let source = open_directory(&workspace, &directory)?;
        let target = open_directory(&worktree, &directory)?;
        for name in names(&source) {
            let name = name?.into_string().map_err(io::Error::other)?;
            let path = if directory == "." { name.clone() } else { format!("{directory}/{name}") };
            let mode = statat(&source, &name, AtFlags::SYMLINK_NOFOLLOW)?.st_mode;
            if FileType::from_raw_mode(mode) == FileType::Directory {
                mkdirat(&target, &name, Mode::from_raw_mode(0o755))?;
                directories.push(path.clone());
                unread.push(path);
                continue;
            }
            files += 1;
            if !task_files.contains(&path) {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::CLOEXEC;
                let mut copy = File::from(openat(&target, &name, flags, Mode::from_raw_mode(mode))?);
                let mut original = open_file(&source, &name)?;
                while let count @ 1.. = original.read(&mut buffer)? {
                    copy.write_all(&buffer[..count])?;
                }
            }
        }
    }
    // A repository has no empty directories: these held a task file or a mount point.
    for directory in directories.iter().rev() {
        let _ = rustix::fs::unlinkat(&worktree, directory, AtFlags::REMOVEDIR);
    }
    Ok(files)
}

fn list(places: &Places, directories: &[String]) -> io::Result<Option<Vec<Listing>>> {
    let workspace = open_directory(CWD, &places.package)?;
    let worktree = match open_directory(CWD, &places.working_copy) {
        Ok(worktree) => worktree,
        Err(Errno::NOENT) => return Ok(Some(vec![Ok(Vec::new())])),
        Err(_) => {
            let found = statat(CWD, &places.working_copy, AtFlags::SYMLINK_NOFOLLOW)
                .map(|stat| FileType::from_raw_mode(stat.st_mode));
            return Ok(Some(vec![Err(match found {
                Ok(FileType::Symlink) => Entry::Symlink,
                Ok(FileType::Directory) | Err(_) => Entry::Unreadable,
                Ok(_) => Entry::Special,
            })]));
        }
    };
    let mut buffer = vec![0; 2 * CHUNK_BYTES];
    let mut listed_bytes = 0;
    let mut listings = Vec::new();
    for directory in directories {
        let directory = if directory.is_empty() { "." } else { directory };
        let Ok(current) = open_directory(&worktree, directory) else {
            listings.push(Err(Entry::Unreadable));
            continue;
        };
        let original = open_directory(&workspace, directory).ok();
        let mut listing = Ok(Vec::new());
        for name in names(&current) {
            let (Ok(name), Ok(entries)) = (name, &mut listing) else {
                listing = Err(Entry::Unreadable);
                break;
            };
            listed_bytes += name.count_bytes() + 64;
            if listed_bytes > MAX_LISTED_BYTES {
                return Ok(None);
            }
            let entry = describe(&current, original.as_ref(), &name, &mut buffer).unwrap_or(Entry::Unreadable);
            entries.push((name.into_bytes().into(), entry));
        }
        listings.push(listing);
    }
    Ok(Some(listings))
}

fn fetch(places: &Places, paths: &[String]) -> Vec<Option<Bytes>> {
    let worktree = open_directory(CWD, &places.working_copy).ok();
    let read = |path: &String| {
        let mut content = Vec::new();
        open_file(worktree.as_ref()?, path).ok()?.read_to_end(&mut content).ok()?;
        Some(content.into())
    };
    paths.iter().map(read).collect()
}

fn describe(directory: &OwnedFd, original: Option<&OwnedFd>, name: &CStr, buffer: &mut [u8]) -> io::Result<Entry> {
    let stat = statat(directory, name, AtFlags::SYMLINK_NOFOLLOW)?;
    Ok(match FileType::from_raw_mode(stat.st_mode) {
        FileType::Directory => Entry::Directory,
        FileType::Symlink => Entry::Symlink,
        FileType::RegularFile => {
            let (file, size) = (open_file(directory, name)?, stat.st_size as u64);
            let original = original.and_then(|original| open_file(original, name).ok());
            let as_in_workspace =
                original.is_some_and(|original| same(&file, &original, size, buffer).unwrap_or(false));
            Entry::File { size, linked: stat.st_nlink > 1, as_in_workspace }
        }
        _ => Entry::Special,
    })
}

/// Compares bytes, since timestamps are the agent's to forge.
fn same(file: &File, original: &File, size: u64, buffer: &mut [u8]) -> io::Result<bool> {
    let metadata = original.metadata()?;
    if !metadata.is_file() || metadata.len() != size {
        return Ok(false);
    }
    for offset in (0..size).step_by(CHUNK_BYTES) {
        let count = CHUNK_BYTES.min((size - offset) as usize);
        let (left, right) = buffer[..2 * count].split_at_mut(count);
        file.read_exact_at(left, offset)?;
        original.read_exact_at(right, offset)?;
        if left != right {
            return Ok(false);
        }
    }
    Ok(true)
}

fn names(directory: &OwnedFd) -> impl Iterator<Item = Result<std::ffi::CString, Errno>> {
    let (entries, error) = match Dir::read_from(directory) {
        Ok(entries) => (Some(entries), None),
        Err(error) => (None, Some(Err(error))),
    };
    let names = entries.into_iter().flatten().map(|entry| Ok(entry?.file_name().to_owned()));
    names.filter(|name| !matches!(name, Ok(name) if [c".", c".."].contains(&name.as_c_str()))).chain(error)
}

fn open_directory(parent: impl AsFd, path: impl Arg) -> Result<OwnedFd, Errno> {
    openat(parent, path, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
}

fn open_file(parent: impl AsFd, path: impl Arg) -> io::Result<File> {
    Ok(openat(parent, path, OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?.into())
}
