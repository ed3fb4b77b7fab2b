//! What one sandbox is to be.

use std::sync::Arc;

use super::alarm::MemoryAlarm;
use super::image::Image;
use crate::contract::{CellId, Limits, MIB, Request, SeparateVerifier, TreeRules, Variables};
use crate::frames::{Places, Prepare};

/// Tools that would otherwise size themselves by the machine's cores. GNU `nproc` follows the first.
const CPU_COUNT_VARIABLES: [&str; 8] = [
    "OMP_NUM_THREADS",
    "GOMAXPROCS",
    "PYTHON_CPU_COUNT",
    "PYTEST_XDIST_AUTO_NUM_WORKERS",
    "CMAKE_BUILD_PARALLEL_LEVEL",
    "CARGO_BUILD_JOBS",
    "MAX_JOBS",
    "VITEST_MAX_WORKERS",
];
const GIT_IDENTITY: [(&str, &str); 4] = [
    ("GIT_AUTHOR_NAME", "agent"),
    ("GIT_AUTHOR_EMAIL", "agent@localhost"),
    ("GIT_COMMITTER_NAME", "agent"),
    ("GIT_COMMITTER_EMAIL", "agent@localhost"),
];

#[derive(Clone)]
pub struct Plan {
    pub cell: CellId,
    pub image: Arc<Image>,
    pub limits: Limits,
    pub places: Places,
    /// Set if its memory is overcommitted.
    pub memory_alarm: Option<MemoryAlarm>,
    /// Only in place.
    user: Option<String>,
    env: Variables,
    makes_working_copy: bool,
    wants_git_shim: bool,
}

impl Plan {
    pub fn for_agent(request: &Request, image: Arc<Image>) -> Self {
        let environment = &request.environment;
        let user = environment.user.as_ref().unwrap_or(&image.user);
        Self {
            cell: request.cell.clone(),
            limits: request.limits,
            places: request.places(),
            memory_alarm: None,
            user: environment.in_place().then(|| user.clone()),
            env: environment.env.clone(),
            // As `docker run` would.
            makes_working_copy: environment.workdir.as_ref() == Some(&image.workdir),
            wants_git_shim: !environment.in_place() && request.rules.tree == TreeRules::Git,
            image,
        }
    }

    pub fn for_verifier(&self, verifier: &SeparateVerifier, image: Arc<Image>) -> Self {
        let working_copy = verifier.workdir.clone().unwrap_or_else(|| image.workdir.clone());
        Self {
            cell: self.cell.clone(),
            limits: verifier.limits.unwrap_or(self.limits),
            places: Places { working_copy, ..self.places.clone() },
            memory_alarm: self.memory_alarm.clone(),
            user: Some(image.user.clone()),
            env: verifier.env.clone(),
            makes_working_copy: true,
            wants_git_shim: false,
            image,
        }
    }

    /// What the guest itself has to hold.
    pub(super) fn storage_bytes(&self) -> Option<u64> {
        self.places.in_place.then_some(u64::from(self.limits.storage_mb) * MIB)
    }

    pub(super) fn to_question(&self, has_tools: bool) -> Prepare {
        let cpus = self.limits.cpu.ceil().to_string();
        let mut env = if self.places.in_place { Vec::new() } else { self.stand_in_user_env() };
        env.extend(self.env.clone());
        Prepare {
            places: self.places.clone(),
            default_env: CPU_COUNT_VARIABLES.map(|name| (name.to_owned(), cpus.clone())).into(),
            env,
            user: self.user.clone(),
            storage_bytes: self.storage_bytes(),
            makes_working_copy: self.makes_working_copy,
            wants_git_shim: self.wants_git_shim,
            has_tools,
        }
    }

    /// Uid 1000 need not be in the image's /etc/passwd, and it has no writable home there.
    fn stand_in_user_env(&self) -> Vec<(String, String)> {
        let home = &self.places.scratch;
        let cache = format!("{home}/.cache");
        let own = [("HOME", &**home), ("XDG_CACHE_HOME", &cache), ("USER", "agent"), ("LOGNAME", "agent")];
        own.into_iter().chain(GIT_IDENTITY).map(|(name, value)| (name.into(), value.into())).collect()
    }
}

/// For an agent in place, whose commits must work whatever the image has configured.
pub fn git_identity() -> impl Iterator<Item = (String, String)> {
    GIT_IDENTITY.into_iter().map(|(name, value)| (name.into(), value.into()))
}
