//! Lists directories of the working copy.

use std::ffi::CStr;
use std::fs::File;
use std::io::{self, Read};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use pier_bridge::frames::{Compare, DISPLACED_INSTRUCTION, Kind, List, Listing, Places, Stamp, Stat, Unlisted};
use rustix::fs::{AtFlags, CWD, FileType, fstat, statat};
use rustix::io::Errno;

use super::copy::{COPIED_AT_NS, nanoseconds};
use super::disk::{names, open_directory, open_file, open_working_copy, read_link};
use crate::CHUNK_BYTES;

const MAX_DIRECTORY_BYTES: usize = 32 << 20;
/// Small, since the answer is held in the sandbox's own memory.
const ANSWER_BYTES: usize = 1 << 20;
const BYTES_PER_ENTRY: usize = 64;
const UNREADABLE: Unlisted = Unlisted::Found(Kind::Unreadable);

struct Lister<'a> {
    question: &'a List,
    working_copy: OwnedFd,
    package: Option<OwnedFd>,
    /// Set if other file systems are not to be entered.
    only_device: Option<u64>,
    buffer: Vec<u8>,
    answer_bytes: usize,
}

pub fn directories(places: &Places, question: &List) -> io::Result<Vec<Result<Listing, Unlisted>>> {
    let working_copy = match open_working_copy(places) {
        Ok(working_copy) => working_copy,
        Err(Errno::NOENT) => return Ok(vec![Ok(Listing::default())]),
        Err(_) => return Ok(vec![Err(Unlisted::Found(instead_of_working_copy(places)))]),
    };
    let package = match question.compare {
        Compare::Nothing => None,
        Compare::Touched | Compare::Everything => Some(open_directory(CWD, &places.package)?),
    };
    let only_device = (places.working_copy == "/").then_some(fstat(&working_copy)?.st_dev);
    let buffer = vec![0; 2 * CHUNK_BYTES];
    let mut lister = Lister { question, working_copy, package, only_device, buffer, answer_bytes: 0 };
    let mut listings = Vec::new();
    for directory in &question.directories {
        listings.push(lister.list(if directory.is_empty() { b"." } else { directory }));
        if lister.answer_bytes > ANSWER_BYTES {
            break;
        }
    }
    Ok(listings)
}

fn instead_of_working_copy(places: &Places) -> Kind {
    let found = statat(CWD, &places.working_copy, AtFlags::SYMLINK_NOFOLLOW);
    match found.map(|stat| FileType::from_raw_mode(stat.st_mode)) {
        Ok(FileType::Symlink) => Kind::Symlink,
        Ok(FileType::Directory) | Err(_) => Kind::Unreadable,
        Ok(_) => Kind::Special,
    }
}

impl Lister<'_> {
    fn list(&mut self, path: &[u8]) -> Result<Listing, Unlisted> {
        let directory = match open_directory(&self.working_copy, path) {
            Ok(directory) => directory,
            // A job that still runs has removed it.
            Err(Errno::NOENT) => return Ok(Listing::default()),
            Err(_) => return Err(UNREADABLE),
        };
        let original = self.package.as_ref().and_then(|package| open_directory(package, path).ok());
        let most_bytes = self.answer_bytes + MAX_DIRECTORY_BYTES;
        let mut listing = Listing::default();
        for name in names(&directory, &mut [MaybeUninit::uninit(); CHUNK_BYTES]) {
            let name = name.map_err(|_| UNREADABLE)?;
            let stat = match self.describe(&directory, original.as_ref(), &name) {
                Ok(stat) => stat,
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                Err(_) => unreadable(),
            };
            let is_file = matches!(stat.kind, Kind::File | Kind::Executable);
            if self.question.reads_gitignore && is_file && name.as_c_str() == c".gitignore" {
                listing.gitignore = read_gitignore(&directory).unwrap_or_default().into();
                self.answer_bytes += listing.gitignore.len();
            }
            self.answer_bytes += name.count_bytes() + BYTES_PER_ENTRY;
            if self.answer_bytes > most_bytes {
                return Err(Unlisted::TooLarge);
            }
            listing.entries.push((name.into_bytes().into(), stat));
        }
        Ok(listing)
    }

    fn describe(&mut self, directory: &OwnedFd, original: Option<&OwnedFd>, name: &CStr) -> io::Result<Stat> {
        let found = statat(directory, name, AtFlags::SYMLINK_NOFOLLOW)?;
        let kind = match FileType::from_raw_mode(found.st_mode) {
            FileType::Directory if self.only_device.is_some_and(|device| device != found.st_dev) => Kind::Special,
            FileType::Directory => Kind::Directory,
            FileType::Symlink => Kind::Symlink,
            FileType::RegularFile if found.st_mode & 0o100 != 0 => Kind::Executable,
            FileType::RegularFile => Kind::File,
            _ => Kind::Special,
        };
        let stamp = Stamp { inode: found.st_ino, ctime_ns: nanoseconds(found.st_ctime, found.st_ctime_nsec) };
        let is_as_copied = COPIED_AT_NS.get().is_some_and(|copied_at| stamp.ctime_ns < *copied_at);
        let as_in_package = match self.question.compare {
            Compare::Nothing => false,
            Compare::Touched if is_as_copied => true,
            Compare::Touched | Compare::Everything => self.is_as_in(original, directory, name, kind)?,
        };
        Ok(Stat { kind, size: found.st_size as u64, linked: found.st_nlink > 1, as_in_package, stamp })
    }

    /// Fails for a file that cannot be read.
    fn is_as_in(
        &mut self,
        original: Option<&OwnedFd>,
        directory: &OwnedFd,
        name: &CStr,
        kind: Kind,
    ) -> io::Result<bool> {
        let original = original.map(|original| (original, name_in_package(original, name)));
        Ok(match kind {
            Kind::File | Kind::Executable => {
                let file = open_file(directory, name)?;
                let original = original.and_then(|(original, name)| open_file(original, name).ok());
                original.is_some_and(|original| have_same_bytes(&file, &original, &mut self.buffer).unwrap_or(false))
            }
            Kind::Symlink => {
                let target = read_link(directory, name)?;
                original.and_then(|(original, name)| read_link(original, name).ok()) == Some(target)
            }
            Kind::Directory | Kind::Special | Kind::Unreadable => false,
        })
    }
}

fn unreadable() -> Stat {
    Stat { kind: Kind::Unreadable, size: 0, linked: false, as_in_package: false, stamp: Stamp::default() }
}

fn name_in_package<'a>(original: &OwnedFd, name: &'a CStr) -> &'a [u8] {
    let is_displaced =
        name == c"instruction.md" && statat(original, DISPLACED_INSTRUCTION, AtFlags::SYMLINK_NOFOLLOW).is_ok();
    if is_displaced { DISPLACED_INSTRUCTION.as_bytes() } else { name.to_bytes() }
}

fn read_gitignore(directory: &OwnedFd) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    open_file(directory, ".gitignore")?.take(MAX_DIRECTORY_BYTES as u64).read_to_end(&mut text)?;
    Ok(text)
}

fn have_same_bytes(file: &File, original: &File, buffer: &mut [u8]) -> io::Result<bool> {
    let size = original.metadata()?.len();
    if file.metadata()?.len() != size {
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
