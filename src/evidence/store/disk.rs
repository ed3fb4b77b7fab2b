//! Reading and writing the files of an output directory.

use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

/// `None` if there is no such file.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    let Some(bytes) = unless_missing(fs::read(path))? else { return Ok(None) };
    Ok(Some(serde_json::from_slice(&bytes)?))
}

pub fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
        other => other.map(Some),
    }
}

/// `None` if there is no such file.
pub fn length(path: &Path) -> Option<u64> {
    fs::metadata(path).ok().map(|metadata| metadata.len())
}

pub fn write_atomically(path: &Path, value: &impl Serialize) -> io::Result<()> {
    let partial = path.with_extension("partial");
    let mut writer = BufWriter::with_capacity(64 << 10, File::create(&partial)?);
    serde_json::to_writer(&mut writer, value)?;
    writer.write_all(b"\n")?;
    writer.into_inner()?.sync_data()?;
    fs::rename(partial, path)
}

/// Writes something that the result line holds too. The agent chose these names, so one that the file system cannot
/// take is skipped and does not stop the run.
pub fn write_copy(path: &Path, content: &[u8]) -> io::Result<()> {
    use ErrorKind::{AlreadyExists, InvalidFilename, IsADirectory, NotADirectory};
    let made = path.parent().map_or(Ok(()), fs::create_dir_all);
    match made.and_then(|()| fs::write(path, content)) {
        Err(error) if matches!(error.kind(), InvalidFilename | NotADirectory | IsADirectory | AlreadyExists) => {
            log::warn!("{path:?} is only in the result line: {error}");
            Ok(())
        }
        written => written,
    }
}
