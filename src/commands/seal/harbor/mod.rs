//! Reads a task in Harbor's and Pier's layout. An error is the reason why it cannot run faithfully.

mod build;
mod config;
mod dockerfile;
mod folder;
mod instruction;
mod variables;

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use self::config::{Artifact, Config, User};
use self::dockerfile::NotCopied;
use self::folder::{Folder, Selection};
use super::agent::{AgentChoice, parse_assignment};
use super::files::{self, PackedFiles};
use super::limits::IN_PLACE;
use super::line::{Sealer, Task, Verifier};
use crate::contract::{ArtifactPath, Collect, Environment, Limits, RepositorySource, SeparateVerifier, Variables};

const VERIFIER_TIMEOUT_S: f64 = 600.0;
const COLLECT_TIMEOUT_S: f64 = 60.0;
const PRE_ARTIFACTS: &str = "pre_artifacts.sh";
const PRE_ARTIFACTS_TIMEOUT_S: f64 = 300.0;

#[derive(clap::Args)]
pub struct TaskFlags {
    /// Run `docker build`, with the network, for a task that has only a Dockerfile
    #[arg(long)]
    build: bool,
    /// Seal a task that asks for a network, though it gets none
    #[arg(long)]
    without_network: bool,
    /// The value of a task's ${NAME}; can be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_assignment)]
    task_var: Vec<(String, String)>,
}

impl TaskFlags {
    pub fn any_given(&self) -> bool {
        self.build || self.without_network || !self.task_var.is_empty()
    }
}

struct Reader<'a> {
    folder: Folder,
    config: Config,
    flags: &'a TaskFlags,
    sealer: &'a Sealer<'a>,
}

/// Where a separate verifier's `/tests` comes from.
struct Tests {
    /// `None` for the trial's own image.
    image: Option<String>,
    /// Empty if the image has them.
    files: PackedFiles,
}

pub fn read(directory: &Path, flags: &TaskFlags, sealer: &Sealer) -> Result<Task> {
    let folder = Folder::open(directory)?;
    let config = Config::parse(&folder.read_text("task.toml")?).context("task.toml")?;
    let reader = Reader { folder, config, flags, sealer };
    reader.check_supported()?;
    reader.task()
}

impl Reader<'_> {
    fn check_supported(&self) -> Result<()> {
        self.config.check_supported()?;
        let needs_compose = self.folder.has("environment/docker-compose.yaml")
            || (self.config.has_separate_verifier() && self.folder.has("tests/docker-compose.yaml"));
        ensure!(!needs_compose, "it needs Docker Compose");
        ensure!(!self.folder.has("trajectory.json"), "it starts from an earlier conversation, its trajectory.json");
        if self.flags.without_network {
            return Ok(());
        }
        let who = match (self.config.agent_wants_network(), self.config.verifier_wants_network()) {
            (false, false) => return Ok(()),
            (false, true) => "its verifier",
            (true, _) => "it",
        };
        bail!(
            "{who} wants a network, and could silently score 0 without one; --without-network seals it all the same, \
             which is safe if `--without-network --agent oracle` scores 1"
        )
    }

    fn task(&self) -> Result<Task> {
        let Config { agent, environment, solution, .. } = &self.config;
        let instruction = instruction::as_shown(&self.folder.read_text("instruction.md")?);
        let timeout_s = agent.timeout_sec.map_or(IN_PLACE.timeout_s, f64::from);
        let limits = self.limits(environment, timeout_s)?;
        let env = self.fill_in(&environment.env)?;
        let mut task = Task::ungraded(limits, None, files::only_instruction(&instruction));
        if self.sealer.agent.kind == AgentChoice::Oracle {
            task.solution = Some(self.scripts("solution", "solve.sh")?);
            task.solution_env = self.fill_in(&solution.env)?;
        }
        task.environment = Some(Environment {
            image: Some(self.image()?),
            repository: RepositorySource::Image,
            workdir: environment.workdir.as_deref().map(normalized),
            user: agent.user.as_ref().map(User::to_wire),
            env,
        });
        task.verifier = Some(self.verifier()?);
        Ok(task)
    }

    fn limits(&self, environment: &config::Environment, timeout_s: f64) -> Result<Limits> {
        Ok(self.sealer.limits.over(Limits {
            cpu: environment.cpus.map_or(IN_PLACE.cpu, f64::from),
            memory_mb: environment.memory_mb()?.unwrap_or(IN_PLACE.memory_mb),
            storage_mb: environment.storage_mb()?.unwrap_or(IN_PLACE.storage_mb),
            pids: IN_PLACE.pids,
            timeout_s,
        }))
    }

    fn fill_in(&self, env: &Variables) -> Result<Variables> {
        variables::fill_in(env, &self.flags.task_var)
    }

    fn image(&self) -> Result<String> {
        if let Some(image) = self.sealer.image {
            return Ok(image.to_owned());
        }
        let has_dockerfile = self.folder.has("environment/Dockerfile");
        if let Some(image) = self.config.environment.docker_image() {
            // Harbor would upload them to the working directory.
            let has_loose_files = !has_dockerfile && self.folder.has_files_in("environment");
            ensure!(
                !has_loose_files,
                "environment/ has files for the image but no Dockerfile; add one that copies them"
            );
            return Ok(image.to_owned());
        }
        ensure!(has_dockerfile, "it has neither a docker_image nor environment/Dockerfile");
        ensure!(self.flags.build, "it has only a Dockerfile; pass --build to build it");
        build::build(&self.folder.resolve("environment")?)
    }

    /// A directory's files, among which `script` must be.
    fn scripts(&self, directory: &str, script: &str) -> Result<PackedFiles> {
        let files = self.folder.read_files(directory, Selection::Uploaded)?;
        with_script(files, directory, script)
    }

    fn verifier(&self) -> Result<Verifier> {
        let config = &self.config.verifier;
        let mut verifier = Verifier {
            timeout_s: config.timeout_sec.map_or(VERIFIER_TIMEOUT_S, f64::from),
            user: config.user.as_ref().map(User::to_wire),
            env: self.fill_in(&config.env)?,
            collect: self.collect()?,
            separate: None,
            files: PackedFiles::new(),
        };
        if !self.config.has_separate_verifier() {
            verifier.files = self.scripts("tests", "test.sh")?;
            return Ok(verifier);
        }
        let environment = config.environment.as_ref().unwrap_or(&self.config.environment);
        let tests = self.separate_tests()?;
        verifier.files = tests.files;
        verifier.separate = Some(SeparateVerifier {
            image: tests.image,
            workdir: environment.workdir.as_deref().map(normalized),
            env: self.fill_in(&environment.env)?,
            limits: Some(self.limits(environment, verifier.timeout_s)?),
            artifacts: self.artifacts()?,
        });
        Ok(verifier)
    }

    fn separate_tests(&self) -> Result<Tests> {
        if let Some(image) = self.config.verifier.environment.as_ref().and_then(config::Environment::docker_image) {
            return Ok(Tests { image: Some(image.to_owned()), files: PackedFiles::new() });
        }
        if !self.folder.has("tests/Dockerfile") {
            return Ok(Tests { image: None, files: self.scripts("tests", "test.sh")? });
        }
        let why = match self.copied_tests()? {
            Ok(copied) => {
                let is_the_tasks = self.config.environment.docker_image() == Some(&copied.base_image);
                let image = if is_the_tasks { None } else { Some(copied.base_image) };
                return Ok(Tests { image, files: with_script(copied.tests, "tests", "test.sh")? });
            }
            Err(missing @ NotCopied::Missing(_)) => bail!(missing),
            Err(why) => why,
        };
        ensure!(
            self.flags.build,
            "tests/Dockerfile does more than copy the tests, for {why}; pass --build to build it"
        );
        Ok(Tests { image: Some(build::build(&self.folder.resolve("tests")?)?), files: PackedFiles::new() })
    }

    fn copied_tests(&self) -> Result<Result<dockerfile::Copied, NotCopied>> {
        if self.folder.has("tests/.dockerignore") {
            return Ok(Err(NotCopied::NeedsBuild(".dockerignore".into())));
        }
        let context = self.folder.read_files("tests", Selection::All)?;
        Ok(dockerfile::interpret(&self.folder.read_text("tests/Dockerfile")?, &context))
    }

    /// In Pier's order.
    fn collect(&self) -> Result<Vec<Collect>> {
        let mut commands = Vec::new();
        if self.folder.has(PRE_ARTIFACTS) {
            let command = self.folder.read_text(PRE_ARTIFACTS)?;
            check_line_ends(PRE_ARTIFACTS, command.as_bytes())?;
            commands.push(Collect { command, timeout_s: PRE_ARTIFACTS_TIMEOUT_S, user: None });
        }
        for hook in &self.config.verifier.collect {
            commands.push(Collect {
                command: hook.command.clone(),
                timeout_s: hook.timeout_sec.map_or(COLLECT_TIMEOUT_S, f64::from),
                user: hook.user.as_ref().map(User::to_wire),
            });
        }
        Ok(commands)
    }

    fn artifacts(&self) -> Result<Vec<ArtifactPath>> {
        let mut paths = Vec::new();
        for artifact in &self.config.artifacts {
            let (source, exclude) = match artifact {
                Artifact::Path(source) => (source, Vec::new()),
                Artifact::Table { source, exclude, .. } => (source, exclude.clone()),
            };
            ensure!(source.starts_with('/'), "its artifact {source:?} is not an absolute path");
            paths.push(ArtifactPath { path: normalized(source), exclude });
        }
        Ok(paths)
    }
}

/// Harbor makes the script executable, and runs it.
fn with_script(mut files: PackedFiles, directory: &str, script: &str) -> Result<PackedFiles> {
    let name = format!("{directory}/{script}");
    let Some(file) = files.get_mut(script) else { bail!("it has no {name}") };
    check_line_ends(&name, &file.content)?;
    files::make_executable(file);
    Ok(files)
}

/// A checkout on Windows can convert every file, and bash would fail only after the model has been paid for.
fn check_line_ends(name: &str, script: &[u8]) -> Result<()> {
    let first_line = script.split(|byte| *byte == b'\n').next().unwrap_or_default();
    ensure!(
        !first_line.ends_with(b"\r"),
        "{name} has CRLF line ends, which bash cannot run; check the task out with `git -c core.autocrlf=false`"
    );
    Ok(())
}

/// Without `.`, a doubled `/` or one at the end.
fn normalized(path: &str) -> String {
    let path: std::path::PathBuf = Path::new(path).components().collect();
    path.to_string_lossy().into_owned()
}
