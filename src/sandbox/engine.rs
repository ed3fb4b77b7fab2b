//! One Docker engine: its size, its images, and what all sandboxes share in it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use bollard::models::SystemInfoCgroupVersionEnum;
use tokio::sync::{Mutex, Semaphore};

use super::client::Client;
use super::daemon::Daemon;
use super::image::{Image, Images};
use super::plan::Plan;
use super::spec;
use super::tools::Tools;
use super::uploads::{QueuedPackage, Uploads};
use super::volumes::{PackageContent, Volumes};
use crate::contract::{MIB, Request};

pub struct Engine {
    pub(super) daemon: Arc<Daemon>,
    pub(super) uploads: Arc<Uploads>,
    images: Arc<Images>,
    pub version: String,
    pub cpus: u32,
    pub memory_mb: u32,
    /// One permit per MB.
    pub memory: Arc<Semaphore>,
}

impl Engine {
    pub async fn connect(tools: Option<Arc<Tools>>) -> Result<Arc<Self>> {
        let client = Client::connect().await?;
        let info = client.call(client.docker.info()).await?;
        let cpus = info.ncpu.unwrap_or(1) as u32;
        let memory_mb = (info.mem_total.unwrap_or(0) as u64 / MIB) as u32;
        let cgroup_v2 = info.cgroup_version == Some(SystemInfoCgroupVersionEnum::_2);
        let images = Arc::new(Images::new(client.clone()));
        let daemon = Arc::new(Daemon::new(client, cpus, cgroup_v2));
        Ok(Arc::new(Self {
            uploads: Arc::new(Uploads::new(Volumes::new(daemon.clone(), images.clone(), tools))),
            daemon,
            images,
            version: info.server_version.unwrap_or_default(),
            cpus,
            memory_mb,
            memory: Arc::new(Semaphore::new(memory_mb as usize)),
        }))
    }

    /// `None` is the empty image.
    pub async fn image(&self, name: Option<&str>) -> Result<Arc<Image>> {
        self.images.find(name).await
    }

    /// Offers a queued trial's package to the next upload. A repository in place needs none.
    pub fn queue_package(&self, plan: &Plan, request: &Arc<Request>) -> Result<Option<Arc<QueuedPackage>>> {
        if plan.places.in_place {
            return Ok(None);
        }
        let mount_points = spec::package_mount_points(plan, &request.package)?;
        Ok(Some(self.uploads.enqueue(PackageContent { request: request.clone(), mount_points })))
    }

    /// How many of this process's containers the engine lists.
    pub async fn own_containers(&self) -> Result<usize> {
        self.daemon.owner.own_containers().await
    }

    pub async fn close(&self, patience: Duration) {
        self.daemon.close(patience).await;
    }
}

/// Connects at the first need, and again for later lines if that failed.
pub struct LazyEngine {
    tools: Option<Arc<Tools>>,
    connection: Mutex<Connection>,
}

enum Connection {
    NotTried,
    Failed { at: Instant, why: String },
    Open(Arc<Engine>),
}

impl LazyEngine {
    pub fn new(tools: Option<Arc<Tools>>) -> Self {
        Self { tools, connection: Mutex::new(Connection::NotTried) }
    }

    /// A failure also answers everything that was already waiting, so that a batch does not time out line by line.
    pub async fn get(&self, waiting_since: Instant) -> Result<Arc<Engine>, String> {
        let mut connection = self.connection.lock().await;
        match &*connection {
            Connection::Open(engine) => return Ok(engine.clone()),
            Connection::Failed { at, why } if *at > waiting_since => return Err(why.clone()),
            Connection::Failed { .. } | Connection::NotTried => {}
        }
        let connected = Engine::connect(self.tools.clone()).await.map_err(|error| format!("{error:#}"));
        *connection = match &connected {
            Ok(engine) => Connection::Open(engine.clone()),
            Err(why) => Connection::Failed { at: Instant::now(), why: why.clone() },
        };
        connected
    }

    pub async fn close(&self, patience: Duration) {
        if let Connection::Open(engine) = &*self.connection.lock().await {
            engine.close(patience).await;
        }
    }
}
