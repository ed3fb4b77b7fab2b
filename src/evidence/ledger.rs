//! `ledger.jsonl`: every call's worst case, on disk before the call is sent, and then its cost.

use std::collections::HashMap;
use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};

/// What calls have cost, those of discarded attempts included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Spend {
    /// Known costs.
    #[serde(rename = "booked_usd")]
    pub booked: Decimal,
    /// The worst cases of calls that are under way, or whose cost is unknown.
    #[serde(rename = "reserved_usd")]
    pub reserved: Decimal,
}

impl Spend {
    /// What counts against a cap.
    pub fn total(&self) -> Decimal {
        self.booked + self.reserved
    }

    /// Without trailing zeros, so that equal amounts are written alike.
    pub fn normalize(self) -> Self {
        Self { booked: self.booked.normalize(), reserved: self.reserved.normalize() }
    }
}

impl std::iter::Sum for Spend {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        let add =
            |sum: Self, part: Self| Self { booked: sum.booked + part.booked, reserved: sum.reserved + part.reserved };
        parts.fold(Self::default(), add).normalize()
    }
}

impl fmt::Display for Spend {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "${} spent", self.booked.round_dp(6).normalize())?;
        if !self.reserved.is_zero() {
            write!(formatter, " and ${} reserved", self.reserved.round_dp(6).normalize())?;
        }
        Ok(())
    }
}

/// A ledger's sums.
#[derive(Default)]
pub struct Totals {
    /// By trial name.
    pub trials: HashMap<String, Spend>,
    /// The worst cases of the calls that are not booked, by call.
    unbooked: HashMap<u64, Decimal>,
    last_call: u64,
}

/// A call has one entry that reserves, and then one that books if its cost becomes known.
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

impl Entry {
    fn parse(line: &[u8]) -> Result<Self> {
        let entry: Self = serde_json::from_slice(line)?;
        ensure!(entry.call <= u32::MAX.into(), "`call` is too large");
        ensure!((Decimal::ZERO..=u32::MAX.into()).contains(&entry.usd), "`usd` is no cost");
        Ok(entry)
    }
}

impl Totals {
    /// Reads the ledger of an output directory, which a bridge may be writing to.
    pub fn read(output_dir: &Path) -> Result<Self> {
        let read = || Self::parse(&File::open(output_dir.join("ledger.jsonl"))?);
        let (totals, _) = read().context("ledger.jsonl")?;
        Ok(totals)
    }

    pub fn run(&self) -> Spend {
        self.trials.values().copied().sum()
    }

    pub fn of(&self, trial: &str) -> Spend {
        self.trials.get(trial).copied().unwrap_or_default().normalize()
    }

    /// Also returns how many bytes the whole lines have.
    fn parse(file: &File) -> Result<(Self, u64)> {
        let mut reader = BufReader::new(file);
        let mut totals = Self::default();
        let mut line = Vec::new();
        let mut whole_bytes = 0;
        for number in 1.. {
            line.clear();
            reader.read_until(b'\n', &mut line)?;
            // A line without its end was cut by a crash: its call was never sent, or keeps its reservation.
            if !line.ends_with(b"\n") {
                break;
            }
            whole_bytes += line.len() as u64;
            if line.trim_ascii().is_empty() {
                continue;
            }
            let damaged = || format!("line {number} is damaged; mend it, or delete it to forget its charge");
            totals.add(Entry::parse(&line).with_context(damaged)?);
        }
        Ok((totals, whole_bytes))
    }

    fn add(&mut self, entry: Entry) {
        self.last_call = self.last_call.max(entry.call);
        let spend = self.trials.entry(entry.trial).or_default();
        spend.reserved -= self.unbooked.remove(&entry.call).unwrap_or_default();
        match entry.state {
            State::Reserved => {
                spend.reserved += entry.usd;
                self.unbooked.insert(entry.call, entry.usd);
            }
            State::Booked => spend.booked += entry.usd,
        }
    }
}

pub struct Ledger {
    file: File,
    appending: Mutex<()>,
    next_call: AtomicU64,
    /// Never locked during a write, so the async thread may read it.
    totals: Mutex<Totals>,
}

impl Ledger {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::options().create(true).append(true).read(true).open(path)?;
        let (totals, whole_bytes) = Totals::parse(&file)?;
        file.set_len(whole_bytes)?;
        let next_call = AtomicU64::new(totals.last_call + 1);
        Ok(Self { file, appending: Mutex::new(()), next_call, totals: Mutex::new(totals) })
    }

    /// Of all runs in the directory, this one included.
    pub fn spend(&self) -> Spend {
        self.totals.lock().run()
    }

    /// Of all attempts at a trial.
    pub fn spend_of(&self, trial: &str) -> Spend {
        self.totals.lock().of(trial)
    }

    /// Returns the call's number once its entry would survive a power cut.
    pub fn reserve(&self, trial: &str, usd: Decimal) -> io::Result<u64> {
        let call = self.next_call.fetch_add(1, Ordering::Relaxed);
        let entry = Entry { call, trial: trial.into(), state: State::Reserved, usd };
        self.append(&entry)?;
        self.file.sync_data()?;
        self.totals.lock().add(entry);
        Ok(call)
    }

    pub fn book(&self, call: u64, trial: &str, usd: Decimal) -> io::Result<()> {
        let entry = Entry { call, trial: trial.into(), state: State::Booked, usd };
        let written = self.append(&entry);
        // The money is spent even if the disk is full.
        self.totals.lock().add(entry);
        written
    }

    /// A full disk can take half a line, which the next entry must not continue.
    fn append(&self, entry: &Entry) -> io::Result<()> {
        let mut line = serde_json::to_vec(entry)?;
        line.push(b'\n');
        let _alone = self.appending.lock();
        let length = self.file.metadata()?.len();
        let written = (&self.file).write_all(&line);
        if written.is_err() {
            self.file.set_len(length)?;
        }
        written
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spend(booked: i64, reserved: i64) -> Spend {
        Spend { booked: booked.into(), reserved: reserved.into() }
    }

    #[test]
    fn sums_survive_a_blank_line_and_a_torn_one() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("ledger.jsonl");
        let ledger = Ledger::open(&path).unwrap();
        let call = ledger.reserve("a", 10.into()).unwrap();
        ledger.book(call, "a", 2.into()).unwrap();
        ledger.reserve("a", 5.into()).unwrap();
        (&ledger.file).write_all(b"\n \r\n{\"call\": 3, \"tr").unwrap();
        assert_eq!(Totals::read(directory.path()).unwrap().run(), spend(2, 5));

        let ledger = Ledger::open(&path).unwrap();
        let call = ledger.reserve("b", 7.into()).unwrap();
        ledger.book(call, "b", 1.into()).unwrap();
        assert_eq!(
            [ledger.spend(), ledger.spend_of("a"), ledger.spend_of("c")],
            [spend(3, 5), spend(2, 5), spend(0, 0)]
        );
        assert_eq!(Totals::read(directory.path()).unwrap().run().to_string(), "$3 spent and $5 reserved");
    }

    #[test]
    fn a_damaged_line_is_named_with_its_remedy() {
        let directory = tempfile::tempdir().unwrap();
        std::fs::write(directory.path().join("ledger.jsonl"), "\nnonsense\n").unwrap();
        let error = Totals::read(directory.path()).err().unwrap();
        assert!(format!("{error:#}").contains("line 2 is damaged; mend it"));
    }
}
