//! `pier-bridge report`: a study's results as a table. It only reads, so it works during a run.

mod cell;
mod directory;
mod file;
mod line;
mod predictions;
mod statistics;
mod summary;
mod text;

use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use self::cell::{Patches, Study};
use self::summary::Summary;
use super::failed::Failed;

#[derive(clap::Args)]
pub struct Arguments {
    /// An output directory, or a file of result lines
    path: PathBuf,
    /// Print one JSON object
    #[arg(long, conflicts_with = "predictions")]
    json: bool,
    /// Print SWE-bench predictions, one line for each task
    #[arg(long)]
    predictions: bool,
    /// Only this arm
    #[arg(long, value_name = "NAME")]
    arm: Option<String>,
    /// The repeat that --predictions takes [default: each task's first that has a verdict]
    #[arg(long, value_name = "N", requires = "predictions")]
    repeat: Option<u64>,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let path = &arguments.path;
    let mut study = read(arguments).with_context(|| format!("cannot report on {}", path.display()))?;
    if let Some(arm) = &arguments.arm {
        ensure!(study.arms.contains_key(arm), "{} has no arm {arm:?}; it has {}", path.display(), study.arm_names());
        study.arms.retain(|name, _| name == arm);
    }
    if arguments.predictions {
        ensure!(study.arms.len() <= 1, "predictions are of one arm; pass --arm with one of {}", study.arm_names());
    }
    match print(&study, arguments) {
        // As after `| head`.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
        printed => printed.context(Failed)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn read(arguments: &Arguments) -> Result<Study> {
    let patches = if arguments.predictions { Patches::Keep } else { Patches::Skip };
    if arguments.path.is_dir() {
        directory::read(&arguments.path, patches)
    } else {
        file::read(&arguments.path, patches)
    }
}

fn print(study: &Study, arguments: &Arguments) -> io::Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    if arguments.predictions {
        predictions::write(&mut out, study, arguments.repeat)?;
    } else if arguments.json {
        serde_json::to_writer(&mut out, &Summary::of(study))?;
        writeln!(out)?;
    } else {
        text::write(&mut out, &Summary::of(study))?;
    }
    out.flush()
}
