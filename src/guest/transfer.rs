//! Takes in a task's tests or solution, and carries artifacts to a separate verifier, as a tar that moves in pieces.
//!
//! Packing and unpacking can take long, so they run as programs of their own and the guest goes on answering.

use std::ffi::{CStr, CString};
use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use pier_bridge::frames::PACK_EXCLUDE;

const ARCHIVE: &str = "/.pier-artifacts.tar";
const PIECE_BYTES: u64 = 1 << 20;

/// `arguments` are paths, each followed by any number of `PACK_EXCLUDE` and a pattern. A missing path is no error.
pub fn pack(arguments: &[String]) -> io::Result<()> {
    remove(Path::new(ARCHIVE))?;
    let mut archive = tar::Builder::new(BufWriter::new(File::create_new(ARCHIVE)?));
    archive.follow_symlinks(false);
    let mut arguments = arguments.iter().peekable();
    while let Some(root) = arguments.next() {
        let mut patterns = Vec::new();
        while arguments.next_if(|argument| *argument == PACK_EXCLUDE).is_some() {
            patterns.push(CString::new(arguments.next().map_or("", String::as_str))?);
        }
        pack_tree(&mut archive, Path::new(root), &patterns)?;
    }
    archive.into_inner()?.flush()
}

fn pack_tree(archive: &mut tar::Builder<impl Write>, root: &Path, patterns: &[CString]) -> io::Result<()> {
    let mut unpacked = vec![root.to_owned()];
    while let Some(path) = unpacked.pop() {
        let Ok(kind) = path.symlink_metadata().map(|metadata| metadata.file_type()) else { continue };
        let is_special = !(kind.is_file() || kind.is_dir() || kind.is_symlink());
        let inside = path.strip_prefix(root).unwrap_or(&path);
        if is_special || (path != root && is_excluded(inside, patterns)) {
            continue;
        }
        archive.append_path_with_name(&path, path.strip_prefix("/").unwrap_or(&path))?;
        if kind.is_dir() {
            for entry in fs::read_dir(&path)? {
                unpacked.push(entry?.path());
            }
        }
    }
    Ok(())
}

/// As `tar --exclude` does for `./<inside>`: a pattern can match from any segment on.
fn is_excluded(inside: &Path, patterns: &[CString]) -> bool {
    let name = [b"./", inside.as_os_str().as_bytes(), b"\0"].concat();
    let starts = [0].into_iter().chain(memchr::memchr_iter(b'/', &name).map(|slash| slash + 1));
    let mut tails = starts.filter_map(|start| CStr::from_bytes_with_nul(&name[start..]).ok());
    // SAFETY: both are strings that end in a NUL.
    let matches = |pattern: &CString, tail: &CStr| unsafe { libc::fnmatch(pattern.as_ptr(), tail.as_ptr(), 0) == 0 };
    tails.any(|tail| patterns.iter().any(|pattern| matches(pattern, tail)))
}

/// Each of `roots` that the archive has replaces what is there.
pub fn unpack(roots: &[String]) -> io::Result<()> {
    let mut archive = tar::Archive::new(BufReader::new(File::open(ARCHIVE)?));
    archive.set_preserve_permissions(true);
    archive.set_preserve_ownerships(true);
    for entry in archive.entries()? {
        let mut entry = entry?;
        let path = Path::new("/").join(entry.path()?);
        if roots.iter().any(|root| path == Path::new(root)) {
            // A mount point is emptied, but cannot be removed.
            let _ = remove(&path);
        }
        entry.unpack_in("/")?;
    }
    fs::remove_file(ARCHIVE)
}

/// Makes the archive the whole content of `directory`.
pub fn place(directory: &Path) -> io::Result<()> {
    // A mount point is emptied, but cannot be removed.
    remove(directory).or_else(|error| if error.kind() == io::ErrorKind::ResourceBusy { Ok(()) } else { Err(error) })?;
    tar::Archive::new(BufReader::new(File::open(ARCHIVE)?)).unpack(directory)?;
    fs::remove_file(ARCHIVE)
}

/// Empty at the end.
pub fn read_piece(offset: u64) -> io::Result<Bytes> {
    let mut archive = File::open(ARCHIVE)?;
    archive.seek(SeekFrom::Start(offset))?;
    let mut piece = Vec::new();
    archive.take(PIECE_BYTES).read_to_end(&mut piece)?;
    Ok(piece.into())
}

pub fn write_piece(offset: u64, piece: &[u8]) -> io::Result<()> {
    // The agent may have put something there, which could take too long to remove.
    if offset == 0 && fs::symlink_metadata(ARCHIVE).is_ok() {
        let unused_name = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
        fs::rename(ARCHIVE, format!("{ARCHIVE}.{unused_name}"))?;
    }
    File::options().write(true).create_new(offset == 0).open(ARCHIVE)?.write_all_at(piece, offset)
}

/// Removes whatever is at `path`, without following it.
fn remove(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Err(_) => Ok(()),
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
    }
}
