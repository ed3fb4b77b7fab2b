//! `pier-bridge seal`: turns a repository, benchmark tasks or SWE-bench rows into request lines.

mod agent;
mod benchmark;
mod directory;
mod files;
mod harbor;
mod limits;
mod line;
mod repository;
mod rows;
mod withheld;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};

use self::line::Sealer;
use crate::model::Routes;

#[derive(clap::Args)]
pub struct Arguments {
    /// A repository, with --task; or a directory with task.toml, a directory of those, or a file of SWE-bench rows
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Print N lines for each task, counting the repeat up
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    repeats: u32,
    #[command(flatten)]
    repository: repository::RepositoryFlags,
    #[command(flatten)]
    benchmark: benchmark::BenchmarkFlags,
    #[command(flatten)]
    agent: agent::AgentFlags,
    #[command(flatten)]
    limits: limits::LimitFlags,
}

pub fn run(arguments: &Arguments, routes: &Routes, image: Option<&str>) -> Result<ExitCode> {
    let Arguments { paths, repeats, repository, benchmark, agent, limits } = arguments;
    if !repository.has_task() {
        repository.refuse_for_a_benchmark()?;
        let sources = benchmark::find(paths)?;
        let sealer = Sealer { routes, agent: agent.for_a_benchmark(routes)?, limits, image, repeats: *repeats };
        return benchmark::seal(&sources, benchmark, &sealer);
    }
    let [root] = &paths[..] else { bail!("--task goes with one directory, but {} paths are given", paths.len()) };
    ensure!(
        !withheld::is_task(root),
        "{} is a benchmark task, whose tests and solution no model may see; seal it without --task and --cell-id",
        root.display()
    );
    benchmark.refuse_for_a_repository()?;
    let sealer = Sealer { routes, agent: agent.for_a_repository(routes)?, limits, image, repeats: *repeats };
    repository::seal(root, repository, &sealer)?;
    Ok(ExitCode::SUCCESS)
}
