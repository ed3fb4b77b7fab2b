//! A task's directory. A symlink in it is read only if it stays inside, since a task could point one at a secret.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ignore::WalkBuilder;

use crate::commands::seal::files::{self, Files};
use crate::contract::{MAX_FILES, MAX_LINE_BYTES};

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
    pub fn resolve(&self, name: impl AsRef<Path>) -> Result<PathBuf> {
        let name = name.as_ref();
        let resolved = self.root.join(name).canonicalize().with_context(|| name.display().to_string())?;
        ensure!(resolved.starts_with(&self.root), "{} is a symlink that leaves the task", name.display());
        ensure!(resolved.is_file() || resolved.is_dir(), "{} is a special file", name.display());
        Ok(resolved)
    }

    pub fn read_text(&self, name: &str) -> Result<String> {
        ensure!(self.has(name), "it has no {name}");
        files::read_text(&self.resolve(name)?).with_context(|| name.to_owned())
    }

    /// The files under `name`, by their path from there.
    pub fn read_files(&self, name: &str, selection: Selection) -> Result<Files> {
        ensure!(self.has(name), "it has no {name}/");
        let directory = self.resolve(name)?;
        let mut walk = WalkBuilder::new(&directory);
        walk.standard_filters(false).follow_links(true);
        if selection == Selection::Uploaded {
            walk.add_custom_ignore_filename(IGNORE_FILE).filter_entry(|entry| entry.file_name() != IGNORE_FILE);
        }
        let mut files = Files::new();
        let mut bytes = 0;
        for (count, entry) in walk.build().enumerate() {
            ensure!(count < MAX_FILES, "{name}/ has more than {MAX_FILES} entries");
            let entry = entry?;
            let resolved = self.resolve(entry.path().strip_prefix(&self.root)?)?;
            let metadata = resolved.metadata()?;
            if metadata.is_dir() {
                continue;
            }
            bytes += metadata.len();
            ensure!(bytes < MAX_LINE_BYTES as u64, "{name}/ is over 256 MiB");
            let path = entry.path().strip_prefix(&directory)?;
            let path = path.to_str().with_context(|| format!("the name {name}/{} is not UTF-8", path.display()))?;
            let content = std::fs::read(&resolved).with_context(|| format!("{name}/{path}"))?;
            files.insert(path.to_owned(), files::file(content, metadata.mode() & 0o100 != 0));
        }
        Ok(files)
    }
}
