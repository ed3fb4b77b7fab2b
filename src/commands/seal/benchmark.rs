//! Seals published tasks. One that cannot run faithfully is named with the reason, and the rest go on.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, bail, ensure};
use globset::{Glob, GlobSet};

use super::agent::AgentChoice;
use super::line::{Sealer, Task};
use super::{harbor, rows};
use crate::contract::CellId;

#[derive(clap::Args)]
#[command(next_help_heading = "For a benchmark")]
pub struct BenchmarkFlags {
    /// The middle of each cell id, <task>:<arm>:w<n> [default: the agent and the model]
    #[arg(long, value_name = "NAME")]
    arm: Option<String>,
    /// Seal only the tasks whose name matches; can be repeated
    #[arg(long, value_name = "GLOB")]
    only: Vec<Glob>,
    /// Leave out the tasks whose name matches; can be repeated
    #[arg(long, value_name = "GLOB")]
    except: Vec<Glob>,
    #[command(flatten)]
    tasks: harbor::TaskFlags,
}

pub enum Source {
    /// A directory in Harbor's or Pier's layout.
    Task(PathBuf),
    /// A file of SWE-bench rows.
    Rows(PathBuf),
}

/// What a source holds.
enum Entry<'a> {
    Task { name: String, directory: &'a Path },
    Row(rows::Row),
    BadRow { place: String, why: String },
}

impl Entry<'_> {
    fn name(&self) -> Option<&str> {
        match self {
            Self::Task { name, .. } => Some(name),
            Self::Row(row) => Some(&row.instance_id),
            Self::BadRow { .. } => None,
        }
    }
}

impl BenchmarkFlags {
    pub fn refuse_for_a_repository(&self) -> Result<()> {
        let any_given =
            self.arm.is_some() || !self.only.is_empty() || !self.except.is_empty() || self.tasks.any_given();
        ensure!(
            !any_given,
            "--arm, --only, --except, --build, --without-network and --task-var go with a benchmark, not with --task"
        );
        Ok(())
    }

    /// A misspelt pattern would silently change which tasks are paid for and scored.
    fn refuse_idle_patterns(&self, entries: &[Entry]) -> Result<()> {
        for (flag, globs) in [("--only", &self.only), ("--except", &self.except)] {
            for glob in globs {
                let matcher = GlobSet::new([glob])?;
                ensure!(
                    entries.iter().filter_map(Entry::name).any(|name| matcher.is_match(name)),
                    "{flag} {:?} matches no task; a name is that of a task's own directory, or an instance_id",
                    glob.glob()
                );
            }
        }
        Ok(())
    }
}

pub fn find(paths: &[PathBuf]) -> Result<Vec<Source>> {
    let mut sources = Vec::new();
    for path in paths {
        sources.extend(find_in(path).with_context(|| path.display().to_string())?);
    }
    Ok(sources)
}

fn find_in(path: &Path) -> Result<Vec<Source>> {
    ensure!(!(path.ends_with("task.toml") && path.is_file()), "pass the task's directory, not its task.toml");
    if path == Path::new("-") || !path.metadata()?.is_dir() {
        return Ok(vec![Source::Rows(path.to_owned())]);
    }
    if has_config(path) {
        return Ok(vec![Source::Task(path.to_owned())]);
    }
    let mut directories = subdirectories(path)?;
    if directories.iter().any(|directory| has_config(directory)) {
        // One that has lost its task.toml is refused by name, and not passed over.
        directories.retain(|directory| has_config(directory) || directory.join("instruction.md").exists());
        return Ok(directories.into_iter().map(Source::Task).collect());
    }
    let is_set = |directory: &&PathBuf| subdirectories(directory).is_ok_and(|all| all.iter().any(|it| has_config(it)));
    match directories.iter().find(is_set) {
        Some(set) => bail!("it is no set of tasks, but {} is; to seal it as a repository, pass --task", set.display()),
        None => bail!("it has no task.toml, nor have its directories; to seal a repository, pass --task and --cell-id"),
    }
}

fn has_config(directory: &Path) -> bool {
    directory.join("task.toml").symlink_metadata().is_ok()
}

/// In order of name. A set can be made of symlinks to tasks.
fn subdirectories(directory: &Path) -> Result<Vec<PathBuf>> {
    let mut directories = Vec::new();
    for entry in directory.read_dir()? {
        let path = entry?.path();
        if path.is_dir() {
            directories.push(path);
        }
    }
    directories.sort();
    Ok(directories)
}

pub fn seal(sources: &[Source], flags: &BenchmarkFlags, sealer: &Sealer) -> Result<ExitCode> {
    let mut set = Set::new(flags, sealer)?;
    let entries = list(sources, sealer)?;
    flags.refuse_idle_patterns(&entries)?;
    for entry in &entries {
        set.add_if_picked(entry)?;
    }
    ensure!(set.sealed + set.refused > 0, "--only and --except leave no task");
    if set.refused == 0 {
        return Ok(ExitCode::SUCCESS);
    }
    log::error!("{} of {} tasks are refused", set.refused, set.sealed + set.refused);
    Ok(ExitCode::FAILURE)
}

fn list<'a>(sources: &'a [Source], sealer: &Sealer) -> Result<Vec<Entry<'a>>> {
    let mut entries = Vec::new();
    for source in sources {
        match source {
            Source::Task(directory) => entries.push(Entry::Task { name: name_of(directory)?, directory }),
            Source::Rows(file) => entries.extend(list_rows(file, sealer)?),
        }
    }
    Ok(entries)
}

fn name_of(directory: &Path) -> Result<String> {
    // `.` has no name of its own.
    let named = if directory.file_name().is_some() { directory.to_owned() } else { directory.canonicalize()? };
    Ok(named.file_name().unwrap_or_default().to_string_lossy().into_owned())
}

fn list_rows(file: &Path, sealer: &Sealer) -> Result<Vec<Entry<'static>>> {
    ensure!(
        sealer.agent.kind != AgentChoice::Oracle,
        "--agent oracle needs a task's directory; SWE-bench's own grader runs the reference patches of rows"
    );
    let rows = rows::read(file).with_context(|| file.display().to_string())?;
    let entries = rows.into_iter().map(|row| match row {
        Ok(row) => Entry::Row(row),
        Err(bad) => Entry::BadRow { place: format!("{}:{}", file.display(), bad.line), why: bad.why },
    });
    Ok(entries.collect())
}

/// The tasks so far.
struct Set<'a> {
    sealer: &'a Sealer<'a>,
    task_flags: &'a harbor::TaskFlags,
    arm: String,
    only: GlobSet,
    except: GlobSet,
    cells: HashSet<CellId>,
    sealed: u64,
    refused: u64,
}

impl<'a> Set<'a> {
    fn new(flags: &'a BenchmarkFlags, sealer: &'a Sealer) -> Result<Self> {
        let arm = flags.arm.clone().unwrap_or_else(|| as_name(&sealer.agent.label()));
        ensure!(first_cell("task", &arm).is_ok(), "--arm {arm:?} must match [A-Za-z0-9][A-Za-z0-9_.-]*");
        Ok(Self {
            sealer,
            task_flags: &flags.tasks,
            arm,
            only: GlobSet::new(&flags.only)?,
            except: GlobSet::new(&flags.except)?,
            cells: HashSet::new(),
            sealed: 0,
            refused: 0,
        })
    }

    fn add_if_picked(&mut self, entry: &Entry) -> Result<()> {
        if entry.name().is_some_and(|name| !self.is_picked(name)) {
            return Ok(());
        }
        match entry {
            Entry::Task { name, directory } => {
                self.add(name, &as_name(name), harbor::read(directory, self.task_flags, self.sealer))?;
            }
            // The id is kept as it is, since predictions must name it.
            Entry::Row(row) => self.add(&row.instance_id, &row.instance_id, Ok(row.to_task(self.sealer)))?,
            Entry::BadRow { place, why } => self.refuse(place, &anyhow!("{why}")),
        }
        Ok(())
    }

    fn is_picked(&self, name: &str) -> bool {
        (self.only.is_empty() || self.only.is_match(name)) && !self.except.is_match(name)
    }

    /// Only a failure of stdout is an error.
    fn add(&mut self, name: &str, subject: &str, task: Result<Task>) -> Result<()> {
        let sealed = task.and_then(|task| {
            let cell = first_cell(subject, &self.arm)?;
            ensure!(self.cells.insert(cell.clone()), "an earlier task has the name {subject}");
            Ok((self.sealer.seal(&cell, task)?, cell))
        });
        match sealed {
            Ok((line, cell)) => {
                self.sealed += 1;
                self.sealer.print(&cell, line)?;
            }
            Err(why) => self.refuse(name, &why),
        }
        Ok(())
    }

    fn refuse(&mut self, name: &str, why: &anyhow::Error) {
        log::error!("refused {name}: {why:#}");
        self.refused += 1;
    }
}

fn first_cell(subject: &str, arm: &str) -> Result<CellId> {
    CellId::try_from(format!("{subject}:{arm}:w0")).map_err(anyhow::Error::msg)
}

/// The text with `-` for each character that a cell id cannot hold.
fn as_name(text: &str) -> String {
    let is_allowed = |character: char| character.is_ascii_alphanumeric() || "_.-".contains(character);
    let name = text.replace(|character| !is_allowed(character), "-");
    name.trim_start_matches(['_', '.', '-']).to_owned()
}
