//! Asks git what a repository tracks, and which files of ignore rules its configuration names.
//!
//! Git is not asked to list the untracked files, since it would wait for ever on a FIFO named `.gitignore`.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, bail};
use gix_glob::pattern::Case;

use crate::tree::{Ignores, Place};

const SUBMODULE_MODE: &[u8] = b"160000 ";

/// Its paths are those within the directory that is sealed.
#[derive(Default)]
pub struct EnclosingRepository {
    /// With their directories.
    tracked: HashSet<PathBuf>,
    submodules: HashSet<PathBuf>,
    /// All but the `.gitignore` files in and below the directory that it was looked for from.
    pub outer_ignores: Ignores,
    pub case: Case,
    /// That directory is its root.
    pub starts_here: bool,
}

impl EnclosingRepository {
    /// The one that `directory`, under `root`, lies in.
    pub fn around(root: &Path, directory: &Path) -> Result<Option<Self>> {
        let here = root.join(directory);
        if !here.ancestors().any(|above| above.join(".git").symlink_metadata().is_ok()) {
            return Ok(None);
        }
        let Some(top) = git_path(&here, &["rev-parse", "--show-toplevel"])? else { return Ok(None) };
        let way = here.strip_prefix(&top).context("git takes another directory for the working tree")?;
        let ignores_case = git(&here, &["config", "--bool", "--get", "core.ignoreCase"])?.as_deref() == Some(b"true\n");
        let mut repository = Self {
            outer_ignores: outer_ignores(&top, way, directory)?,
            case: if ignores_case { Case::Fold } else { Case::Sensitive },
            starts_here: way.as_os_str().is_empty(),
            ..Self::default()
        };
        for line in git(&here, &["ls-files", "--stage", "-z"])?.unwrap_or_default().split(|byte| *byte == 0) {
            let Some(tab) = memchr::memchr(b'\t', line) else { continue };
            repository.track(directory.join(OsStr::from_bytes(&line[tab + 1..])), line.starts_with(SUBMODULE_MODE));
        }
        Ok(Some(repository))
    }

    pub fn tracks(&self, path: &Path) -> bool {
        self.tracked.contains(path)
    }

    pub fn has_submodule(&self, path: &Path) -> bool {
        self.submodules.contains(path)
    }

    fn track(&mut self, path: PathBuf, is_submodule: bool) {
        for path in path.ancestors() {
            if !self.tracked.insert(path.to_owned()) {
                break;
            }
        }
        if is_submodule {
            self.submodules.insert(path);
        }
    }
}

/// `way` leads from the repository's `top` to `directory`. Only one of the two paths is ever not empty.
fn outer_ignores(top: &Path, way: &Path, directory: &Path) -> Result<Ignores> {
    let place_of = |above: &Path| match way.strip_prefix(above) {
        Ok(rest) if !rest.as_os_str().is_empty() => Place::Above([rest.as_os_str().as_bytes(), b"/"].concat()),
        _ => Place::directory(directory.as_os_str().as_bytes()),
    };
    let configured = git_path(top, &["config", "--path", "--get", "core.excludesFile"])?.or_else(default_excludes_file);
    let own = git_path(top, &["rev-parse", "--git-path", "info/exclude"])?;
    let mut ignores = Ignores::default();
    // These two may be symlinks, as for git.
    for file in configured.into_iter().chain(own).map(|file| top.join(file)).filter(|file| file.is_file()) {
        ignores = ignores.with(place_of(Path::new("")), &fs::read(&file).with_context(|| format!("{file:?}"))?);
    }
    let above: Vec<_> = way.ancestors().skip(1).collect();
    for above in above.into_iter().rev() {
        ignores = ignores.with(place_of(above), &read_gitignore(&top.join(above))?);
    }
    Ok(ignores)
}

fn default_excludes_file() -> Option<PathBuf> {
    let configuration = env::var_os("XDG_CONFIG_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
    Some(configuration.or_else(|| Some(env::home_dir()?.join(".config")))?.join("git/ignore"))
}

/// Empty unless it is a regular file, as for git.
pub fn read_gitignore(directory: &Path) -> Result<Vec<u8>> {
    let path = directory.join(".gitignore");
    if !path.symlink_metadata().is_ok_and(|metadata| metadata.is_file()) {
        return Ok(Vec::new());
    }
    fs::read(&path).with_context(|| format!("{path:?}"))
}

fn git_path(directory: &Path, arguments: &[&str]) -> Result<Option<PathBuf>> {
    let path = |line: Vec<u8>| OsStr::from_bytes(line.strip_suffix(b"\n").unwrap_or(&line)).into();
    Ok(git(directory, arguments)?.map(path))
}

/// `None` outside a repository, and for a setting that is absent.
fn git(directory: &Path, arguments: &[&str]) -> Result<Option<Vec<u8>>> {
    let mut git = Command::new("git");
    // With no file monitor and no transport, these commands run no program of the repository's choosing. So it need
    // not be the user's own, as it is not when it is mounted into a container.
    git.args(["-c", "core.fsmonitor=false", "-c", "safe.directory=*"]).env("GIT_ALLOW_PROTOCOL", "none");
    // A hook sets these, for its own repository.
    for variable in ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"] {
        git.env_remove(variable);
    }
    let output = match git.args(arguments).env("LC_ALL", "C").current_dir(directory).stdin(Stdio::null()).output() {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            bail!("it is in a git repository, and only git can tell what that hides; install git")
        }
        output => output.context("cannot run git")?,
    };
    let complaint = String::from_utf8_lossy(&output.stderr);
    match output.status.code() {
        Some(0) => Ok(Some(output.stdout)),
        Some(1) if arguments[0] == "config" => Ok(None),
        _ if complaint.contains("not a git repository") => Ok(None),
        _ => bail!("`git {}` failed: {:?}", arguments.join(" "), complaint.trim()),
    }
}
