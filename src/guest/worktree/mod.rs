//! Makes the working copy, and reads it back.
//!
//! Paths are relative to an open root, so that the longest safe path still fits PATH_MAX.

mod copy;
mod disk;
mod list;

use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;

use bytes::Bytes;
use pier_bridge::frames::{Part, Places, TreeQuestion};
use sha2::{Digest, Sha256};

use crate::CHUNK_BYTES;
use crate::stream::Stream;

pub fn answer(id: u32, question: TreeQuestion, places: &Places, stream: &Stream) {
    match question {
        TreeQuestion::MakeWorkingCopy(it) => stream.serve(id, it, |it| copy::make(places, &it.task_files)),
        TreeQuestion::Locate(it) => stream.serve(id, it, |_| locate(places)),
        TreeQuestion::List(it) => stream.serve(id, it, |it| list::directories(places, &it)),
        TreeQuestion::Fetch(it) => stream.serve(id, it, |it| Ok(each_part(places, &it.0, fetch))),
        TreeQuestion::Checksum(it) => stream.serve(id, it, |it| Ok(each_part(places, &it.0, checksum))),
    }
}

fn locate(places: &Places) -> io::Result<Bytes> {
    Ok(std::fs::canonicalize(&places.working_copy)?.into_os_string().into_vec().into())
}

fn each_part<T>(places: &Places, parts: &[Part], read: fn(Box<dyn Read>) -> io::Result<T>) -> Vec<Option<T>> {
    let root = disk::open_working_copy(places).ok();
    parts.iter().map(|part| open_part(root.as_ref()?, part).and_then(read).ok()).collect()
}

fn open_part(root: &OwnedFd, part: &Part) -> io::Result<Box<dyn Read>> {
    match disk::open_file(root, &*part.path) {
        Ok(mut file) => {
            file.seek(SeekFrom::Start(part.offset))?;
            Ok(Box::new(file.take(part.length)))
        }
        Err(_) => Ok(Box::new(io::Cursor::new(disk::read_link(root, &*part.path)?))),
    }
}

fn fetch(mut part: Box<dyn Read>) -> io::Result<Bytes> {
    let mut content = Vec::new();
    part.read_to_end(&mut content)?;
    Ok(content.into())
}

fn checksum(part: Box<dyn Read>) -> io::Result<[u8; 32]> {
    let mut part = BufReader::with_capacity(CHUNK_BYTES, part);
    let mut hasher = Sha256::new();
    while let chunk @ [_, ..] = part.fill_buf()? {
        hasher.update(chunk);
        let count = chunk.len();
        part.consume(count);
    }
    Ok(hasher.finalize().into())
}
