//! Finds the sandbox image, or loads the empty one that is the default. It never pulls.

use anyhow::{Context, Result, anyhow, bail, ensure};
use bollard::Docker;
use bollard::models::ImageInspect;
use bollard::query_parameters::{ImportImageOptions, InspectImageOptions};
use futures_util::TryStreamExt;
use serde_json::json;

use super::archive::Archive;
use super::engine::{call, status};
use crate::contract::Ref;

/// The guest is built for the bridge's own architecture.
const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
/// A tar with no entries.
const EMPTY_LAYER: [u8; 1024] = [0; 1024];

pub struct Image {
    /// What `identity` reports.
    pub id: Ref,
    /// What the engine calls it. An engine with the containerd store names the default image by another digest.
    pub engine_id: String,
    /// The paths that the image declares as `VOLUME`.
    pub volumes: Vec<String>,
}

impl Image {
    pub async fn resolve(docker: &Docker, name: Option<&str>) -> Result<Self> {
        let Some(name) = name else { return Self::empty(docker).await.context("cannot load the default image") };
        let Some(image) = inspect(docker, name).await.with_context(|| format!("--image {name}"))? else {
            bail!("--image {name} is not in the engine, and the bridge never pulls; run `docker pull {name}` first");
        };
        let platform = format!("{}/{}", image.os.unwrap_or_default(), image.architecture.unwrap_or_default());
        ensure!(
            platform == format!("linux/{ARCHITECTURE}"),
            "--image {name} is for {platform}, but this bridge runs linux/{ARCHITECTURE} images"
        );
        let engine_id = image.id.unwrap_or_default();
        let id = Ref::try_from(engine_id.clone()).map_err(|error| anyhow!("the id of --image {name}: {error}"))?;
        let volumes = image.config.and_then(|config| config.volumes).unwrap_or_default();
        Ok(Self { id, engine_id, volumes })
    }

    /// Its configuration holds no clock reading, so its id is the same everywhere.
    async fn empty(docker: &Docker) -> Result<Self> {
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
        let mut image = inspect(docker, &tag).await?;
        if image.is_none() {
            let manifest = json!([{"Config": "config.json", "RepoTags": [tag], "Layers": ["layer.tar"]}]);
            let mut archive = Archive::default();
            archive.file("config.json", 0o644, config.as_bytes());
            archive.file("layer.tar", 0o644, &EMPTY_LAYER);
            archive.file("manifest.json", 0o644, manifest.to_string().as_bytes());
            let load = docker.import_image(ImportImageOptions::default(), bollard::body_full(archive.finish()), None);
            call(docker, load.try_collect::<Vec<_>>()).await?;
            image = inspect(docker, &tag).await?;
        }
        let engine_id = image.and_then(|image| image.id).context("the engine did not keep it")?;
        Ok(Self { id, engine_id, volumes: Vec::new() })
    }
}

async fn inspect(docker: &Docker, name: &str) -> Result<Option<ImageInspect>> {
    match call(docker, docker.inspect_image(name, None::<InspectImageOptions>)).await {
        Err(error) if status(&error) == Some(404) => Ok(None),
        result => result.map(Some),
    }
}
