//! The output directory. `trial-result.json` is written atomically: a trial is stored once that exists.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::ledger::Ledger;
use super::{Report, append_line, viewer};
use crate::contract::RejectionCause::{DuplicateCell, InvalidRequest};
use crate::contract::{CellId, Ref, Rejection, Request, TrialResult};

const FORMAT: &str = "pier-bridge-output/1";
const SUMMARY: &str = "result.json";
const RESULT_LINE: &str = "trial-result.json";

pub struct Store {
    root: PathBuf,
    ledger: Ledger,
    failure: OnceLock<String>,
    _lock: File,
}

/// `cell.json`: what the stored result is the result of.
#[derive(Serialize, Deserialize)]
struct Cell {
    fingerprint: Ref,
    /// False for the result of `exec`, which a later run replaces.
    resumable: bool,
}

impl Store {
    pub fn open(root: &Path) -> Result<Arc<Self>> {
        ensure!(root.is_dir() || !root.exists(), "it is not a directory");
        fs::create_dir_all(root)?;
        let root = root.canonicalize()?;
        let marker = root.join("pier-bridge.json");
        let lock = File::options().create(true).append(true).open(&marker)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("another bridge is using it; wait for that one, or choose another"),
            locked => locked?,
        }
        let ledger = root.join("ledger.jsonl");
        match fs::read(&marker)? {
            empty if empty.is_empty() => {
                if fs::read_dir(&root)?.count() > 1 {
                    log::warn!("{} has other files, but no earlier run to resume", root.display());
                }
                File::options().create(true).append(true).open(&ledger)?;
                append_line(&lock, &json!({"format": FORMAT}))?;
            }
            stored => {
                let format =
                    &serde_json::from_slice::<Value>(&stored).context("pier-bridge.json is damaged")?["format"];
                ensure!(format == FORMAT, "its format is {format}, and this bridge reads {FORMAT}; use a newer bridge");
                ensure!(ledger.exists(), "ledger.jsonl is missing; restore it, or create it empty to forget the spend");
            }
        }
        if !root.join("config.json").exists() {
            let name = root.file_name().unwrap_or_default().to_string_lossy();
            write_atomically(&root.join("config.json"), &json!({"job_name": name, "agents": []}))?;
        }
        let ledger = Ledger::open(&ledger).context("ledger.jsonl")?;
        File::open(&root)?.sync_all()?;
        Ok(Arc::new(Self { root, ledger, failure: OnceLock::new(), _lock: lock }))
    }

    pub fn spent_before(&self) -> Decimal {
        self.ledger.spend().total()
    }

    /// Set once a write has failed. No new trial may start after that.
    pub fn failure(&self) -> Option<&str> {
        self.failure.get().map(String::as_str)
    }

    pub fn check_name(cell: &CellId) -> Result<(), Rejection> {
        match cell.trial_name().len() {
            ..=255 => Ok(()),
            length => Err(InvalidRequest.because(format!(
                "cell_id: its trial name has {length} bytes, and a directory under --output-dir can have 255"
            ))),
        }
    }

    /// The cell's stored result, unless it has to run (again).
    pub async fn resume(
        self: &Arc<Self>,
        request: &Arc<Request>,
        agent: &str,
        fingerprint: &Ref,
    ) -> Result<Option<TrialResult>, Rejection> {
        let (cell, name) = (&request.cell, request.cell.trial_name());
        let trial = self.root.join(&name);
        match read_final(&trial) {
            Ok(Some((stored, _))) if stored != *fingerprint => Err(DuplicateCell.because(format!(
                "cell_id: --output-dir holds a result for {cell} from another request, image or replay mode; to resume, \
                 send the same line with the same --image and --replay; otherwise use another cell_id or directory"
            ))),
            Ok(Some((_, result))) => {
                // A crash can come between the line and the rest.
                if !trial.join(SUMMARY).exists() {
                    let _ = self.watch(unpack(&trial, request, &result, agent, Timestamp::now()));
                }
                Ok(Some(result))
            }
            Ok(None) => Ok(None),
            Err(error) => Err(DuplicateCell.because(format!(
                "cell_id: the result stored for {cell} cannot be read ({error}); remove {name}/{RESULT_LINE} to run it again"
            ))),
        }
    }

    pub async fn begin(
        self: &Arc<Self>,
        request: &Request,
        fingerprint: Ref,
        resumable: bool,
    ) -> Result<Attempt, String> {
        self.failure().map_or(Ok(()), |failure| Err(failure.to_owned()))?;
        let name = request.cell.trial_name();
        let trial = self.root.join(&name);
        let begin = || {
            let number = Self::attempts(&trial).last().map_or(1, |(number, _)| number + 1);
            let directory = trial.join(format!("attempts/{number}"));
            fs::create_dir_all(&directory)?;
            Ok((File::create(directory.join("turns.jsonl"))?, directory))
        };
        let (turns, directory) = self.watch(begin())?;
        let cell = Cell { fingerprint, resumable };
        Ok(Attempt { store: self.clone(), name, trial, directory, turns, cell, started: Timestamp::now() })
    }

    /// Brings the viewer's totals up to date. Nothing else depends on them.
    pub async fn summarize(self: &Arc<Self>) {
        let path = self.root.join(SUMMARY);
        if read_json::<Value>(&path).is_ok_and(|stored| stored.is_none_or(|it| it["generator"] == viewer::GENERATOR)) {
            let entries = fs::read_dir(&self.root).into_iter().flatten().flatten();
            let trials = entries.filter_map(|entry| read_json(&entry.path().join(SUMMARY)).ok().flatten());
            let _ = self.watch(write_atomically(&path, &viewer::job(&self.root, trials)));
        }
    }

    /// Every result in a trial's directory, the latest first.
    pub fn results(trial: &Path) -> impl Iterator<Item = io::Result<TrialResult>> {
        let own = Self::attempts(trial).into_iter().rev().map(|(_, attempt)| attempt.join(RESULT_LINE));
        own.filter_map(|path| read_json(&path).transpose())
    }

    fn attempts(trial: &Path) -> Vec<(u64, PathBuf)> {
        let entries = fs::read_dir(trial.join("attempts")).into_iter().flatten().flatten();
        let mut attempts: Vec<_> =
            entries.filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.path()))).collect();
        attempts.sort();
        attempts
    }

    fn watch<T>(&self, result: io::Result<T>) -> Result<T, String> {
        result.map_err(|error| {
            let announce = || {
                log::error!("cannot write to {}: {error}; no new trial starts", self.root.display());
                format!("--output-dir cannot be written: {error}")
            };
            self.failure.get_or_init(announce).clone()
        })
    }
}

/// One try at one cell.
pub struct Attempt {
    store: Arc<Store>,
    name: String,
    trial: PathBuf,
    directory: PathBuf,
    turns: File,
    cell: Cell,
    started: Timestamp,
}

impl Attempt {
    /// Blocks until the entry is on disk. The call must not be sent if this fails.
    pub fn reserve(&self, usd: Decimal) -> Result<u64, String> {
        self.store.watch(self.store.ledger.reserve(&self.name, usd))
    }

    pub fn book(&self, call: u64, usd: Decimal) {
        let _ = self.store.watch(self.store.ledger.book(call, &self.name, usd));
    }

    pub(super) fn journal(&self, entry: &Value) {
        let _ = self.store.watch(append_line(&self.turns, entry));
    }

    /// A failure shows in `Store::failure`; the result still has to reach stdout.
    pub fn finish(&self, request: &Request, report: &Report, result: &TrialResult) {
        let _ = self.store.watch(self.write(request, report, result));
    }

    fn write(&self, request: &Request, report: &Report, result: &TrialResult) -> io::Result<()> {
        let (own_line, line) = (self.directory.join(RESULT_LINE), self.trial.join(RESULT_LINE));
        let replaces = self.cell.resumable || read_final(&self.trial).is_ok_and(|stored| stored.is_none());
        // The line goes first, since a crash before it is on disk means paying again.
        if replaces {
            unless_missing(fs::remove_file(&line))?;
            unless_missing(fs::remove_file(self.trial.join(SUMMARY)))?;
            write_atomically(&self.trial.join("cell.json"), &self.cell)?;
        }
        write_atomically(&own_line, result)?;
        if replaces {
            // A file system without hard links gets a copy.
            fs::hard_link(&own_line, &line).or_else(|_| write_atomically(&line, result))?;
            File::open(&self.trial)?.sync_all()?;
        }
        let session = report.session.as_ref().map(|session| format!("exec/{session}/"));
        for (path, content) in &report.logs {
            if session.as_ref().is_some_and(|session| path.starts_with(session)) {
                write_copy(&self.trial.join("agent").join(&**path), content)?;
            }
        }
        if replaces { unpack(&self.trial, request, result, &report.agent_name, self.started) } else { Ok(()) }
    }
}

/// Writes the files that follow from the result line, `SUMMARY` last.
fn unpack(trial: &Path, request: &Request, result: &TrialResult, agent: &str, started: Timestamp) -> io::Result<()> {
    unless_missing(fs::remove_dir_all(trial.join("artifacts")))?;
    for (path, content) in &result.artifacts {
        write_copy(&trial.join("artifacts").join(&**path), content.as_bytes())?;
    }
    let transcript = result.artifacts.get("transcript.json").map_or("", String::as_str);
    write_copy(&trial.join("agent/trajectory.json"), transcript.as_bytes())?;
    write_copy(&trial.join(SUMMARY), viewer::trial(request, result, agent, trial, started).to_string().as_bytes())
}

fn read_final(trial: &Path) -> io::Result<Option<(Ref, TrialResult)>> {
    let result = read_json::<TrialResult>(&trial.join(RESULT_LINE))?;
    let Some(result) = result.filter(|result| result.outcome.is_final()) else { return Ok(None) };
    let cell: Cell = read_json(&trial.join("cell.json"))?.ok_or_else(|| io::Error::other("cell.json is missing"))?;
    Ok(cell.resumable.then_some((cell.fingerprint, result)))
}

fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    Ok(unless_missing(fs::read(path))?.map(|bytes| serde_json::from_slice(&bytes)).transpose()?)
}

fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
        other => other.map(Some),
    }
}

fn write_atomically(path: &Path, value: &impl Serialize) -> io::Result<()> {
    let partial = path.with_extension("partial");
    let mut writer = BufWriter::with_capacity(64 << 10, File::create(&partial)?);
    serde_json::to_writer(&mut writer, value)?;
    writer.write_all(b"\n")?;
    writer.into_inner()?.sync_data()?;
    fs::rename(partial, path)
}

/// Writes something that the result line holds too. The agent chose these names, so one that the file system cannot
/// take is skipped and does not stop the run.
fn write_copy(path: &Path, content: &[u8]) -> io::Result<()> {
    use ErrorKind::{AlreadyExists, InvalidFilename, IsADirectory, NotADirectory};
    match path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(path, content)) {
        Err(error) if matches!(error.kind(), InvalidFilename | NotADirectory | IsADirectory | AlreadyExists) => {
            log::warn!("{} is only in the result line: {error}", path.display());
            Ok(())
        }
        written => written,
    }
}
