//! Reads a directory for `seal`, and says on stderr what it skips. No symlink in it is followed.

mod git;

use std::collections::BTreeSet;
use std::fs::{self, File, FileType};
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::fs::OFlags;

use self::git::EnclosingRepository;
use super::files::PackedFiles;
use super::withheld::is_withheld;
use crate::contract::{
    Entry, INSTRUCTION, MAX_FILES, MAX_LINE_BYTES, Mode, SCHEMA_VERSION, SafePath, WITHHELD_SEGMENTS,
};
use crate::tree::{Ignores, Place};

/// Templates hold no secrets, and tests often need them.
const ENV_TEMPLATES: [&str; 4] = [".example", ".sample", ".template", ".dist"];
const MAX_NAMED: usize = 10;
const MAX_VISITED: usize = 10 * MAX_FILES;

#[derive(clap::Args)]
#[group(id = "directory")]
pub struct Options {
    /// Pack this .env file of the repository, which is skipped otherwise; can be repeated
    #[arg(long, value_name = "PATH")]
    include: Vec<PathBuf>,
}

/// What git would take, by its path in the package.
pub fn read(root: &Path, options: &Options) -> Result<PackedFiles> {
    let root = root.canonicalize()?;
    ensure!(root.is_dir(), "it is not a directory");
    let within_root = |path: &PathBuf| -> PathBuf {
        path.strip_prefix(&root).unwrap_or(path).components().filter(|part| *part != Component::CurDir).collect()
    };
    let unmet_includes = options.include.iter().map(within_root).collect();
    let mut walk = Walk { root: &root, unmet_includes, packed: Packed::default(), ignored: Vec::new() };
    let repository = Rc::new(EnclosingRepository::around(&root, Path::new(""))?.unwrap_or_default());
    let ignores = repository.outer_ignores.clone();
    let mut unread = vec![Directory { path: PathBuf::new(), repository, ignores, ignored: false }];
    let mut visited = 0;
    while let Some(mut directory) = unread.pop() {
        let gitignore = git::read_gitignore(&root.join(&directory.path))?;
        directory.ignores = directory.ignores.with(Place::directory(bytes(&directory.path)), &gitignore);
        for (path, kind) in list(&root, &directory.path)? {
            visited += 1;
            ensure!(visited < MAX_VISITED, "it has far more than {MAX_FILES} files; list some in .gitignore");
            unread.extend(walk.visit(&directory, path, kind)?);
        }
    }
    walk.finish()
}

struct Directory {
    path: PathBuf,
    repository: Rc<EnclosingRepository>,
    ignores: Ignores,
    /// It is ignored, and read only because tracked files lie in it.
    ignored: bool,
}

struct Walk<'a> {
    root: &'a Path,
    unmet_includes: BTreeSet<PathBuf>,
    packed: Packed,
    ignored: Vec<PathBuf>,
}

impl Walk<'_> {
    /// Returns the entry if it is a directory to go into.
    fn visit(&mut self, parent: &Directory, path: PathBuf, kind: FileType) -> Result<Option<Directory>> {
        let repository = &parent.repository;
        let is_tracked = repository.tracks(&path);
        let is_included = self.unmet_includes.remove(&path);
        let ignored =
            parent.ignored || parent.ignores.decide(bytes(&path), kind.is_dir(), repository.case) == Some(true);
        if ignored && !is_tracked && !is_included {
            self.ignored.push(path);
            return Ok(None);
        }
        if let Some(why) = self.reason_to_skip(&path, kind, is_tracked, is_included) {
            log::info!("skipped {}: {why}", shown(&path));
            return Ok(None);
        }
        let is_empty_submodule = kind.is_dir() && repository.has_submodule(&path) && list(self.root, &path)?.is_empty();
        if !kind.is_dir() || is_empty_submodule {
            self.packed.add(self.root, &path)?;
            return Ok(None);
        }
        // A submodule has rules of its own.
        let has_own_git = self.root.join(&path).join(".git").symlink_metadata().is_ok();
        if has_own_git
            && let Some(inner) = EnclosingRepository::around(self.root, &path)?.filter(|inner| inner.starts_here)
        {
            let ignores = inner.outer_ignores.clone();
            return Ok(Some(Directory { path, repository: Rc::new(inner), ignores, ignored: false }));
        }
        Ok(Some(Directory { path, repository: repository.clone(), ignores: parent.ignores.clone(), ignored }))
    }

    fn reason_to_skip(&self, path: &Path, kind: FileType, is_tracked: bool, is_included: bool) -> Option<String> {
        let full_path = self.root.join(path);
        let name = path.file_name()?.to_string_lossy();
        if let Some(why) = reason_not_to_carry(self.root, path, kind) {
            return Some(why);
        }
        if is_env_file(&name, kind) && !is_included {
            return Some(format!("it can hold secrets; to pack it, pass --include {}", shown(path)));
        }
        let why = if WITHHELD_SEGMENTS.contains(&&*name) {
            "a model must not see it"
        } else if kind.is_dir() && is_withheld(&full_path) {
            "it holds a benchmark task's tests or solution"
        } else if kind.is_dir() && path == Path::new(INSTRUCTION) {
            "the task has this name"
        } else if !is_tracked && is_own_output(&full_path, kind) {
            "it is the bridge's own output, which could show a model an earlier answer"
        } else {
            return None;
        };
        Some(why.into())
    }

    fn finish(self) -> Result<PackedFiles> {
        if let Some(path) = self.unmet_includes.first() {
            bail!("--include {}: no such file was met; give its path within the repository", shown(path));
        }
        let named: Vec<_> = self.ignored.iter().take(MAX_NAMED).map(|path| shown(path)).collect();
        match self.ignored.len() - named.len() {
            _ if named.is_empty() => {}
            0 => log::info!("skipped by .gitignore: {}", named.join(", ")),
            more => log::info!("skipped by .gitignore: {} and {more} more", named.join(", ")),
        }
        if self.packed.entries.is_empty() {
            log::info!("the repository has no files");
        }
        Ok(self.packed.entries)
    }
}

#[derive(Default)]
struct Packed {
    entries: PackedFiles,
    bytes: u64,
}

impl Packed {
    fn add(&mut self, root: &Path, path: &Path) -> Result<()> {
        let full_path = root.join(path);
        let metadata = full_path.symlink_metadata().with_context(|| shown(path))?;
        self.bytes += metadata.len();
        ensure!(
            self.bytes < MAX_LINE_BYTES as u64,
            "it is over 256 MiB at {}; list large files in .gitignore",
            shown(path)
        );
        ensure!(self.entries.len() + 1 < MAX_FILES, "it has {MAX_FILES} files or more; list some in .gitignore");
        let entry = read_entry(&full_path, &metadata).with_context(|| shown(path))?;
        let name = path.to_str().ok_or_else(|| anyhow!("{path:?} is not UTF-8"))?;
        self.entries.insert(format!("workspace/{name}"), entry);
        Ok(())
    }
}

fn read_entry(path: &Path, metadata: &fs::Metadata) -> io::Result<Entry> {
    if metadata.is_dir() {
        return Ok(Entry { mode: Mode::EmptyDirectory, content: Default::default() });
    }
    if metadata.is_symlink() {
        return Ok(Entry { mode: Mode::Symlink, content: fs::read_link(path)?.into_os_string().into_vec().into() });
    }
    let mut content = Vec::with_capacity(metadata.len() as usize);
    open(path)?.take(MAX_LINE_BYTES as u64).read_to_end(&mut content)?;
    let mode = if metadata.mode() & 0o100 != 0 { Mode::Executable } else { Mode::File };
    Ok(Entry { mode, content: content.into() })
}

/// Neither follows nor waits for what may have been put in a regular file's place.
fn open(path: &Path) -> io::Result<File> {
    Ok(rustix::fs::open(path, OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC, rustix::fs::Mode::empty())?.into())
}

/// Paths from `root`, in order, but for `.git`.
fn list(root: &Path, directory: &Path) -> Result<Vec<(PathBuf, FileType)>> {
    let mut listed = Vec::new();
    for entry in fs::read_dir(root.join(directory)).with_context(|| format!("./{}", shown(directory)))? {
        let entry = entry?;
        if entry.file_name() != ".git" {
            listed.push((directory.join(entry.file_name()), entry.file_type()?));
        }
    }
    listed.sort_by(|one, other| bytes(&one.0).cmp(bytes(&other.0)));
    Ok(listed)
}

/// Why no request can hold it.
fn reason_not_to_carry(root: &Path, path: &Path, kind: FileType) -> Option<String> {
    if !kind.is_file() && !kind.is_dir() && !kind.is_symlink() {
        return Some("a special file".into());
    }
    if kind.is_symlink() && fs::read_link(root.join(path)).is_ok_and(|target| target.to_str().is_none()) {
        return Some("its target is not UTF-8".into());
    }
    let Some(name) = path.to_str() else { return Some("its name is not UTF-8".into()) };
    SafePath::new(format!("workspace/{name}")).err().map(|why| format!("its path {why}"))
}

fn is_env_file(name: &str, kind: FileType) -> bool {
    let has_the_name = name == ".envrc" || name.starts_with(".env.") || name.ends_with(".env");
    let is_template = ENV_TEMPLATES.iter().any(|template| name.ends_with(template));
    has_the_name && !is_template && (kind.is_file() || (kind.is_dir() && name == ".env"))
}

/// An output directory, a file of request or result lines, or the file that this line is being written to.
fn is_own_output(path: &Path, kind: FileType) -> bool {
    if kind.is_dir() {
        return path.join("pier-bridge.json").symlink_metadata().is_ok();
    }
    if !kind.is_file() || path.extension().is_none_or(|extension| extension != "jsonl" && extension != "json") {
        return false;
    }
    let mut head = Vec::new();
    let _ = open(path).and_then(|file| file.take(400).read_to_end(&mut head));
    let head = String::from_utf8_lossy(&head);
    // The shell makes the file of `seal . | pier-bridge > result.jsonl` before there is a result.
    (head.is_empty() && path.extension().is_some_and(|extension| extension == "jsonl"))
        || (head.starts_with(r#"{"cell_id":"#) && head.contains(r#","outcome":{"kind":"#))
        || head.starts_with(&format!(r#"{{"schema_version":"{SCHEMA_VERSION}","#))
        || fs::read_link("/proc/self/fd/1").is_ok_and(|stdout| stdout == path)
}

fn bytes(path: &Path) -> &[u8] {
    path.as_os_str().as_bytes()
}

/// With no character that a terminal would obey.
fn shown(path: &Path) -> String {
    path.to_string_lossy().replace(char::is_control, "\u{fffd}")
}
