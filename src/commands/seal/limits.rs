//! A request's limits. A flag wins over what a task asks for, and that over the default.

use crate::contract::{Limits, MIB};

/// For what a benchmark task leaves open. Its storage is disk.
pub const IN_PLACE: Limits = Limits { cpu: 1.0, memory_mb: 4096, pids: 4096, timeout_s: 3600.0, storage_mb: 10_240 };

/// Half of it holds the working copy, where a mid-sized Rust crate builds 500 MB.
const STORAGE_TO_BUILD_MB: u32 = 2048;
const MEMORY_TO_BUILD_MB: u32 = 1536;
/// The `completion` agent runs nothing, and memory that it reserves keeps other trials waiting.
const STORAGE_TO_ANSWER_MB: u32 = 128;
const MEMORY_TO_ANSWER_MB: u32 = 256;

#[derive(clap::Args)]
#[command(next_help_heading = "Limits, which win over a task's own")]
pub struct LimitFlags {
    /// CPUs [default: 1]
    #[arg(long)]
    cpu: Option<f64>,
    /// [default: 1536 more than a repository's storage; 4096 for a benchmark]
    #[arg(long, value_name = "MB")]
    memory_mb: Option<u32>,
    /// Processes and threads [default: 1024; 4096 for a benchmark]
    #[arg(long, value_name = "N")]
    pids: Option<u32>,
    /// The agent's time [default: 3600]
    #[arg(long, value_name = "S")]
    timeout_s: Option<f64>,
    /// [default: 2048 and four times the repository; 10240 for a benchmark]
    #[arg(long, value_name = "MB")]
    storage_mb: Option<u32>,
}

impl LimitFlags {
    pub fn over(&self, asked: Limits) -> Limits {
        Limits {
            cpu: self.cpu.unwrap_or(asked.cpu),
            memory_mb: self.memory_mb.unwrap_or(asked.memory_mb),
            pids: self.pids.unwrap_or(asked.pids),
            timeout_s: self.timeout_s.unwrap_or(asked.timeout_s),
            storage_mb: self.storage_mb.unwrap_or(asked.storage_mb),
        }
    }

    /// A packed repository's storage is memory, so each of the two follows a flag for the other.
    pub fn for_a_repository(&self, repository_bytes: u64, runs_commands: bool) -> Limits {
        let spare_storage_mb = if runs_commands { STORAGE_TO_BUILD_MB } else { STORAGE_TO_ANSWER_MB };
        let spare_memory_mb = if runs_commands { MEMORY_TO_BUILD_MB } else { MEMORY_TO_ANSWER_MB };
        // The working copy has half of the storage, and should have room to double.
        let mut storage_mb = spare_storage_mb + 4 * repository_bytes.div_ceil(MIB) as u32;
        if let Some(memory_mb) = self.memory_mb {
            storage_mb = storage_mb.min(memory_mb / 2);
        }
        let storage_mb = self.storage_mb.unwrap_or(storage_mb);
        let memory_mb = storage_mb.saturating_add(spare_memory_mb);
        self.over(Limits { cpu: 1.0, memory_mb, pids: 1024, timeout_s: 3600.0, storage_mb })
    }
}
