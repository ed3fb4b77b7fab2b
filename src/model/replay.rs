//! Finds a cell's recorded responses in a file of result lines. Only an index stays in memory.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::contract::{CellId, without_bom};
use crate::evidence::Recording;

pub struct Replay {
    file: File,
    lines: HashMap<String, Place>,
}

struct Place {
    offset: u64,
    length: usize,
    is_final: bool,
}

impl Replay {
    pub fn open(path: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Head {
            cell_id: Option<String>,
            outcome: Kind,
        }
        #[derive(Deserialize)]
        struct Kind {
            kind: String,
        }

        let mut file = File::open(path)?;
        if !file.metadata()?.is_file() {
            // A pipe cannot be read twice.
            let mut spool = tempfile::tempfile()?;
            io::copy(&mut file, &mut spool)?;
            spool.rewind()?;
            file = spool;
        }
        let mut reader = BufReader::with_capacity(1 << 20, &file);
        let mut lines = HashMap::<String, Place>::new();
        let (mut line, mut end) = (Vec::new(), 0);
        for number in 1.. {
            line.clear();
            if reader.read_until(b'\n', &mut line)? == 0 {
                break;
            }
            end += line.len() as u64;
            let json = without_bom(&line);
            if json.trim_ascii().is_empty() {
                continue;
            }
            let Head { cell_id, outcome } = serde_json::from_slice(json)
                .with_context(|| format!("line {number} is not a result line, as the bridge writes them in UTF-8"))?;
            let is_final = outcome.kind.starts_with("candidate");
            // A cell that was sent again has several lines. Its last verdict counts, else its last failure.
            if let Some(cell) = cell_id.filter(|_| is_final || outcome.kind == "infrastructure_failure")
                && lines.get(&cell).is_none_or(|earlier| is_final || !earlier.is_final)
            {
                lines.insert(cell, Place { offset: end - json.len() as u64, length: json.len(), is_final });
            }
        }
        Ok(Self { file, lines })
    }

    pub fn load(&self, cell: &CellId) -> Result<Recording, String> {
        #[derive(Deserialize)]
        struct Line {
            artifacts: Artifacts,
        }
        #[derive(Deserialize)]
        struct Artifacts {
            #[serde(rename = "trajectory.json")]
            trajectory: String,
        }

        let place = self.lines.get(cell.as_str()).ok_or_else(|| format!("--replay has no result line for {cell}"))?;
        let mut bytes = vec![0; place.length];
        let read = self.file.read_exact_at(&mut bytes, place.offset).map_err(|error| error.to_string());
        read.and_then(|()| serde_json::from_slice::<Line>(&bytes).map_err(|error| error.to_string()))
            .and_then(|line| Recording::parse(&line.artifacts.trajectory))
            .map_err(|why| format!("the trajectory.json that --replay has for {cell} cannot be read: {why}"))
    }
}
