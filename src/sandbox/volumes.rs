//! Fills volumes with the guest, the tools and packages.
//!
//! The API writes to a volume only through a container. So a loader, which is never started, takes each upload.

use std::sync::Arc;

use anyhow::{Context, Result};
use bollard::query_parameters::UploadToContainerOptions;
use bytes::Bytes;
use futures_util::{Stream, stream};
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use super::archive::VolumeContent;
use super::client::{UPLOAD_TIMEOUT, status};
use super::container::Container;
use super::daemon::Daemon;
use super::image::Images;
use super::loss::Removal;
use super::spec::BaseVolume;
use super::tools::Tools;
use super::{archive, spec};
use crate::contract::Request;

pub struct Volumes {
    pub daemon: Arc<Daemon>,
    images: Arc<Images>,
    tools: Option<Arc<Tools>>,
    /// The volume that all sandboxes share: the guest, a hosts file and the tools.
    base_name: String,
    /// Set once that volume is filled.
    base_mountpoint: Mutex<Option<String>>,
}

/// What goes into one package's volume.
#[derive(Clone)]
pub struct PackageContent {
    pub request: Arc<Request>,
    /// Directories that the image's own volumes need there.
    pub mount_points: Vec<String>,
}

#[derive(Clone)]
pub struct UploadFailure {
    pub why: String,
    pub removal: Removal,
}

impl Volumes {
    pub fn new(daemon: Arc<Daemon>, images: Arc<Images>, tools: Option<Arc<Tools>>) -> Self {
        let base_name = spec::fresh_name("pier-bridge-guest");
        Self { daemon, images, tools, base_name, base_mountpoint: Mutex::default() }
    }

    pub fn has_tools(&self) -> bool {
        self.tools.is_some()
    }

    /// Fills it if no upload has yet.
    pub async fn base(&self) -> Result<BaseVolume> {
        if self.daemon.client.while_alive(self.base_mountpoint.lock()).await?.is_none() {
            let filled = self.fill(Vec::new(), &CancellationToken::new()).await;
            filled.map_err(|failure| anyhow::Error::msg(failure.why))?;
        }
        let mountpoint = self.base_mountpoint.lock().await.clone().context("the guest's volume is gone")?;
        Ok(BaseVolume { name: self.base_name.clone(), mountpoint })
    }

    /// `docker volume prune` can take the base whenever no sandbox is up.
    pub async fn forget_base_if_pruned(&self) {
        let client = &self.daemon.client;
        let mut mountpoint = self.base_mountpoint.lock().await;
        let inspected = client.call(client.docker.inspect_volume(&self.base_name)).await;
        if inspected.is_err_and(|error| status(&error) == Some(404)) {
            *mountpoint = None;
        }
    }

    /// Returns a new volume for each package, or makes none at all.
    pub async fn fill(
        &self,
        packages: Vec<PackageContent>,
        abort: &CancellationToken,
    ) -> Result<Vec<String>, UploadFailure> {
        self.daemon.owner.begin();
        let names: Vec<_> = packages.iter().map(|_| spec::fresh_name("pier-bridge-package")).collect();
        let loader = Container::named("pier-bridge-loader", self.daemon.clone());
        if let Err(error) = Box::pin(self.load(&loader, packages, &names, abort)).await {
            return Err(UploadFailure { why: format!("{error:#}"), removal: loader.remove(names).await });
        }
        // Nobody waits for this: a volume can only be removed once the loader is, which confirms both.
        self.daemon.tasks.spawn(loader.remove(Vec::new()));
        Ok(names)
    }

    /// For a volume that no container of its own has used.
    pub async fn remove(&self, volume: String) -> Removal {
        Container::named("unused", self.daemon.clone()).remove(vec![volume]).await
    }

    async fn load(
        &self,
        loader: &Container,
        packages: Vec<PackageContent>,
        names: &[String],
        abort: &CancellationToken,
    ) -> Result<()> {
        let mut targets = names.to_vec();
        let named: Vec<_> = names.iter().map(|name| self.directory_in_upload(name)).zip(packages).collect();
        let list =
            |(name, it): (String, PackageContent)| archive::workspace(&name, &it.request.package, &it.mount_points);
        let mut contents: Vec<_> = tokio::task::spawn_blocking(move || named.into_iter().map(list).collect()).await?;

        // The first upload brings the base too, and the others wait for it.
        let base = self.daemon.client.while_alive(self.base_mountpoint.lock()).await?;
        let unfilled_base = base.is_none().then_some(base);
        let mut mountpoint = None;
        if unfilled_base.is_some() {
            mountpoint = Some(self.daemon.create_volume(&self.base_name).await?);
            contents.push(archive::base(&self.directory_in_upload(&self.base_name)));
            targets.push(self.base_name.clone());
        }
        if targets.is_empty() {
            return Ok(());
        }
        let image = self.images.empty().await?;
        loader.create(spec::loader(&self.daemon, &image, &targets)).await?;
        let packages = self.upload_contents(loader, &targets, contents);
        abort
            .run_until_cancelled(packages)
            .await
            .context("the trial ended first")?
            .context("cannot upload the package")?;

        let Some(mut base) = unfilled_base else { return Ok(()) };
        if let Some(tools) = self.tools.clone() {
            let path = format!("/{}", self.base_name);
            self.upload(loader, &path, tools.pieces()).await.context("cannot upload --tools")?;
        }
        *base = mountpoint;
        Ok(())
    }

    /// Docker takes one upload to `/` for all volumes. In Podman an upload reaches only the volume that it is aimed at.
    fn directory_in_upload(&self, volume: &str) -> String {
        if self.daemon.is_podman() { "." } else { volume }.into()
    }

    async fn upload_contents(
        &self,
        loader: &Container,
        volumes: &[String],
        contents: Vec<VolumeContent>,
    ) -> Result<()> {
        if !self.daemon.is_podman() {
            return self.upload(loader, "/", stream::iter(archive::pieces(contents))).await;
        }
        for (volume, content) in volumes.iter().zip(contents) {
            self.upload(loader, &format!("/{volume}"), stream::iter(archive::pieces(vec![content]))).await?;
        }
        Ok(())
    }

    async fn upload(
        &self,
        loader: &Container,
        path: &str,
        tar: impl Stream<Item = Bytes> + Send + 'static,
    ) -> Result<()> {
        let client = &self.daemon.client;
        let options = UploadToContainerOptions { path: path.into(), ..Default::default() };
        let upload = client.docker.upload_to_container(&loader.name, Some(options), bollard::body_stream(tar));
        client.call_within(UPLOAD_TIMEOUT, upload).await
    }
}
