//! One Docker engine: its size, its images, and what all sandboxes share in it.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::Result;
use bollard::models::SystemInfoCgroupVersionEnum;
use tokio::sync::Mutex;

use super::client::Client;
use super::daemon::Daemon;
use super::image::{Image, Images};
use super::plan::Plan;
use super::pull::{Loan, Loans, Located, Pins};
use super::spec;
use super::tools::Tools;
use super::uploads::{QueuedPackage, Uploads};
use super::volumes::{PackageContent, Volumes};
use crate::contract::{MIB, Request};

pub struct Engine {
    pub(super) daemon: Arc<Daemon>,
    pub(super) uploads: Arc<Uploads>,
    images: Arc<Images>,
    loans: Arc<Loans>,
    pub version: String,
    pub cpus: u32,
    pub memory_mb: u32,
}

impl Engine {
    /// Without `pins` it never pulls.
    pub async fn connect(tools: Option<Arc<Tools>>, pins: Option<Arc<Pins>>) -> Result<Arc<Self>> {
        let client = Client::connect().await?;
        let info = client.call(client.docker.info()).await?;
        let cpus = info.ncpu.unwrap_or(1) as u32;
        let memory_mb = (info.mem_total.unwrap_or(0) as u64 / MIB) as u32;
        let cgroup_v2 = info.cgroup_version == Some(SystemInfoCgroupVersionEnum::_2);
        let images = Arc::new(Images::new(client.clone()));
        let daemon = Arc::new(Daemon::new(client, cpus, cgroup_v2));
        Ok(Arc::new(Self {
            loans: Loans::new(daemon.clone(), images.clone(), pins),
            uploads: Arc::new(Uploads::new(Volumes::new(daemon.clone(), images.clone(), tools))),
            daemon,
            images,
            version: info.server_version.unwrap_or_default(),
            cpus,
            memory_mb,
        }))
    }

    /// `None` is the empty image.
    pub async fn locate(&self, name: Option<&str>) -> Result<Located> {
        match name {
            Some(name) => self.loans.locate(name).await,
            None => self.images.empty().await.map(Located::Present),
        }
    }

    /// For a command that needs one image from its start to its end.
    pub async fn image(&self, name: Option<&str>) -> Result<Arc<Image>> {
        match self.locate(name).await? {
            Located::Present(image) => Ok(image),
            Located::ToBorrow(name) => self.loans.borrow_for_the_run(&name).await,
        }
    }

    pub fn borrow(&self, name: &str) -> Loan {
        self.loans.borrow(name)
    }

    /// The id and working directory that a `Loan` of this name will have, if an earlier one tells.
    pub fn outline(&self, name: &str) -> Option<Arc<Image>> {
        self.loans.outline(name)
    }

    pub fn pull_status(&self) -> Option<String> {
        self.loans.downloads.status()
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

    /// The janitor takes over whatever does not fit `patience`.
    pub async fn close(&self, patience: Duration) {
        let tidy = async {
            self.loans.close().await;
            self.daemon.close(patience).await;
            self.loans.remove_leftovers().await;
        };
        let _ = tokio::time::timeout(patience, tidy).await;
    }
}

/// Connects at the first need, and again for later lines if that failed.
pub struct LazyEngine {
    tools: Option<Arc<Tools>>,
    pins: Option<Arc<Pins>>,
    engine: OnceLock<Arc<Engine>>,
    /// Its lock is the turn to connect.
    last_failure: Mutex<Option<Failure>>,
}

struct Failure {
    at: Instant,
    why: String,
}

impl LazyEngine {
    pub fn new(tools: Option<Arc<Tools>>, pins: Option<Arc<Pins>>) -> Self {
        Self { tools, pins, engine: OnceLock::new(), last_failure: Mutex::new(None) }
    }

    pub fn connected(&self) -> Option<&Arc<Engine>> {
        self.engine.get()
    }

    /// A failure also answers everything that was already waiting, so that a batch does not time out line by line.
    pub async fn get(&self, waiting_since: Instant) -> Result<Arc<Engine>, String> {
        let mut last_failure = self.last_failure.lock().await;
        if let Some(engine) = self.connected() {
            return Ok(engine.clone());
        }
        if let Some(failure) = last_failure.as_ref().filter(|failure| failure.at > waiting_since) {
            return Err(failure.why.clone());
        }
        match Engine::connect(self.tools.clone(), self.pins.clone()).await {
            Ok(engine) => Ok(self.engine.get_or_init(|| engine).clone()),
            Err(error) => {
                let why = format!("{error:#}");
                *last_failure = Some(Failure { at: Instant::now(), why: why.clone() });
                Err(why)
            }
        }
    }

    pub async fn close(&self, patience: Duration) {
        if let Some(engine) = self.connected() {
            engine.close(patience).await;
        }
    }
}
