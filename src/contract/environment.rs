//! `environment`: the image that a trial runs in, and whose repository it works on.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::path::SafePath;
use super::rejection::{Rejection, require};

/// Linux refuses to start a program that has a single argument or variable of 128 KiB.
const MAX_EXEC_BYTES: usize = 128_000;
/// The bridge's own mounts, and the kernel's.
const RESERVED_DIRECTORIES: [&str; 7] = [".pier", ".package", "dev", "logs", "proc", "scratch", "sys"];

pub type Variables = BTreeMap<String, String>;

/// Only for a request without `exchange`.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Environment {
    /// It wins over `--image`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    pub repository: RepositorySource,
    /// The working copy. For the image's own repository, it defaults to the image's `WORKDIR`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workdir: Option<String>,
    /// Only for the image's own repository: a name, a uid or `uid:gid`. It defaults to the image's `USER`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// For the agent and a shared verifier.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub env: Variables,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum RepositorySource {
    /// What the package has under `workspace/`.
    #[default]
    Package,
    /// What the image has in `workdir`, used in place.
    Image,
}

impl Environment {
    pub fn in_place(&self) -> bool {
        self.repository == RepositorySource::Image
    }

    pub(super) fn validate(&self) -> Result<(), Rejection> {
        check_image("environment.image", self.image.as_deref())?;
        check_user("environment.user", self.user.as_deref())?;
        let user_applies = self.in_place() || self.user.is_none();
        require(user_applies, "environment.user", "set", "absent unless `repository` is image")?;
        check_variables("environment.env", &self.env)?;
        let Some(workdir) = &self.workdir else { return Ok(()) };
        check_absolute("environment.workdir", workdir)?;
        let top = workdir.split('/').nth(1).unwrap_or_default();
        let covers_a_mount = !self.in_place() && ["", "tmp", "etc"].contains(&top);
        let is_free = !RESERVED_DIRECTORIES.contains(&top) && !covers_a_mount;
        require(is_free, "environment.workdir", workdir, "outside the sandbox's own directories")
    }
}

/// The name goes into the path of an engine's URL.
pub(super) fn check_image(field: &str, image: Option<&str>) -> Result<(), Rejection> {
    let Some(image) = image else { return Ok(()) };
    let is_name = image.len() <= 1024
        && image.starts_with(|first: char| first.is_ascii_alphanumeric())
        && image.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-/:@".contains(&byte))
        && !image.contains("..");
    require(is_name, field, format_args!("{image:?}"), "an image's name, of letters, digits and _.-/:@")
}

pub(super) fn check_user(field: &str, user: Option<&str>) -> Result<(), Rejection> {
    let Some(user) = user else { return Ok(()) };
    let is_name = (1..=256).contains(&user.len()) && user.bytes().all(|byte| byte.is_ascii_graphic());
    require(is_name, field, format_args!("{user:?}"), "a name, a uid or uid:gid")
}

pub(super) fn check_absolute(field: &str, path: &str) -> Result<(), Rejection> {
    let is_safe = path == "/" || path.strip_prefix('/').is_some_and(|rest| SafePath::new(rest).is_ok());
    require(is_safe, field, format_args!("{path:?}"), "`/` and a safe path, with no `/` at its end")
}

pub(super) fn check_variables(field: &str, variables: &Variables) -> Result<(), Rejection> {
    for name in variables.keys() {
        let is_name = !name.is_empty() && !name.contains('=');
        require(is_name, field, format_args!("keyed by {name:?}"), "keyed by names without `=`")?;
    }
    check_exec_strings(field, variables.keys().chain(variables.values()))
}

/// For what becomes a program's arguments or variables.
pub(super) fn check_exec_strings<'a>(field: &str, strings: impl Iterator<Item = &'a String>) -> Result<(), Rejection> {
    let mut bytes = 0;
    for text in strings {
        require(!text.contains('\0'), field, "text with a NUL", "free of NULs")?;
        bytes += text.len() + 1;
    }
    require(bytes <= MAX_EXEC_BYTES, field, format_args!("{bytes} bytes"), format_args!("at most {MAX_EXEC_BYTES}"))
}
