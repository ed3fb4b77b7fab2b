//! The output directory as a whole, and the attempts that write to it.

use std::borrow::Cow;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use rust_decimal::Decimal;
use serde_json::{Value, json};

use super::disk::{length, read_json, write_atomically, write_copy};
use super::format::FormatMarker;
use super::journal::{Cell, Fingerprint, Journal, JournalLine};
use super::trial::{Earlier, Holding, SUMMARY, TrialDirectory};
use crate::contract::RejectionCause::{DuplicateCell, InvalidRequest};
use crate::contract::{CellId, Rejection, Request, TrialResult};
use crate::evidence::artifacts::Report;
use crate::evidence::ledger::{Ledger, Spend};
use crate::evidence::lines::append_line;
use crate::evidence::viewer;
use crate::off_thread::off_thread;

pub struct Store {
    root: PathBuf,
    ledger: Ledger,
    failure: OnceLock<String>,
    _lock: File,
}

impl Store {
    pub fn open(root: &Path) -> Result<Arc<Self>> {
        ensure!(root.is_dir() || !root.exists(), "it is not a directory");
        fs::create_dir_all(root)?;
        let root = root.canonicalize()?;
        let marker = root.join(FormatMarker::FILE);
        let lock = File::options().create(true).append(true).open(&marker)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("another bridge is using it; wait for that one, or choose another"),
            locked => locked?,
        }
        let ledger = root.join("ledger.jsonl");
        let marked = fs::read(&marker)?;
        if marked.is_empty() {
            if fs::read_dir(&root)?.count() > 1 {
                log::warn!("{} has other files, but no earlier run to resume", root.display());
            }
            File::options().create(true).append(true).open(&ledger)?;
            append_line(&lock, &FormatMarker::current())?;
        } else {
            FormatMarker::check(&marked)?;
            ensure!(ledger.exists(), "ledger.jsonl is missing; restore it, or create it empty to forget the spend");
        }
        if length(&root.join("config.json")).unwrap_or(0) == 0 {
            let name = root.file_name().unwrap_or_default().to_string_lossy();
            write_atomically(&root.join("config.json"), &json!({"job_name": name, "agents": []}))?;
        }
        let ledger = Ledger::open(&ledger).context("ledger.jsonl")?;
        File::open(&root)?.sync_all()?;
        Ok(Arc::new(Self { root, ledger, failure: OnceLock::new(), _lock: lock }))
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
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

    /// Whether an earlier attempt at the cell has left anything.
    pub async fn has_begun(&self, cell: &CellId) -> bool {
        let directory = self.root.join(cell.trial_name());
        off_thread(move || directory.exists()).await
    }

    /// The cell's stored result, unless it has to run (again). What follows from that result is mended.
    pub async fn resume(
        self: &Arc<Self>,
        request: &Arc<Request>,
        agent: &str,
        fingerprint: &Fingerprint,
    ) -> Result<Option<TrialResult>, Rejection> {
        let (store, request) = (self.clone(), request.clone());
        let (agent, fingerprint) = (agent.to_owned(), fingerprint.clone());
        off_thread(move || store.load(&request, &agent, fingerprint)).await
    }

    fn load(&self, request: &Request, agent: &str, fingerprint: Fingerprint) -> Result<Option<TrialResult>, Rejection> {
        let (cell, name) = (&request.cell, request.cell.trial_name());
        let trial = TrialDirectory(self.root.join(&name));
        let refuse = |why: String| Err(DuplicateCell.because(format!("cell_id: {why}")));
        let result = match trial.stored(request, &fingerprint) {
            Holding::Nothing => return Ok(None),
            Holding::Verdict(result) => result,
            Holding::InAttempt(attempt, result) => {
                let _ = self.watch(trial.adopt(&attempt, &Cell { fingerprint, resumable: true }, &result));
                result
            }
            Holding::GradedOtherwise => {
                return refuse(format!(
                    "--output-dir holds a verdict for {cell} under another verifier; to grade the same work anew with \
                     no model call, --replay its {name}/trial-result.json into a new --output-dir"
                ));
            }
            Holding::Foreign => {
                return refuse(format!(
                    "--output-dir holds a result for {cell} from another request, image or replay mode; to resume, \
                     send the same line with the same --image and --replay; otherwise use another cell_id (`seal --arm`) or directory"
                ));
            }
            Holding::Unattributed => {
                return refuse(format!(
                    "{name}/cell.json is missing or damaged, and no attempt shows that the result stored for {cell} is \
                     of this request; send the line that made it, or use another cell_id or directory"
                ));
            }
            Holding::Unreadable(error) => {
                return refuse(format!(
                    "{name}/trial-result.json cannot be read ({error}), and no attempt has a copy; put its line back \
                     from that run's output, or move the file away to run {cell} again"
                ));
            }
        };
        let _ = self.watch(trial.unpack(request, &result, agent, Timestamp::now()));
        Ok(Some(*result))
    }

    /// `resumable` is false for a session of `exec`, which neither goes on from an attempt nor stands for the cell.
    pub async fn begin(
        self: &Arc<Self>,
        request: &Arc<Request>,
        fingerprint: Fingerprint,
        resumable: bool,
    ) -> Result<Attempt, String> {
        if let Some(failure) = self.failure() {
            return Err(failure.to_owned());
        }
        let (store, request) = (self.clone(), request.clone());
        self.watch(off_thread(move || Attempt::new(store, &request, Cell { fingerprint, resumable })).await)
    }

    /// Brings the viewer's totals up to date. Nothing else depends on them.
    pub async fn summarize(self: &Arc<Self>) {
        let store = self.clone();
        let _ = self.watch(off_thread(move || store.write_summary()).await);
    }

    fn write_summary(&self) -> io::Result<()> {
        let path = self.root.join(SUMMARY);
        let is_ours = |summary: Option<Value>| summary.is_none_or(|summary| summary["generator"] == viewer::GENERATOR);
        if length(&path) != Some(0) && !read_json(&path).is_ok_and(is_ours) {
            return Ok(());
        }
        let entries = fs::read_dir(&self.root).into_iter().flatten().flatten();
        let trials = entries.filter_map(|entry| read_json(&entry.path().join(SUMMARY)).ok().flatten());
        write_atomically(&path, &viewer::job(&self.root, trials))
    }

    /// Every result in a trial's directory, the latest first.
    pub fn results(trial: &Path) -> impl Iterator<Item = io::Result<TrialResult>> {
        TrialDirectory(trial.to_owned()).results()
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
    trial: TrialDirectory,
    directory: PathBuf,
    journal: Arc<Journal>,
    cell: Cell,
    started: Timestamp,
    pub(super) earlier: Earlier,
}

impl Attempt {
    fn new(store: Arc<Store>, request: &Request, cell: Cell) -> io::Result<Self> {
        let name = request.cell.trial_name();
        let trial = TrialDirectory(store.root.join(&name));
        let earlier = if cell.resumable { trial.earlier(request, &cell.fingerprint) } else { Earlier::Nothing };
        let (directory, file) = trial.add_attempt()?;
        let journal = Arc::new(Journal::new(file));
        journal.push(&JournalLine::Start(Cow::Borrowed(&cell)));
        Ok(Self { store, name, trial, directory, journal, cell, started: Timestamp::now(), earlier })
    }

    /// Blocks until the entry is on disk, and the journal written. The call must not be sent if this fails.
    pub fn reserve(&self, usd: Decimal) -> Result<u64, String> {
        self.store.watch(self.journal.flush())?;
        self.store.watch(self.store.ledger.reserve(&self.name, usd))
    }

    pub fn book(&self, call: u64, usd: Decimal) {
        let _ = self.store.watch(self.store.ledger.book(call, &self.name, usd));
    }

    /// Of all attempts at this trial.
    pub fn spend(&self) -> Spend {
        self.store.ledger.spend_of(&self.name)
    }

    pub(super) fn journal(&self, line: &JournalLine) {
        self.journal.push(line);
    }

    pub(super) async fn flush(&self) -> Result<(), String> {
        let journal = self.journal.clone();
        self.store.watch(off_thread(move || journal.flush()).await)
    }

    /// Blocks. A failure shows in `Store::failure`; the result still has to reach stdout.
    pub fn finish(&self, request: &Request, report: &Report, result: &TrialResult) {
        let _ = self.store.watch(self.journal.flush());
        let _ = self.store.watch(self.write(request, report, result));
    }

    fn write(&self, request: &Request, report: &Report, result: &TrialResult) -> io::Result<()> {
        let stands_for_the_trial = self.trial.store(&self.directory, &self.cell, result)?;
        if let Some(session) = &report.session {
            let directory = format!("exec/{session}/");
            for (path, content) in report.logs.iter().filter(|(path, _)| path.starts_with(&directory)) {
                write_copy(&self.trial.0.join("agent").join(&**path), content)?;
            }
        }
        if stands_for_the_trial {
            self.trial.unpack(request, result, &report.agent_name, self.started)?;
        }
        Ok(())
    }
}
