//! A task's directory. Nothing outside it is ever read, since a task could point a symlink at a secret.

use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use ignore::WalkBuilder;

use crate::commands::seal::files::{self, PackedFiles};
use crate::contract::{Entry, MAX_FILES, MAX_LINE_BYTES, Mode};

const IGNORE_FILE: &str = ".harborignore";

pub struct Folder {
    root: PathBuf,
}

/// Which of a directory's files count.
#[derive(Clone, Copy, PartialEq)]
pub enum Selection {
    /// What Harbor uploads: all but what `.harborignore` names.
    Uploaded,
    /// What a build would see.
    All,
}

impl Folder {
    pub fn open(directory: &Path) -> Result<Self> {
        Ok(Self { root: directory.canonicalize()? })
    }

    pub fn has(&self, name: &str) -> bool {
        self.root.join(name).symlink_metadata().is_ok()
    }

    pub fn has_files_in(&self, name: &str) -> bool {
        self.root.join(name).read_dir().is_ok_and(|mut entries| entries.next().is_some())
    }

    /// Where `name` really is.
    pub fn resolve(&self, name: &str) -> Result<PathBuf> {
        let resolved = self.root.join(name).canonicalize().with_context(|| name.to_owned())?;
        ensure!(resolved.starts_with(&self.root), "{name} is a symlink that leaves the task");
        ensure!(resolved.is_file() || resolved.is_dir(), "{name} is a special file");
        Ok(resolved)
    }

    pub fn read_text(&self, name: &str) -> Result<String> {
        ensure!(self.has(name), "it has no {name}");
        files::read_text(&self.resolve(name)?).with_context(|| name.to_owned())
    }

    /// The files under `name`, by their path from there. A symlink among them stays one, as in Harbor.
    pub fn read_files(&self, name: &str, selection: Selection) -> Result<PackedFiles> {
        ensure!(self.has(name), "it has no {name}/");
        let directory = self.resolve(name)?;
        let mut walk = WalkBuilder::new(&directory);
        walk.standard_filters(false);
        if selection == Selection::Uploaded {
            walk.add_custom_ignore_filename(IGNORE_FILE).filter_entry(|entry| entry.file_name() != IGNORE_FILE);
        }
        let mut files = PackedFiles::new();
        let mut bytes = 0;
        for (count, found) in walk.build().skip(1).enumerate() {
            let found = found?;
            bytes += found.metadata()?.len();
            ensure!(count < MAX_FILES, "{name}/ has more than {MAX_FILES} entries");
            ensure!(bytes < MAX_LINE_BYTES as u64, "{name}/ is over 256 MiB");
            let path = found.path().strip_prefix(&directory)?;
            let path = path.to_str().with_context(|| format!("the name {name}/{} is not UTF-8", path.display()))?;
            if let Some(entry) = read_entry(found.path()).with_context(|| format!("{name}/{path}"))? {
                files.insert(path.to_owned(), entry);
            }
        }
        Ok(files)
    }
}

/// `None` for a directory that its files imply.
fn read_entry(path: &Path) -> Result<Option<Entry>> {
    let metadata = path.symlink_metadata()?;
    if metadata.is_dir() {
        let is_empty = path.read_dir()?.next().is_none();
        return Ok(is_empty.then(|| Entry { mode: Mode::EmptyDirectory, content: Default::default() }));
    }
    if metadata.is_symlink() {
        let target = path.read_link()?.into_os_string().into_vec();
        return Ok(Some(Entry { mode: Mode::Symlink, content: target.into() }));
    }
    if !metadata.is_file() {
        bail!("it is a special file");
    }
    let mode = if metadata.mode() & 0o100 != 0 { Mode::Executable } else { Mode::File };
    Ok(Some(Entry { mode, content: std::fs::read(path)?.into() }))
}
