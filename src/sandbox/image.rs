//! Finds a trial's image, or loads the empty one that is the default.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use bollard::models::ImageInspect;
use bollard::query_parameters::{ImportImageOptions, InspectImageOptions};
use futures_util::TryStreamExt;
use serde_json::json;
use tokio::sync::OnceCell;

use super::archive::Archive;
use super::client::{Client, status};
use crate::contract::Ref;

/// The guest is built for the bridge's own architecture.
const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
/// A tar with no entries.
const EMPTY_LAYER: [u8; 1024] = [0; 1024];

pub struct Image {
    /// What `identity` reports.
    pub id: Ref,
    /// What the engine calls it. An engine with the containerd store names the default image by another digest.
    pub(super) engine_id: String,
    /// `repository@digest`, for each registry that it has been in.
    pub(super) names_by_digest: Vec<String>,
    /// The paths that it declares as `VOLUME`.
    pub(super) volumes: BTreeSet<String>,
    pub workdir: String,
    pub user: String,
}

pub struct Images {
    client: Client,
    empty: OnceCell<Arc<Image>>,
}

impl Images {
    pub fn new(client: Client) -> Self {
        Self { client, empty: OnceCell::new() }
    }

    pub async fn empty(&self) -> Result<Arc<Image>> {
        let image = self.empty.get_or_try_init(async || self.find_empty().await.map(Arc::new)).await;
        image.cloned().context("cannot load the default image")
    }

    /// `None` if the engine does not have it.
    pub async fn named(&self, name: &str) -> Result<Option<Image>> {
        let Some(image) = self.inspect(name).await.with_context(|| format!("the image {name}"))? else {
            return Ok(None);
        };
        let platform = format!("{}/{}", image.os.unwrap_or_default(), image.architecture.unwrap_or_default());
        ensure!(
            platform == format!("linux/{ARCHITECTURE}"),
            "the image {name} is for {platform}, but this bridge runs linux/{ARCHITECTURE} images"
        );
        let engine_id = image.id.unwrap_or_default();
        let config = image.config.unwrap_or_default();
        Ok(Some(Image {
            id: Ref::try_from(engine_id.clone()).map_err(|error| anyhow!("the id of the image {name}: {error}"))?,
            engine_id,
            names_by_digest: image.repo_digests.unwrap_or_default(),
            volumes: config.volumes.iter().flatten().map(|path| clean(path)).collect(),
            workdir: clean(&config.working_dir.unwrap_or_default()),
            user: config.user.filter(|user| !user.is_empty()).unwrap_or("0".into()),
        }))
    }

    /// Its configuration holds no clock reading, so its id is the same everywhere.
    async fn find_empty(&self) -> Result<Image> {
        let config = json!({
            "architecture": ARCHITECTURE,
            "os": "linux",
            "created": "2027-01-01T00:00:00Z",
            "config": {},
            "rootfs": {"type": "layers", "diff_ids": [Ref::of(EMPTY_LAYER)]},
        })
        .to_string();
        let id = Ref::of(&config);
        let tag = format!("pier-bridge-empty:{}", &id.hex()[..12]);
        let mut image = self.inspect(&tag).await?;
        if image.is_none() {
            self.load_empty(&config, &tag).await?;
            image = self.inspect(&tag).await?;
        }
        let engine_id = image.and_then(|image| image.id).context("the engine did not keep it")?;
        Ok(Image {
            id,
            engine_id,
            names_by_digest: Vec::new(),
            volumes: BTreeSet::new(),
            workdir: "/".into(),
            user: "0".into(),
        })
    }

    async fn load_empty(&self, config: &str, tag: &str) -> Result<()> {
        let manifest = json!([{"Config": "config.json", "RepoTags": [tag], "Layers": ["layer.tar"]}]);
        let mut archive = Archive::default();
        archive.file("config.json", 0o644, config.as_bytes());
        archive.file("layer.tar", 0o644, &EMPTY_LAYER);
        archive.file("manifest.json", 0o644, manifest.to_string().as_bytes());
        let body = bollard::body_full(archive.finish());
        let progress = self.client.docker.import_image(ImportImageOptions::default(), body, None);
        self.client.call(progress.try_collect::<Vec<_>>()).await?;
        Ok(())
    }

    async fn inspect(&self, name: &str) -> Result<Option<ImageInspect>> {
        match self.client.call(self.client.docker.inspect_image(name, None::<InspectImageOptions>)).await {
            Err(error) if status(&error) == Some(404) => Ok(None),
            result => result.map(Some),
        }
    }
}

/// As the engine cleans a path of an image's configuration.
fn clean(path: &str) -> String {
    let segments: Vec<_> = path.split('/').filter(|segment| !matches!(*segment, "" | ".")).collect();
    format!("/{}", segments.join("/"))
}
