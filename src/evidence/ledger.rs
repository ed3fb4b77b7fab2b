//! `ledger.jsonl`: every call's worst case, on disk before the call is sent, and then its cost.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};
use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};

use super::append_line;

pub struct Ledger {
    file: File,
    appending: Mutex<()>,
    next_call: AtomicU64,
    /// What earlier runs spent. A call whose cost is unknown counts with its worst case.
    pub spent_before: Decimal,
}

/// A later entry for the same call replaces the earlier one.
#[derive(Serialize, Deserialize)]
struct Entry {
    call: u64,
    trial: String,
    state: State,
    usd: Decimal,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum State {
    Reserved,
    Booked,
}

impl Ledger {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::options().create(true).append(true).read(true).open(path)?;
        let mut reader = BufReader::new(&file);
        let mut charges = HashMap::new();
        let (mut line, mut whole_bytes) = (Vec::new(), 0);
        for number in 1.. {
            line.clear();
            let length = reader.read_until(b'\n', &mut line)?;
            // A line without its end was cut by a crash: its call was never sent, or keeps its reservation.
            if !line.ends_with(b"\n") {
                break;
            }
            let entry: Entry = serde_json::from_slice(&line).with_context(|| format!("line {number} is damaged"))?;
            charges.insert(entry.call, entry.usd);
            whole_bytes += length as u64;
        }
        file.set_len(whole_bytes)?;
        let next_call = charges.keys().max().map_or(1, |last| last + 1).into();
        Ok(Self { file, appending: Mutex::new(()), next_call, spent_before: charges.values().sum() })
    }

    /// Returns the call's number once its entry would survive a power cut.
    pub fn reserve(&self, trial: &str, usd: Decimal) -> io::Result<u64> {
        let call = self.next_call.fetch_add(1, Ordering::Relaxed);
        self.append(&Entry { call, trial: trial.into(), state: State::Reserved, usd })?;
        self.file.sync_data().map(|()| call)
    }

    pub fn book(&self, call: u64, trial: &str, usd: Decimal) -> io::Result<()> {
        self.append(&Entry { call, trial: trial.into(), state: State::Booked, usd })
    }

    /// A full disk can take half a line, which the next entry must not continue.
    fn append(&self, entry: &Entry) -> io::Result<()> {
        let _alone = self.appending.lock().unwrap_or_else(PoisonError::into_inner);
        let length = self.file.metadata()?.len();
        append_line(&self.file, entry).or_else(|error| self.file.set_len(length).and(Err(error)))
    }
}
