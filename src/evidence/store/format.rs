//! `pier-bridge.json`, which says that a directory is an output directory, and of which format.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

const FORMAT: &str = "pier-bridge-output/1";

#[derive(Serialize, Deserialize)]
pub struct FormatMarker {
    format: String,
}

impl FormatMarker {
    pub const FILE: &str = "pier-bridge.json";

    pub fn current() -> Self {
        Self { format: FORMAT.into() }
    }

    pub fn check(stored: &[u8]) -> Result<()> {
        let Self { format } = serde_json::from_slice(stored).context("pier-bridge.json is damaged")?;
        ensure!(format == FORMAT, "its format is {format:?}, and this bridge reads {FORMAT}; use a newer bridge");
        Ok(())
    }
}
