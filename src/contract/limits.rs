//! What a sandbox may use.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::rejection::{Rejection, require};

pub const MIB: u64 = 1 << 20;
pub const MAX_TIMEOUT_S: f64 = 86_400.0;

/// A bound request keeps to Assay's ranges: 8 CPUs, 8,192 MB, 256 pids and 1,800 s.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Limits {
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub cpu: f64,
    #[schemars(range(min = 64))]
    pub memory_mb: u32,
    #[schemars(range(min = 1, max = 65_536))]
    pub pids: u32,
    #[schemars(extend("exclusiveMinimum" = 0, "maximum" = 86_400))]
    pub timeout_s: f64,
    /// Unless the repository is the image's own, it counts against `memory_mb` and must be below that.
    #[schemars(range(min = 16))]
    pub storage_mb: u32,
}

impl Limits {
    /// The top of Assay's ranges.
    pub(super) const MOST_BOUND: Self =
        Self { cpu: 8.0, memory_mb: 8192, pids: 256, timeout_s: 1800.0, storage_mb: 8192 };
    /// For CPUs and memory, the engine's size is the real bound.
    pub(super) const MOST_UNBOUND: Self =
        Self { cpu: 4096.0, memory_mb: 1 << 24, pids: 65_536, timeout_s: MAX_TIMEOUT_S, storage_mb: 1 << 24 };

    pub(super) fn validate(&self, field: &str, most: &Self, storage_is_memory: bool) -> Result<(), Rejection> {
        let positive = |name: &str, value: f64, most: f64| {
            let holds = value > 0.0 && value <= most;
            require(holds, &format!("{field}.{name}"), value, format_args!("above 0 and at most {most}"))
        };
        let within = |name: &str, value: u32, least: u32, most: u32| {
            let holds = (least..=most).contains(&value);
            require(holds, &format!("{field}.{name}"), value, format_args!("from {least} to {most}"))
        };
        positive("cpu", self.cpu, most.cpu)?;
        within("memory_mb", self.memory_mb, 64, most.memory_mb)?;
        within("pids", self.pids, 1, most.pids)?;
        positive("timeout_s", self.timeout_s, most.timeout_s)?;
        if !storage_is_memory {
            return within("storage_mb", self.storage_mb, 16, most.storage_mb);
        }
        let fits = (16..self.memory_mb).contains(&self.storage_mb);
        let wanted = format_args!("at least 16 and below memory_mb ({})", self.memory_mb);
        require(fits, &format!("{field}.storage_mb"), self.storage_mb, wanted)
    }

    pub fn timeout(&self) -> Duration {
        Duration::from_secs_f64(self.timeout_s)
    }

    pub fn scratch_mb(&self) -> u32 {
        self.storage_mb / 2
    }

    pub fn submission_mb(&self) -> u32 {
        self.storage_mb - self.scratch_mb()
    }
}
