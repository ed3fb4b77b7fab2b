//! The volume that all of a process's sandboxes share: the guest and a hosts file.

use anyhow::{Context, Result};
use bollard::models::VolumeCreateRequest;
use bollard::query_parameters::{CreateContainerOptions, UploadToContainerOptions};
use tokio::sync::Mutex;

use super::archive::Archive;
use super::engine::{Engine, status};
use super::{spec, sweep};

const GUEST_BINARY: &[u8] = include_bytes!(env!("PIER_GUEST_BINARY"));

pub struct Base {
    pub volume: String,
    /// Where the engine keeps the volume, once it is filled.
    mountpoint: Mutex<Option<String>>,
}

impl Base {
    pub fn new() -> Self {
        Self { volume: spec::fresh_name("pier-bridge-guest"), mountpoint: Mutex::default() }
    }

    pub async fn mountpoint(&self, engine: &Engine) -> Result<String> {
        let mut mountpoint = self.mountpoint.lock().await;
        match &*mountpoint {
            Some(path) => Ok(path.clone()),
            None => Ok(mountpoint.insert(self.fill(engine).await.context("cannot install the guest")?).clone()),
        }
    }

    /// `docker volume prune` takes the volume whenever no sandbox is up.
    pub async fn forget_if_pruned(&self, engine: &Engine) {
        let mut mountpoint = self.mountpoint.lock().await;
        let inspected = engine.call(engine.docker.inspect_volume(&self.volume)).await;
        if inspected.is_err_and(|error| status(&error) == Some(404)) {
            *mountpoint = None;
        }
    }

    /// The API writes to a volume only through a container. This one is never started.
    async fn fill(&self, engine: &Engine) -> Result<String> {
        engine.keeper.begin();
        let docker = &engine.docker;
        let labels = Some(engine.keeper.labels());
        let volume = VolumeCreateRequest { name: Some(self.volume.clone()), labels, ..Default::default() };
        let volume = engine.call(docker.create_volume(volume)).await?;

        let mut archive = Archive::default();
        archive.file("guest", 0o755, GUEST_BINARY);
        let hosts = format!("127.0.0.1 localhost {}\n::1 localhost\n", spec::HOSTNAME);
        archive.file("hosts", 0o644, hosts.as_bytes());
        archive.directory("inbox", 0o700);
        archive.directory("inbox/workspace", 0o700);

        let name = format!("{}-loader", self.volume);
        let options = CreateContainerOptions { name: Some(name.clone()), ..Default::default() };
        match engine.call(docker.create_container(Some(options), spec::loader(engine))).await {
            // An earlier try got this far.
            Err(error) if status(&error) == Some(409) => {}
            created => drop(created?),
        }
        let options = UploadToContainerOptions { path: spec::BASE.into(), ..Default::default() };
        let body = bollard::body_full(archive.finish());
        let uploaded = engine.call(docker.upload_to_container(&name, Some(options), body)).await;
        uploaded.and(sweep::remove_container(docker, &name).await).map(|()| volume.mountpoint)
    }
}
