//! `verifier`: what grades a trial once its agent has ended.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::environment::{Variables, check_absolute, check_exec_strings, check_image, check_user, check_variables};
use super::limits::{Limits, MAX_TIMEOUT_S};
use super::package::{Tree, WireEntry, WirePackage, unseal_files};
use super::rejection::{Rejection, require};
use super::strict::optional_object;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Verifier")]
pub struct WireVerifier {
    /// They become `/tests`, where `test.sh` is run.
    #[schemars(with = "BTreeMap<String, WireEntry>")]
    files: WirePackage,
    #[serde(default = "default_timeout_s")]
    timeout_s: f64,
    user: Option<String>,
    #[serde(default)]
    env: Variables,
    /// These run in the agent's container first.
    #[serde(default)]
    collect: Vec<Collect>,
    /// Absent for a verifier that shares the agent's container.
    #[serde(default, deserialize_with = "optional_object")]
    separate: Option<SeparateVerifier>,
}

fn default_timeout_s() -> f64 {
    600.0
}

pub struct Verifier {
    pub files: Tree,
    pub timeout_s: f64,
    pub user: Option<String>,
    pub env: Variables,
    pub collect: Vec<Collect>,
    pub separate: Option<SeparateVerifier>,
}

/// A fresh container, which gets only `artifacts` and `/logs/artifacts` of the agent's.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SeparateVerifier {
    /// The trial's by default.
    pub image: Option<String>,
    /// The image's by default.
    pub workdir: Option<String>,
    pub env: Variables,
    /// The trial's by default. Its `timeout_s` has no effect.
    pub limits: Option<Limits>,
    pub artifacts: Vec<ArtifactPath>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Collect {
    pub command: String,
    #[serde(default = "default_collect_timeout_s")]
    pub timeout_s: f64,
    pub user: Option<String>,
}

fn default_collect_timeout_s() -> f64 {
    60.0
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ArtifactPath {
    pub path: String,
    /// Patterns, as `tar --exclude` reads them.
    #[serde(default)]
    pub exclude: Vec<String>,
}

impl WireVerifier {
    pub(super) fn validate(self) -> Result<Verifier, Rejection> {
        let Self { files, timeout_s, user, env, collect, separate } = self;
        let files = unseal_files("verifier.files", files)?;
        let has_own_image = separate.as_ref().is_some_and(|separate| separate.image.is_some());
        let has_script = files.contains_key("test.sh") || (files.is_empty() && has_own_image);
        require(has_script, "verifier.files", "without test.sh", "the task's tests, with test.sh among them")?;
        check_timeout("verifier.timeout_s", timeout_s)?;
        check_user("verifier.user", user.as_deref())?;
        check_variables("verifier.env", &env)?;
        for Collect { command, timeout_s, user } in &collect {
            check_exec_strings("verifier.collect.command", [command].into_iter())?;
            check_timeout("verifier.collect.timeout_s", *timeout_s)?;
            check_user("verifier.collect.user", user.as_deref())?;
        }
        if let Some(separate) = &separate {
            separate.validate()?;
        }
        Ok(Verifier { files, timeout_s, user, env, collect, separate })
    }
}

impl SeparateVerifier {
    fn validate(&self) -> Result<(), Rejection> {
        check_image("verifier.separate.image", self.image.as_deref())?;
        check_variables("verifier.separate.env", &self.env)?;
        if let Some(workdir) = &self.workdir {
            check_absolute("verifier.separate.workdir", workdir)?;
        }
        if let Some(limits) = &self.limits {
            limits.validate("verifier.separate.limits", &Limits::MOST_UNBOUND, false)?;
        }
        for ArtifactPath { path, exclude } in &self.artifacts {
            check_absolute("verifier.separate.artifacts.path", path)?;
            check_exec_strings("verifier.separate.artifacts.exclude", exclude.iter())?;
        }
        Ok(())
    }
}

fn check_timeout(field: &str, seconds: f64) -> Result<(), Rejection> {
    let holds = seconds > 0.0 && seconds <= MAX_TIMEOUT_S;
    require(holds, field, seconds, format_args!("above 0 and at most {MAX_TIMEOUT_S}"))
}
