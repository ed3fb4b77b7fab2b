//! What bridges tell each other about pulled images, and the removal that follows from it.
//!
//! A claim is an empty volume with labels, since a pulled image cannot be given any. So it lives in the engine beside
//! its image, outlasts a crash, and is seen by every bridge.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use anyhow::{Context, Result};
use bollard::models::VolumeCreateRequest;
use bollard::query_parameters::{InspectImageOptions, ListVolumesOptions, RemoveImageOptions, RemoveVolumeOptions};
use tokio::time::{Instant, sleep};

use crate::sandbox::client::{Client, status};

const IMAGE_LABEL: &str = "pier-bridge.image";
const KIND_LABEL: &str = "pier-bridge.claim";
const ID_LABEL: &str = "pier-bridge.image-id";
/// Deleting gigabytes of small files is slow.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(300);

/// A bridge's trials need the image.
const USES: &str = "uses";
/// A bridge is pulling it.
const PULLING: &str = "pulling";
/// A bridge has pulled it. Only this kind has no owner, and so is not swept when that bridge ends.
const PULLED: &str = "pulled";
/// A bridge is about to remove it.
const REMOVING: &str = "removing";

pub struct Claims {
    client: Client,
    owner_labels: HashMap<String, String>,
}

pub struct Claim {
    volume: String,
    labels: HashMap<String, String>,
}

impl Claim {
    fn label(&self, name: &str) -> &str {
        self.labels.get(name).map_or("", String::as_str)
    }

    fn is(&self, kind: &str) -> bool {
        self.label(KIND_LABEL) == kind
    }
}

impl Claims {
    pub fn new(client: Client, owner_labels: HashMap<String, String>) -> Self {
        Self { client, owner_labels }
    }

    /// Whether some bridge will want to remove the image.
    pub async fn is_temporary(&self, image: &str) -> Result<bool> {
        Ok(self.on(image).await?.iter().any(|claim| claim.is(PULLED) || claim.is(PULLING)))
    }

    /// Once this returns, no bridge removes the image until the claim is withdrawn.
    ///
    /// A user claims and then looks for removers, and a remover does the opposite, so one of them sees the other.
    pub async fn start_using(&self, image: &str) -> Result<Claim> {
        let claim = self.add(USES, image, self.owner_labels.clone()).await?;
        let started = Instant::now();
        while self.on(image).await?.iter().any(|claim| claim.is(REMOVING)) && started.elapsed() < REMOVAL_TIMEOUT {
            sleep(Duration::from_millis(100)).await;
        }
        Ok(claim)
    }

    pub async fn start_pulling(&self, image: &str) -> Result<Claim> {
        self.add(PULLING, image, self.owner_labels.clone()).await
    }

    /// Marks what a pull has left under the name, if anything, for removal. `spared` are ids that stay all the same.
    pub async fn mark_pulled(&self, image: &str, spared: &[String]) -> Result<()> {
        let Some(id) = self.id_of(image).await?.filter(|id| !spared.contains(id)) else { return Ok(()) };
        self.add(PULLED, image, HashMap::from([(ID_LABEL.to_owned(), id)])).await.map(drop)
    }

    pub async fn withdraw(&self, claim: &Claim) -> Result<()> {
        match self.client.call(self.client.docker.remove_volume(&claim.volume, None::<RemoveVolumeOptions>)).await {
            Err(error) if status(&error) == Some(404) => Ok(()),
            removed => removed,
        }
    }

    /// Removes each pulled image that no bridge uses, whichever bridge pulled it.
    pub async fn remove_unused(&self) -> Result<()> {
        let claims = self.list(IMAGE_LABEL.into()).await?;
        let images = |kind| -> BTreeSet<_> {
            claims.iter().filter(|claim| claim.is(kind)).map(|claim| claim.label(IMAGE_LABEL)).collect()
        };
        let mut all = Ok(());
        for image in images(PULLED).difference(&images(USES)) {
            let removing = self.add(REMOVING, image, self.owner_labels.clone()).await?;
            let removed = self.remove_unless_used(image).await.with_context(|| format!("cannot remove {image}"));
            self.withdraw(&removing).await?;
            all = all.and(removed);
        }
        all
    }

    /// For the janitor, before it sweeps: the images that its bridge was pulling.
    pub async fn interrupted_pulls(&self) -> Vec<String> {
        let pulls = self.list(format!("{KIND_LABEL}={PULLING}")).await.unwrap_or_default();
        let is_own = |claim: &&Claim| self.owner_labels.iter().all(|(name, value)| claim.label(name) == value);
        pulls.iter().filter(is_own).map(|claim| claim.label(IMAGE_LABEL).to_owned()).collect()
    }

    /// For the janitor, after a sweep. The engine may have finished a pull that the bridge never heard the end of.
    pub async fn remove_after_crash(&self, interrupted_pulls: &[String]) -> Result<()> {
        for image in interrupted_pulls {
            let _ = self.mark_pulled(image, &[]).await;
        }
        self.remove_unused().await
    }

    async fn remove_unless_used(&self, image: &str) -> Result<()> {
        let claims = self.on(image).await?;
        if claims.iter().any(|claim| claim.is(USES)) {
            return Ok(());
        }
        let marks: Vec<_> = claims.iter().filter(|claim| claim.is(PULLED)).collect();
        // Somebody may have given the name to an image of their own.
        let id = self.id_of(image).await?;
        if marks.iter().any(|mark| id.as_deref() == Some(mark.label(ID_LABEL))) {
            // By name and without force, so that other tags stay, and so does an image that has a container.
            let options = RemoveImageOptions { force: false, noprune: true, ..Default::default() };
            let removal = self.client.docker.remove_image(image, Some(options), None);
            match self.client.call_within(REMOVAL_TIMEOUT, removal).await {
                Err(error) if status(&error) == Some(409) => return Ok(()),
                Err(error) if status(&error) != Some(404) => return Err(error),
                _ => log::debug!("removed {image}"),
            }
        }
        for mark in marks {
            self.withdraw(mark).await?;
        }
        Ok(())
    }

    async fn id_of(&self, image: &str) -> Result<Option<String>> {
        match self.client.call(self.client.docker.inspect_image(image, None::<InspectImageOptions>)).await {
            Err(error) if status(&error) == Some(404) => Ok(None),
            inspected => Ok(inspected?.id),
        }
    }

    async fn add(&self, kind: &str, image: &str, mut labels: HashMap<String, String>) -> Result<Claim> {
        labels.insert(KIND_LABEL.into(), kind.into());
        labels.insert(IMAGE_LABEL.into(), image.into());
        let volume = format!("pier-bridge-{kind}-{:032x}", fastrand::u128(..));
        let request =
            VolumeCreateRequest { name: Some(volume.clone()), labels: Some(labels.clone()), ..Default::default() };
        self.client.call(self.client.docker.create_volume(request)).await.context("cannot create a volume")?;
        Ok(Claim { volume, labels })
    }

    async fn on(&self, image: &str) -> Result<Vec<Claim>> {
        self.list(format!("{IMAGE_LABEL}={image}")).await
    }

    async fn list(&self, label: String) -> Result<Vec<Claim>> {
        let options = ListVolumesOptions { filters: Some(HashMap::from([("label".to_owned(), vec![label])])) };
        let volumes = self.client.call(self.client.docker.list_volumes(Some(options))).await?.volumes;
        Ok(volumes.into_iter().flatten().map(|volume| Claim { volume: volume.name, labels: volume.labels }).collect())
    }
}
