//! Finds a cell's recording in a file of result lines. Only an index stays in memory.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Deserialize;

use super::recording::{FIRST_FORMAT, Recording};
use crate::contract::{CellId, without_bom};

pub struct Replay {
    file: File,
    lines: HashMap<String, Place>,
}

struct Place {
    offset: u64,
    length: usize,
    is_final: bool,
    is_of_first_release: bool,
}

/// What the index needs of a line.
#[derive(Deserialize)]
struct Head {
    cell_id: Option<String>,
    outcome: Outcome,
}

#[derive(Deserialize)]
struct Outcome {
    kind: String,
}

impl Replay {
    pub fn open(path: &Path) -> Result<Self> {
        let file = open_seekable(path)?;
        let mut reader = BufReader::with_capacity(1 << 20, &file);
        let mut lines = HashMap::<String, Place>::new();
        let mut line = Vec::new();
        let mut end = 0;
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
            let head: Head = serde_json::from_slice(json)
                .with_context(|| format!("line {number} is not a result line, as the bridge writes them in UTF-8"))?;
            let is_final = head.outcome.kind.starts_with("candidate");
            let has_run = is_final || head.outcome.kind == "infrastructure_failure";
            let Some(cell) = head.cell_id.filter(|_| has_run) else { continue };
            // A cell that was sent again has several lines. Its last verdict counts, else its last failure.
            if is_final || lines.get(&cell).is_none_or(|earlier| !earlier.is_final) {
                let offset = end - json.len() as u64;
                let is_of_first_release = was_written_by_first_release(json);
                lines.insert(cell, Place { offset, length: json.len(), is_final, is_of_first_release });
            }
        }
        Ok(Self { file, lines })
    }

    pub fn is_of_first_release(&self, cell: &CellId) -> bool {
        self.lines.get(cell.as_str()).is_some_and(|place| place.is_of_first_release)
    }

    /// It blocks.
    pub fn load(&self, cell: &CellId) -> Result<Recording> {
        let place = self.lines.get(cell.as_str()).with_context(|| format!("--replay has no result line for {cell}"))?;
        let read = || {
            let mut line = vec![0; place.length];
            self.file.read_exact_at(&mut line, place.offset)?;
            Recording::parse(&line)
        };
        read().with_context(|| format!("the trajectory.json that --replay has for {cell} cannot be read"))
    }
}

fn was_written_by_first_release(line: &[u8]) -> bool {
    // Most lines are spared the parse. A conversation can quote the name too.
    let names_its_format = memchr::memmem::find(line, FIRST_FORMAT.as_bytes()).is_some();
    names_its_format && Recording::parse(line).is_ok_and(|recording| recording.is_of_first_release)
}

/// A pipe cannot be read twice, so it is copied to a file.
fn open_seekable(path: &Path) -> io::Result<File> {
    let mut file = File::open(path)?;
    if file.metadata()?.is_file() {
        return Ok(file);
    }
    let mut copy = tempfile::tempfile()?;
    io::copy(&mut file, &mut copy)?;
    copy.rewind()?;
    Ok(copy)
}
