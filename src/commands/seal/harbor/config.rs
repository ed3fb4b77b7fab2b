//! `task.toml`, as far as it bears on a trial. Like Harbor and Pier, this ignores keys that it does not know.

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::contract::Variables;

/// The Compose service that is the task's own container.
const MAIN_SERVICE: &str = "main";

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Config {
    pub agent: Agent,
    pub verifier: Verifier,
    pub environment: Environment,
    pub solution: Solution,
    pub artifacts: Vec<Artifact>,
    steps: Vec<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Agent {
    pub timeout_sec: Option<Number>,
    pub user: Option<User>,
    network_mode: Option<NetworkMode>,
    allowed_hosts: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Verifier {
    pub timeout_sec: Option<Number>,
    pub user: Option<User>,
    pub env: Variables,
    pub environment: Option<Environment>,
    pub collect: Vec<Collect>,
    environment_mode: Option<Mode>,
    network_mode: Option<NetworkMode>,
    allowed_hosts: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Environment {
    docker_image: Option<String>,
    pub workdir: Option<String>,
    pub env: Variables,
    pub cpus: Option<Number>,
    memory_mb: Option<Number>,
    storage_mb: Option<Number>,
    network_mode: Option<NetworkMode>,
    allowed_hosts: Vec<String>,
    // Older spellings.
    memory: Option<String>,
    storage: Option<String>,
    allow_internet: Option<bool>,
    // What a sandbox does not have.
    os: Option<String>,
    gpus: Option<Number>,
    tpu: Option<IgnoredAny>,
    mcp_servers: Vec<IgnoredAny>,
    healthcheck: Option<IgnoredAny>,
    skills_dir: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Solution {
    pub env: Variables,
}

#[derive(Deserialize)]
pub struct Collect {
    pub command: String,
    pub timeout_sec: Option<Number>,
    pub user: Option<User>,
    service: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a path, or a table with `source`")]
pub enum Artifact {
    Path(String),
    Table {
        source: String,
        #[serde(default)]
        exclude: Vec<String>,
        service: Option<String>,
    },
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a user's name or a uid")]
pub enum User {
    Name(String),
    Id(u32),
}

/// Harbor takes `2`, `2.0` and `"2"` alike.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Number(f64);

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Mode {
    Shared,
    Separate,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum NetworkMode {
    NoNetwork,
    Public,
    Allowlist,
}

impl Config {
    pub fn parse(text: &str) -> Result<Self> {
        toml::from_str(text).map_err(|error| {
            let offset = error.span().map_or(0, |span| span.start);
            let line = text.bytes().take(offset).filter(|byte| *byte == b'\n').count();
            let source = text.lines().nth(line).unwrap_or_default().trim();
            anyhow!("line {} ({source:.80}): {}", line + 1, error.message())
        })
    }

    /// Names the first thing that the task needs and a sandbox lacks, the network aside.
    pub fn check_supported(&self) -> Result<()> {
        ensure!(self.steps.is_empty(), "it has steps, and a trial has one");
        self.environment.check_supported()?;
        if let Some(environment) = &self.verifier.environment {
            ensure!(self.has_separate_verifier(), "it has a [verifier.environment], but environment_mode is shared");
            environment.check_supported()?;
        }
        let collected_from = self.verifier.collect.iter().map(|collect| collect.service.as_deref());
        for service in collected_from.chain(self.artifacts.iter().map(Artifact::service)).flatten() {
            ensure!(service.trim() == MAIN_SERVICE, "it collects from the Compose service {service:?}");
        }
        Ok(())
    }

    pub fn has_separate_verifier(&self) -> bool {
        match self.verifier.environment_mode {
            Some(mode) => mode == Mode::Separate,
            None => self.verifier.environment.is_some(),
        }
    }

    pub fn agent_wants_network(&self) -> bool {
        let own = wants_network(self.agent.network_mode, &self.agent.allowed_hosts);
        own.or(self.environment.wants_network()).unwrap_or(true)
    }

    pub fn verifier_wants_network(&self) -> bool {
        let own = wants_network(self.verifier.network_mode, &self.verifier.allowed_hosts);
        let of_environment = match &self.verifier.environment {
            None => self.environment.wants_network(),
            // Pier hands the task's `network_mode` down, though not its `allow_internet`.
            Some(separate) => {
                let inherited = wants_network(self.environment.network_mode, &self.environment.allowed_hosts);
                separate.wants_network().or(inherited)
            }
        };
        own.or(of_environment).unwrap_or(true)
    }
}

/// `None` if the table does not say.
fn wants_network(mode: Option<NetworkMode>, allowed_hosts: &[String]) -> Option<bool> {
    match mode? {
        NetworkMode::NoNetwork => Some(false),
        NetworkMode::Public => Some(true),
        NetworkMode::Allowlist => Some(!allowed_hosts.is_empty()),
    }
}

impl Environment {
    pub fn docker_image(&self) -> Option<&str> {
        self.docker_image.as_deref().filter(|image| !image.is_empty())
    }

    pub fn memory_mb(&self) -> Result<Option<u32>> {
        either_spelling("memory", self.memory_mb, self.memory.as_deref())
    }

    pub fn storage_mb(&self) -> Result<Option<u32>> {
        either_spelling("storage", self.storage_mb, self.storage.as_deref())
    }

    fn wants_network(&self) -> Option<bool> {
        wants_network(self.network_mode, &self.allowed_hosts).or(self.allow_internet)
    }

    fn check_supported(&self) -> Result<()> {
        match self.os.as_deref().map(str::to_lowercase).as_deref() {
            None | Some("linux") => {}
            Some("windows") => bail!("it needs Windows"),
            Some(other) => bail!("its os is {other:?}, not linux"),
        }
        ensure!(self.gpus.is_none_or(|gpus| gpus.0 == 0.0), "it needs GPUs");
        ensure!(self.tpu.is_none(), "it needs a TPU");
        ensure!(self.mcp_servers.is_empty(), "it needs MCP servers");
        ensure!(self.healthcheck.is_none(), "its healthcheck waits for a service, and a sandbox runs no ENTRYPOINT");
        ensure!(self.skills_dir.is_none(), "it gives the agent skills (skills_dir)");
        Ok(())
    }
}

fn either_spelling(name: &str, megabytes: Option<Number>, older: Option<&str>) -> Result<Option<u32>> {
    let megabytes = megabytes.map(|number| number.0 as u32);
    let Some(size) = older else { return Ok(megabytes) };
    let parsed =
        parse_size(size).with_context(|| format!("{name} is {size:?}, not a size such as \"2G\" or \"512M\""))?;
    ensure!(megabytes.is_none_or(|megabytes| megabytes == parsed), "{name} and {name}_mb disagree");
    Ok(Some(parsed))
}

fn parse_size(size: &str) -> Option<u32> {
    let size = size.trim().to_uppercase();
    for (unit, megabytes) in [('G', 1024.0), ('M', 1.0), ('K', 1.0 / 1024.0)] {
        if let Some(number) = size.strip_suffix(unit) {
            let number: f64 = number.trim().parse().ok()?;
            return Some((number * megabytes) as u32);
        }
    }
    None
}

impl TryFrom<toml::Value> for Number {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        let number = match value {
            toml::Value::Integer(integer) => Some(integer as f64),
            toml::Value::Float(float) => Some(float),
            toml::Value::String(text) => text.trim().parse().ok(),
            _ => None,
        };
        number.filter(|number| number.is_finite() && *number >= 0.0).map(Self).ok_or("expected a number, 0 or above")
    }
}

impl From<Number> for f64 {
    fn from(number: Number) -> Self {
        number.0
    }
}

impl Artifact {
    fn service(&self) -> Option<&str> {
        match self {
            Self::Path(_) => None,
            Self::Table { service, .. } => service.as_deref(),
        }
    }
}

impl User {
    pub fn to_wire(&self) -> String {
        match self {
            Self::Name(name) => name.clone(),
            Self::Id(uid) => uid.to_string(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_phase_takes_its_network_from_the_nearest_table_that_names_one() {
        let cases = [
            ("", true, true),
            ("environment.network_mode = 'no-network'", false, false),
            ("environment.allow_internet = false", false, false),
            ("environment = {allow_internet = false, network_mode = 'public'}", true, true),
            ("environment = {network_mode = 'allowlist', allowed_hosts = ['example.com']}", true, true),
            ("environment.network_mode = 'allowlist'", false, false),
            ("agent.network_mode = 'no-network'", false, true),
            ("agent.network_mode = 'no-network'\nverifier.network_mode = 'no-network'", false, false),
            ("environment.network_mode = 'no-network'\nverifier.network_mode = 'public'", false, true),
            ("environment.network_mode = 'no-network'\n[verifier.environment]", false, false),
            ("environment.allow_internet = false\n[verifier.environment]", false, true),
            ("verifier.environment.allow_internet = false", true, false),
        ];
        for (text, agent, verifier) in cases {
            let config = Config::parse(text).unwrap();
            assert_eq!((config.agent_wants_network(), config.verifier_wants_network()), (agent, verifier), "{text}");
        }
    }

    #[test]
    fn older_sizes_are_read_as_harbor_reads_them() {
        let cases =
            [("2G", Some(2048)), (" 1.5g ", Some(1536)), ("512M", Some(512)), ("2048K", Some(2)), ("2GB", None)];
        for (size, megabytes) in cases {
            assert_eq!(parse_size(size), megabytes, "{size}");
        }
    }
}
