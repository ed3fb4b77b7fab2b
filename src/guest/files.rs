//! `read_file`, `write_file` and `replace_in_file`. They touch regular files and nothing else.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufRead, BufReader, Error, ErrorKind, Read as _};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Component, Path, PathBuf};

use pier_bridge::frames::{FileQuestion, Page, Places, Read, Replace, StoreAnswer, Target, Write};
use rustix::fs::{FallocateFlags, OFlags, PROC_SUPER_MAGIC, fallocate, fstatfs};
use rustix::io::Errno;

use crate::stream::Stream;

/// A sparse file can be of any size, and the guest answers nothing else while it reads.
const MAX_SKIPPED_BYTES: u64 = 256 << 20;
const MAX_EDITED_BYTES: u64 = 8_000_000;
/// The guest would see itself in the first two, and the third holds the guest.
const OFF_LIMITS: [&str; 3] = ["/proc", "/sys", "/.pier"];

pub fn answer(id: u32, question: FileQuestion, places: &Places, stream: &Stream) {
    match question {
        FileQuestion::Read(question) => stream.serve(id, question, |question| read(&question, places)),
        FileQuestion::Write(question) => stream.serve(id, question, |question| write(&question, places)),
        FileQuestion::Replace(question) => stream.serve(id, question, |question| replace(&question, places)),
        FileQuestion::StoreAnswer(question) => stream.serve(id, question, |question| store_answer(question, places)),
    }
}

fn read(question: &Read, places: &Places) -> io::Result<Page> {
    let Read { ref target, start_line, start_byte, end_line, keep } = *question;
    let file = open(target, &resolve(target, places)?, File::options().read(true), places)?;
    let file_bytes = file.metadata()?.len();
    let mut reader = BufReader::with_capacity(crate::CHUNK_BYTES, file).take(MAX_SKIPPED_BYTES);
    let mut skipped = 0;
    while skipped + 1 < start_line && reader.skip_until(b'\n')? > 0 {
        skipped += 1;
    }
    if start_byte > 0 {
        skip_within_line(&mut reader, start_byte)?;
    }
    if reader.limit() == 0 {
        return Err(Error::other("start_line is too far into the file; use run_command"));
    }
    reader.set_limit(keep as u64 + 1);
    let mut bytes = Vec::new();
    let mut line = start_line;
    while line <= end_line && reader.read_until(b'\n', &mut bytes)? > 0 {
        line += 1;
    }
    if bytes.is_empty() && start_line > 1 {
        return Err(Error::other(format!("start_line is past the end; the file has {skipped} lines")));
    }
    let cut = bytes.len() > keep;
    bytes.truncate(keep);
    Ok(Page { bytes: bytes.into(), cut, file_bytes })
}

/// Leaves at least a byte of the line to read.
fn skip_within_line(reader: &mut impl BufRead, count: u64) -> io::Result<()> {
    let mut left = usize::try_from(count).unwrap_or(usize::MAX);
    loop {
        let buffered = reader.fill_buf()?;
        let skipped = &buffered[..left.min(buffered.len())];
        if buffered.is_empty() || skipped.contains(&b'\n') {
            return Err(Error::other("start_byte is past the end of start_line"));
        }
        if left == 0 {
            return Ok(());
        }
        let step = skipped.len();
        reader.consume(step);
        left -= step;
    }
}

fn write(question: &Write, places: &Places) -> io::Result<()> {
    let Write { target, content } = question;
    let path = resolve_writable(target, places)?;
    if let Some(directory) = path.parent() {
        fs::create_dir_all(directory)?;
    }
    // As in a package, a script is executable.
    let mode = if content.starts_with("#!") { 0o755 } else { 0o644 };
    let file = open(target, &path, File::options().write(true).create(true).mode(mode), places)?;
    overwrite(&file, content.as_bytes())
}

fn replace(question: &Replace, places: &Places) -> io::Result<()> {
    let target = &question.target;
    let file = open(target, &resolve_writable(target, places)?, File::options().read(true).write(true), places)?;
    let mut content = Vec::new();
    (&file).take(MAX_EDITED_BYTES + 1).read_to_end(&mut content)?;
    if content.len() as u64 > MAX_EDITED_BYTES {
        return Err(Error::other(format!("the file is over {MAX_EDITED_BYTES} bytes")));
    }
    question.apply(&mut content).map_err(Error::other)?;
    overwrite(&file, &content)
}

fn store_answer(StoreAnswer(content): StoreAnswer, places: &Places) -> io::Result<()> {
    // Assay's contract keeps a second copy here, which counts against the storage.
    if places.submission() == "/submission" {
        fs::write("/submission/output", &content)?;
    }
    write(&Write { target: Target { path: "output".into(), anywhere: false }, content }, places)
}

/// Reserves the room first, so that a full disk leaves the file as it was.
fn overwrite(file: &File, content: &[u8]) -> io::Result<()> {
    if !content.is_empty() {
        match fallocate(file, FallocateFlags::KEEP_SIZE, 0, content.len() as u64) {
            Ok(()) | Err(Errno::OPNOTSUPP) => {}
            Err(error) => return Err(error.into()),
        }
    }
    file.write_all_at(content, 0)?;
    file.set_len(content.len() as u64)
}

/// Follows symlinks as far as the path exists, and refuses to end up where the target may not be.
fn resolve(target: &Target, places: &Places) -> io::Result<PathBuf> {
    if target.path.len() > 4096 {
        return Err(ErrorKind::InvalidFilename.into());
    }
    let wanted = Path::new(&places.working_copy).join(&target.path);
    let resolved = wanted.ancestors().find_map(|existing| {
        let mut resolved = existing.canonicalize().ok()?;
        resolved.extend(wanted.strip_prefix(existing).ok()?);
        Some(resolved)
    });
    let resolved = resolved.filter(|path| !path.components().any(|part| part == Component::ParentDir));
    if !target.anywhere {
        let outside = || Error::other(format!("the path is outside the working copy, {}", places.working_copy));
        return resolved.filter(|path| path.starts_with(&places.working_copy)).ok_or_else(outside);
    }
    let path = resolved.ok_or(Errno::NOENT)?;
    match OFF_LIMITS.iter().find(|directory| path.starts_with(directory)) {
        Some(directory) => Err(Error::other(format!("the file tools do not reach into {directory}"))),
        None => Ok(path),
    }
}

fn resolve_writable(target: &Target, places: &Places) -> io::Result<PathBuf> {
    let path = resolve(target, places)?;
    if path.starts_with(&places.package) {
        let Places { package, working_copy, .. } = places;
        return Err(Error::other(format!("{package} is read-only; the working copy is {working_copy}")));
    }
    Ok(path)
}

/// The checks on what was opened hold even if a background job has swapped a directory for a symlink since `resolve`.
fn open(target: &Target, path: &Path, options: &mut OpenOptions, places: &Places) -> io::Result<File> {
    let file = open_regular(path, options)?;
    if !target.anywhere && file.metadata()?.dev() != fs::metadata(places.submission())?.dev() {
        return Err(Error::other("not a regular file"));
    }
    Ok(file)
}

/// Never blocks on a FIFO or a lease, and follows no symlink at the end of the path.
pub const CAREFULLY: OFlags = OFlags::NONBLOCK.union(OFlags::NOFOLLOW).union(OFlags::NOCTTY).union(OFlags::CLOEXEC);

/// For a path where the agent can have put anything.
pub fn open_regular(path: &Path, options: &mut OpenOptions) -> io::Result<File> {
    only_regular(options.custom_flags(CAREFULLY.bits() as i32).open(path)?)
}

/// Refuses the guest's own stream and memory, among others.
pub fn only_regular(file: File) -> io::Result<File> {
    if !file.metadata()?.is_file() || fstatfs(&file)?.f_type == PROC_SUPER_MAGIC {
        return Err(Error::other("not a regular file"));
    }
    Ok(file)
}
