//! `read_file`, `write_file` and `replace_in_file`. They touch regular files of the working copy and nothing else.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Error, ErrorKind, Read};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Component, Path, PathBuf};

use pier_bridge::frames::{FileQuestion, Page, Places};

use crate::stream::Stream;

/// A sparse file can be of any size, and the guest answers nothing else while it reads.
const MAX_SKIPPED_BYTES: u64 = 256 << 20;
const MAX_EDITED_BYTES: u64 = 8_000_000;

pub fn answer(id: u32, question: FileQuestion, places: &Places, stream: &Stream) {
    match question {
        FileQuestion::Read(it) => {
            stream.serve(id, it, |it| read(places, &it.path, it.start_line, it.end_line, it.keep))
        }
        FileQuestion::Write(it) => stream.serve(id, it, |it| write(places, &it.path, &it.content)),
        FileQuestion::Replace(it) => stream.serve(id, it, |it| replace(places, &it.path, &it.old, &it.new)),
        FileQuestion::StoreAnswer(it) => stream.serve(id, it, |it| {
            fs::write("/submission/output", &it.0)?;
            write(places, "output", &it.0)
        }),
    }
}

fn read(places: &Places, path: &str, start_line: u64, end_line: u64, keep: usize) -> io::Result<Page> {
    let file = open(places, &resolve(places, path)?, File::options().read(true))?;
    let file_bytes = file.metadata()?.len();
    let mut reader = BufReader::with_capacity(crate::CHUNK_BYTES, file).take(MAX_SKIPPED_BYTES);
    let mut skipped = 0;
    while skipped + 1 < start_line && reader.skip_until(b'\n')? > 0 {
        skipped += 1;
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

fn write(places: &Places, path: &str, content: &str) -> io::Result<()> {
    let path = resolve(places, path)?;
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    // Modes are not sealed, so a new script gets the one that the patch will give it.
    let mode = if content.starts_with("#!") { 0o755 } else { 0o644 };
    overwrite(&open(places, &path, File::options().write(true).create(true).mode(mode))?, content.as_bytes())
}

fn replace(places: &Places, path: &str, old: &str, new: &str) -> io::Result<()> {
    let file = open(places, &resolve(places, path)?, File::options().read(true).write(true))?;
    let mut content = Vec::new();
    (&file).take(MAX_EDITED_BYTES + 1).read_to_end(&mut content)?;
    if content.len() as u64 > MAX_EDITED_BYTES {
        return Err(Error::other(format!("the file is over {MAX_EDITED_BYTES} bytes")));
    }
    let finder = memchr::memmem::Finder::new(old);
    let start = finder.find(&content).unwrap_or(0);
    // `aa` is ambiguous in `aaa` too, though the two matches overlap.
    let overlaps = content.get(start + 1..).is_some_and(|rest| finder.find(rest).is_some());
    match finder.find_iter(&content).count() {
        1 if !overlaps => {
            content.splice(start..start + old.len(), new.bytes());
            overwrite(&file, &content)
        }
        count => {
            let count = count.max(2 * usize::from(overlaps));
            Err(Error::other(format!("`old` occurs {count} times, but must occur exactly once")))
        }
    }
}

/// Reserves the room first, so that a full disk leaves the file as it was.
fn overwrite(file: &File, content: &[u8]) -> io::Result<()> {
    if !content.is_empty() {
        rustix::fs::fallocate(file, rustix::fs::FallocateFlags::KEEP_SIZE, 0, content.len() as u64)?;
    }
    file.write_all_at(content, 0)?;
    file.set_len(content.len() as u64)
}

/// Follows symlinks as far as the path exists, and refuses to end up outside the working copy.
fn resolve(places: &Places, path: &str) -> io::Result<PathBuf> {
    if path.len() > 4096 {
        return Err(ErrorKind::InvalidFilename.into());
    }
    let wanted = Path::new(&places.working_copy).join(path);
    let resolved = wanted.ancestors().find_map(|existing| {
        let missing = wanted.strip_prefix(existing).ok()?;
        let mut resolved = existing.canonicalize().ok()?;
        resolved.extend(missing);
        Some(resolved)
    });
    resolved
        .filter(|path| {
            path.starts_with(&places.working_copy) && !path.components().any(|part| part == Component::ParentDir)
        })
        .ok_or_else(|| Error::other(format!("the path is outside the working copy, {}", places.working_copy)))
}

fn open(places: &Places, path: &Path, options: &mut fs::OpenOptions) -> io::Result<File> {
    open_regular(path, options, places.submission())
}

/// Never blocks on a FIFO or a lease. The check on what was opened holds even if a background job has swapped a
/// directory for a symlink in the meantime, say to the guest's own stream.
pub fn open_regular(path: &Path, options: &mut fs::OpenOptions, mount: &str) -> io::Result<File> {
    let file = options.custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW | libc::O_NOCTTY).open(path)?;
    let metadata = file.metadata()?;
    if !metadata.is_file() || metadata.dev() != fs::metadata(mount)?.dev() {
        return Err(Error::other("not a regular file"));
    }
    Ok(file)
}
