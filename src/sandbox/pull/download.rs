//! Has the engine pull an image, and waits out a registry's rate limit.

use std::collections::{BTreeMap, HashMap};
use std::io::IsTerminal;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use bollard::auth::DockerCredentials;
use bollard::models::CreateImageInfo;
use bollard::query_parameters::CreateImageOptions;
use futures_util::TryStreamExt;
use indicatif::DecimalBytes;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};

use super::credentials;
use super::reference::Reference;
use crate::sandbox::client::Client;

/// More at once would only make the first trial wait longer.
const AT_ONCE: usize = 3;
/// The engine reports progress several times a second.
const STALLED_AFTER: Duration = Duration::from_secs(600);
/// Docker Hub counts pulls over six hours.
const RATE_LIMIT_PATIENCE: Duration = Duration::from_secs(7 * 3600);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
const TRIES: u32 = 3;

pub struct Downloads {
    client: Client,
    turns: Semaphore,
    under_way: Mutex<BTreeMap<String, Progress>>,
}

#[derive(Default)]
struct Progress {
    is_rate_limited: bool,
    layers: HashMap<String, Layer>,
}

#[derive(Default)]
struct Layer {
    received: u64,
    size: u64,
}

/// Keeps a download in the status line.
struct Shown<'a> {
    downloads: &'a Downloads,
    name: String,
}

#[derive(Debug, PartialEq)]
enum Trouble {
    RateLimit,
    /// Asking again would change nothing.
    Refusal,
    Other,
}

impl Downloads {
    pub fn new(client: Client) -> Self {
        Self { client, turns: Semaphore::new(AT_ONCE), under_way: Mutex::default() }
    }

    /// Dropping the future makes the engine give up.
    pub async fn pull(&self, reference: &Reference) -> Result<()> {
        let shown = Shown { downloads: self, name: reference.to_string() };
        let started = Instant::now();
        let mut pause = Duration::from_secs(1);
        let mut failures = 0;
        let mut has_warned = false;
        loop {
            let Err(error) = self.pull_once(reference, &shown).await else { return Ok(()) };
            let trouble = Trouble::of(&format!("{error:#}"));
            match trouble {
                Trouble::RateLimit if started.elapsed() > RATE_LIMIT_PATIENCE => return Err(error),
                Trouble::RateLimit if has_warned => {}
                Trouble::RateLimit => {
                    log::warn!("{reference}: waiting for the registry's rate limit, for up to 7 hours: {error:#}");
                    has_warned = true;
                }
                Trouble::Other if failures + 1 < TRIES => failures += 1,
                Trouble::Other | Trouble::Refusal => return Err(error),
            }
            shown.update(|progress| progress.is_rate_limited = trouble == Trouble::RateLimit);
            sleep(pause).await;
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }

    async fn pull_once(&self, reference: &Reference, shown: &Shown<'_>) -> Result<()> {
        let _turn = self.turns.acquire().await?;
        shown.update(|progress| *progress = Progress::default());
        let level = if std::io::stderr().is_terminal() { log::Level::Info } else { log::Level::Debug };
        log::log!(level, "pulling {reference}");
        // Each time, since a helper's token can expire during a study.
        match credentials::find(reference.login_server()).await {
            Ok(login) => self.stream(reference, Some(login), shown).await,
            // A public image needs none.
            Err(why) => {
                let pulled = self.stream(reference, None, shown).await;
                pulled.map_err(|error| anyhow!("{error:#} (no `docker login` was used: {why})"))
            }
        }
    }

    async fn stream(&self, reference: &Reference, login: Option<DockerCredentials>, shown: &Shown<'_>) -> Result<()> {
        let options = CreateImageOptions {
            from_image: Some(reference.repository()),
            tag: Some(reference.version.clone()),
            ..Default::default()
        };
        let mut reports = pin!(self.client.docker.create_image(Some(options), None, login));
        loop {
            let report = self.client.call_within(STALLED_AFTER, reports.try_next()).await;
            let Some(report) = report.map_err(|error| anyhow!(engines_words(&error))).context("the engine says")?
            else {
                return Ok(());
            };
            shown.update(|progress| progress.note(report));
        }
    }

    /// For the status line. `None` while nothing is being pulled.
    pub fn status(&self) -> Option<String> {
        let under_way = self.under_way.lock();
        if under_way.is_empty() {
            return None;
        }
        let layers = || under_way.values().flat_map(|progress| progress.layers.values());
        let received = DecimalBytes(layers().map(|layer| layer.received).sum());
        let size = DecimalBytes(layers().map(|layer| layer.size).sum());
        let is_rate_limited = under_way.values().any(|progress| progress.is_rate_limited);
        let state = if is_rate_limited { "rate limited".into() } else { format!("{received} of {size}") };
        Some(format!("pulling {} ({state})", under_way.len()))
    }
}

fn engines_words(error: &anyhow::Error) -> String {
    use bollard::errors::Error::{DockerResponseServerError, DockerStreamError};
    match error.downcast_ref() {
        Some(DockerStreamError { error: words } | DockerResponseServerError { message: words, .. }) => words.clone(),
        _ => format!("{error:#}"),
    }
}

impl Progress {
    fn note(&mut self, report: CreateImageInfo) {
        let Some(layer) = report.id else { return };
        match report.status.as_deref() {
            Some("Downloading") => {
                let detail = report.progress_detail.unwrap_or_default();
                let bytes = |count: Option<i64>| count.unwrap_or(0).max(0) as u64;
                self.layers.insert(layer, Layer { received: bytes(detail.current), size: bytes(detail.total) });
            }
            Some("Download complete") => {
                let layer = self.layers.entry(layer).or_default();
                layer.received = layer.size;
            }
            _ => {}
        }
    }
}

impl Shown<'_> {
    fn update(&self, change: impl FnOnce(&mut Progress)) {
        change(self.downloads.under_way.lock().entry(self.name.clone()).or_default());
    }
}

impl Drop for Shown<'_> {
    fn drop(&mut self) {
        self.downloads.under_way.lock().remove(&self.name);
    }
}

impl Trouble {
    /// An engine passes on a registry's answer only as words.
    fn of(message: &str) -> Self {
        let message = message.to_lowercase();
        let says = |phrases: &[&str]| phrases.iter().any(|phrase| message.contains(phrase));
        if says(&["toomanyrequests", "too many requests", "http 429", "rate limit"]) {
            return Self::RateLimit;
        }
        if says(&["not found", "manifest unknown", "unauthorized", "denied", "no basic auth", "invalid reference"]) {
            return Self::Refusal;
        }
        Self::Other
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_limit_is_told_from_a_refusal_and_from_digits_in_a_name() {
        let table = [
            ("toomanyrequests: Rate exceeded", Trouble::RateLimit),
            ("unexpected status from HEAD request: 429 Too Many Requests", Trouble::RateLimit),
            ("error parsing HTTP 429 response body", Trouble::RateLimit),
            ("manifest for host:4290/a-429:1 not found: manifest unknown", Trouble::Refusal),
            ("pull access denied for a", Trouble::Refusal),
            ("dial tcp 127.0.0.1:429: connect: connection refused", Trouble::Other),
        ];
        for (message, expected) in table {
            assert_eq!(Trouble::of(message), expected, "{message}");
        }
    }
}
