//! Seals a directory, with a task from the command line.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::agent::AgentChoice;
use super::line::{Sealer, Task};
use super::{directory, files, withheld};
use crate::contract::{CellId, Environment, bytes_on_tmpfs};

#[derive(clap::Args)]
#[command(next_help_heading = "For a repository")]
pub struct RepositoryFlags {
    /// What the model is to do
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    task: Option<String>,
    /// Read the task from a UTF-8 file; `-` is stdin
    #[arg(long, value_name = "FILE", conflicts_with = "task")]
    task_file: Option<PathBuf>,
    /// <subject>:<arm>:w<repeat>, such as demo:a:w0
    #[arg(long, value_name = "ID", value_parser = |text: &str| CellId::try_from(text.to_owned()))]
    cell_id: Option<CellId>,
    #[command(flatten)]
    directory: directory::Options,
}

impl RepositoryFlags {
    pub fn has_task(&self) -> bool {
        self.task.is_some() || self.task_file.is_some()
    }

    pub fn refuse_for_a_benchmark(&self) -> Result<()> {
        ensure!(
            self.cell_id.is_none(),
            "--cell-id goes with a repository and its --task; a benchmark's cells are named by each task and --arm"
        );
        Ok(())
    }

    fn read_task(&self) -> Result<String> {
        let Some(path) = &self.task_file else {
            let text = self.task.clone().unwrap_or_default();
            // The model would be paid to work on a file's name.
            ensure!(!is_name_of_a_document(&text), "--task takes the task's text; pass --task-file {text}");
            return Ok(text);
        };
        let text = files::read_text(path).with_context(|| format!("--task-file {}", path.display()))?;
        // How an editor saved the task must not change the package's digest.
        Ok(files::with_unix_line_ends(text.trim_end()) + "\n")
    }
}

fn is_name_of_a_document(text: &str) -> bool {
    let path = Path::new(text);
    path.extension().is_some() && path.is_file()
}

pub fn seal(root: &Path, flags: &RepositoryFlags, sealer: &Sealer) -> Result<()> {
    let Some(cell) = &flags.cell_id else { bail!("a repository needs --cell-id, such as demo:a:w0") };
    let instruction = flags.read_task()?;
    let mut package = read(root, &flags.directory).with_context(|| root.display().to_string())?;
    let runs_commands = sealer.agent.kind != AgentChoice::Completion;
    let limits =
        sealer.limits.for_a_repository(bytes_on_tmpfs(package.values().map(|file| &file.content)), runs_commands);
    package.extend(files::only_instruction(&instruction));
    let environment = sealer.image.map(|image| Environment { image: Some(image.into()), ..Environment::default() });
    let sealed = sealer.seal(cell, Task::ungraded(limits, environment, package))?;
    sealer.print(cell, sealed)
}

fn read(root: &Path, options: &directory::Options) -> Result<files::PackedFiles> {
    let root = root.canonicalize()?;
    if let Some(directory) = root.ancestors().find(|directory| withheld::is_withheld(directory)) {
        bail!("{} holds a benchmark task's tests or solution, which no model may see", directory.display());
    }
    directory::read(&root, options)
}
