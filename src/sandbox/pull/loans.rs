//! Finds an image by name, and keeps a pulled one in the engine while any trial has a loan of it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bollard::query_parameters::ListImagesOptions;
use parking_lot::Mutex;
use tokio::sync::{SetOnce, watch};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::claims::{Claim, Claims};
use super::download::Downloads;
use super::pins::{self, Pins};
use super::reference::{Reference, is_id};
use crate::sandbox::daemon::Daemon;
use crate::sandbox::image::{Image, Images};

/// A caller may send an image's next trial only once it has read the last one's result.
const LINGER: Duration = Duration::from_secs(5);
/// The engine takes a moment to notice that a pull was given up, and may finish it meanwhile.
const ABORT_TIME: Duration = Duration::from_millis(300);

#[derive(Clone)]
pub enum Located {
    /// It stays for the whole run.
    Present(Arc<Image>),
    /// A trial needs a `Loan` of this name. Only under `--pull`.
    ToBorrow(String),
}

pub struct Loans {
    daemon: Arc<Daemon>,
    images: Arc<Images>,
    claims: Claims,
    pub downloads: Downloads,
    /// Set under `--pull`.
    pins: Option<Arc<Pins>>,
    /// Each name is located once, so a tag that moves during a run changes nothing.
    located: tokio::sync::Mutex<HashMap<String, Located>>,
    lent: Mutex<HashMap<String, Lent>>,
    /// How many images are on their way out.
    leaving: watch::Sender<usize>,
}

struct Lent {
    stay: Arc<Stay>,
    borrowers: usize,
    last_returned: Instant,
}

/// One image's time in the engine.
#[derive(Default)]
struct Stay {
    image: SetOnce<Result<Arc<Image>, String>>,
    over: CancellationToken,
}

pub struct Loan {
    loans: Arc<Loans>,
    name: String,
    stay: Arc<Stay>,
}

impl Loans {
    pub fn new(daemon: Arc<Daemon>, images: Arc<Images>, pins: Option<Arc<Pins>>) -> Arc<Self> {
        Arc::new(Self {
            claims: Claims::new(daemon.client.clone(), daemon.owner.labels()),
            downloads: Downloads::new(daemon.client.clone()),
            daemon,
            images,
            pins,
            located: Default::default(),
            lent: Mutex::default(),
            leaving: watch::Sender::new(0),
        })
    }

    /// Never pulls.
    pub async fn locate(self: &Arc<Self>, name: &str) -> Result<Located> {
        let mut known = self.located.lock().await;
        if let Some(located) = known.get(name) {
            return Ok(located.clone());
        }
        let reference = Reference::parse(name);
        let spelled_out = reference.to_string();
        let (is_temporary, image) = tokio::try_join!(self.claims.is_temporary(&spelled_out), self.images.named(name))?;
        let located = match (image, &self.pins) {
            (Some(image), pins) if !is_temporary => {
                if let Some(pins) = pins {
                    pins.add(&reference, &image).await;
                }
                Located::Present(Arc::new(image))
            }
            (None, _) if is_id(name) => bail!("the image {name} is not in the engine, and an id cannot be pulled"),
            (_, Some(_)) => Located::ToBorrow(spelled_out),
            (Some(_), None) => Located::Present(self.borrow_for_the_run(&spelled_out).await?),
            (None, None) => bail!(missing(name)),
        };
        known.insert(name.into(), located.clone());
        Ok(located)
    }

    /// What the name stood for earlier, and so will again.
    pub fn outline(&self, name: &str) -> Option<Arc<Image>> {
        Some(Arc::new(self.pins.as_ref()?.get(&Reference::parse(name))?.into_outline()))
    }

    /// Starts the pull, if one is needed.
    pub fn borrow(self: &Arc<Self>, name: &str) -> Loan {
        let mut lent = self.lent.lock();
        let lent = lent.entry(name.into()).or_insert_with(|| {
            let stay = Arc::new(Stay::default());
            tokio::spawn(self.clone().keep(Reference::parse(name), stay.clone()));
            Lent { stay, borrowers: 0, last_returned: Instant::now() }
        });
        lent.borrowers += 1;
        Loan { loans: self.clone(), name: name.into(), stay: lent.stay.clone() }
    }

    pub async fn borrow_for_the_run(self: &Arc<Self>, name: &str) -> Result<Arc<Image>> {
        let loan = self.borrow(name);
        let image = loan.image().await.map_err(anyhow::Error::msg)?;
        // One borrower more, who never gives it back.
        self.lent.lock().entry(name.into()).and_modify(|lent| lent.borrowers += 1);
        Ok(image)
    }

    /// Ends every loan.
    pub async fn close(&self) {
        // An image cannot go before its containers.
        self.daemon.tasks.close();
        self.daemon.tasks.wait().await;
        if self.pins.is_some() {
            // Its sweep takes the claims of dead bridges away, even if this one has created nothing.
            self.daemon.owner.begin();
        }
        self.end_stays(|_| true);
        self.all_left().await;
    }

    /// Under `--pull`, also removes what a crash has left.
    pub async fn remove_leftovers(&self) {
        if self.pins.is_some() {
            self.remove_unused().await;
        }
    }

    /// The task behind a `Stay`. It is never aborted, so no claim is forgotten.
    async fn keep(self: Arc<Self>, reference: Reference, stay: Arc<Stay>) {
        let mut claim = None;
        let image = self.fetch_as_pinned(&reference, &stay, &mut claim).await;
        let _ = stay.image.set(image.map(Arc::new).map_err(|error| format!("{error:#}")));
        stay.over.cancelled().await;
        self.release(claim).await;
        self.leaving.send_modify(|count| *count -= 1);
    }

    async fn fetch_as_pinned(&self, reference: &Reference, stay: &Stay, claim: &mut Option<Claim>) -> Result<Image> {
        let image = self.fetch(reference, stay, claim).await?;
        let Some(pins) = &self.pins else { return Ok(image) };
        pins.add(reference, &image).await;
        let Some(pin) = pins.get(reference).filter(|pin| pin.id != image.id) else { return Ok(image) };

        let moved = format!("{reference} has moved from {} to {}", pin.id, image.id);
        let remedy = format!("to take the new one, use a new --output-dir or remove its line from {}", pins::FILE_NAME);
        let lost = format!("{moved}, and the first is not to be had; {remedy}");
        let by_digest = Reference::parse(pin.by_digest.as_ref().context(lost.clone())?);
        self.release(claim.take()).await;
        let first = self.fetch(&by_digest, stay, claim).await.context(lost.clone())?;
        ensure!(first.id == pin.id, lost);
        log::warn!("{moved}, so trials go on with the first; {remedy}");
        Ok(first)
    }

    async fn fetch(&self, reference: &Reference, stay: &Stay, claim: &mut Option<Claim>) -> Result<Image> {
        ensure!(!stay.over.is_cancelled(), "no trial needs it any more");
        let name = reference.to_string();
        self.daemon.owner.begin();
        *claim = Some(self.claims.start_using(&name).await?);
        if let Some(image) = self.images.named(&name).await? {
            return Ok(image);
        }
        ensure!(self.pins.is_some(), missing(&name));
        self.pull(reference, stay).await.with_context(|| format!("cannot pull {name}"))?;
        self.images.named(&name).await?.with_context(|| format!("{name} was pulled, but is not in the engine"))
    }

    async fn pull(&self, reference: &Reference, stay: &Stay) -> Result<()> {
        let name = reference.to_string();
        // What no trial needs leaves the disk first.
        self.end_stays(|lent| lent.borrowers == 0);
        stay.over.run_until_cancelled(self.all_left()).await;

        let untagged = self.untagged_images().await?;
        let pulling = self.claims.start_pulling(&name).await?;
        let pulled = stay.over.run_until_cancelled(self.downloads.pull(reference)).await;
        if pulled.is_none() {
            sleep(ABORT_TIME).await;
        }
        self.claims.mark_pulled(&name, &untagged).await?;
        self.claims.withdraw(&pulling).await?;
        pulled.context("no trial needs it any more")?
    }

    /// A pull can give one of these its only tag, and removing that tag would take the user's image along.
    async fn untagged_images(&self) -> Result<Vec<String>> {
        let client = &self.daemon.client;
        let images = client.call(client.docker.list_images(None::<ListImagesOptions>)).await?;
        let untagged = images.into_iter().filter(|image| image.repo_tags.iter().all(|tag| tag == "<none>:<none>"));
        Ok(untagged.map(|image| image.id).collect())
    }

    async fn release(&self, claim: Option<Claim>) {
        let Some(claim) = claim else { return };
        match self.claims.withdraw(&claim).await {
            Ok(()) => self.remove_unused().await,
            Err(error) => log::warn!("a pulled image stays until the run ends: {error:#}"),
        }
    }

    async fn remove_unused(&self) {
        if let Err(error) = self.claims.remove_unused().await {
            log::warn!("a pulled image stays for now: {error:#}");
        }
    }

    fn end_stays(&self, is_due: impl Fn(&Lent) -> bool) {
        for (_, lent) in self.lent.lock().extract_if(|_, lent| is_due(lent)) {
            self.leaving.send_modify(|count| *count += 1);
            lent.stay.over.cancel();
        }
    }

    async fn all_left(&self) {
        let _ = self.leaving.subscribe().wait_for(|count| *count == 0).await;
    }
}

impl Loan {
    pub async fn image(&self) -> Result<Arc<Image>, String> {
        self.stay.image.wait().await.clone()
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if let Some(lent) = self.loans.lent.lock().get_mut(&self.name) {
            lent.borrowers -= 1;
            lent.last_returned = Instant::now();
        }
        // A pull that has failed or is under way ends at once, so that a cell which is sent again gets a new try.
        self.loans.end_stays(|lent| lent.borrowers == 0 && !matches!(lent.stay.image.get(), Some(Ok(_))));
        let loans = self.loans.clone();
        tokio::spawn(async move {
            sleep(LINGER).await;
            loans.end_stays(|lent| lent.borrowers == 0 && lent.last_returned.elapsed() >= LINGER);
        });
    }
}

fn missing(name: &str) -> String {
    let remedy = format!("run `docker pull {name}`, or pass --pull");
    format!("the image {name} (--image or environment.image) is not in the engine; {remedy}")
}
