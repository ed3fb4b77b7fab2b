//! The connection to Docker. No call to it can hang.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use bollard::Docker;
use bollard::errors::Error;
use bollard::models::SystemInfoCgroupVersionEnum;
use tokio::sync::{Mutex, Semaphore};
use tokio::time::{sleep, timeout};
use tokio_util::task::TaskTracker;

use super::delivery::Depot;
use super::image::Image;
use super::sweep::Keeper;
use crate::contract::{MIB, Ref};

/// A busy engine can take long over a call, so only one that also ignores a ping counts as gone.
const PING_AFTER: Duration = Duration::from_secs(2);
const PING_TIMEOUT: Duration = Duration::from_secs(6);
const CALL_TIMEOUT: Duration = Duration::from_secs(45);
pub(super) const UPLOAD_TIMEOUT: Duration = Duration::from_secs(300);

pub struct Engine {
    pub(super) docker: Docker,
    pub(super) image: Image,
    pub(super) depot: Depot,
    pub(super) keeper: Keeper,
    pub(super) cgroup_v2: bool,
    /// Starting more containers at once than this only makes each of them slower.
    pub(super) launches: Semaphore,
    pub(super) removals: Semaphore,
    /// What has to end before the process does.
    pub(super) chores: TaskTracker,
    pub version: String,
    pub cpus: u32,
    pub memory_mb: u32,
    /// One permit per MB.
    pub memory: Arc<Semaphore>,
}

impl Engine {
    pub async fn connect(image: Option<&str>) -> Result<Arc<Self>> {
        let reach = async {
            let docker = Docker::connect_with_defaults()?.with_timeout(UPLOAD_TIMEOUT);
            let docker = timeout(PING_TIMEOUT, docker.negotiate_version()).await.context("it does not answer")??;
            anyhow::Ok(docker)
        };
        let docker = reach.await.map_err(|error| {
            anyhow!("cannot reach the Docker engine ({error:#}); start Docker, or point DOCKER_HOST at a unix:// or tcp:// one")
        })?;
        let (info, image) = tokio::try_join!(call(&docker, docker.info()), Image::resolve(&docker, image))?;
        let cpus = info.ncpu.unwrap_or(1) as u32;
        let memory_mb = (info.mem_total.unwrap_or(0) as u64 / MIB) as u32;
        Ok(Arc::new(Self {
            keeper: Keeper::new(docker.clone()),
            depot: Depot::new(),
            docker,
            image,
            cgroup_v2: info.cgroup_version == Some(SystemInfoCgroupVersionEnum::_2),
            launches: Semaphore::new(2 * cpus as usize + 2),
            removals: Semaphore::new(4 * cpus as usize + 4),
            chores: TaskTracker::new(),
            version: info.server_version.unwrap_or_default(),
            cpus,
            memory_mb,
            memory: Arc::new(Semaphore::new(memory_mb as usize)),
        }))
    }

    pub fn image_id(&self) -> &Ref {
        &self.image.id
    }

    /// How many of this process's containers the engine lists.
    pub async fn own_containers(&self) -> Result<usize> {
        self.keeper.own_containers().await
    }

    pub(super) async fn call<T>(&self, request: impl Future<Output = Result<T, Error>>) -> Result<T> {
        call(&self.docker, request).await
    }

    /// Removes what this process still has in the engine. The janitor takes over whatever does not fit `patience`.
    pub async fn close(&self, patience: Duration) {
        self.chores.close();
        let tidy = async {
            self.chores.wait().await;
            self.keeper.close().await;
        };
        let _ = timeout(patience, tidy).await;
    }
}

pub(super) async fn call<T>(docker: &Docker, request: impl Future<Output = Result<T, Error>>) -> Result<T> {
    call_within(docker, CALL_TIMEOUT, request).await
}

pub(super) async fn call_within<T>(
    docker: &Docker,
    limit: Duration,
    request: impl Future<Output = Result<T, Error>>,
) -> Result<T> {
    // Boxed, since bollard's futures are large and hundreds of trials hold ours.
    let answer = while_alive(docker, timeout(limit, Box::pin(request))).await?;
    Ok(answer.map_err(|_| anyhow!("the Docker engine did not answer within {} s", limit.as_secs()))??)
}

/// Gives up on `work` once the engine stops answering pings.
pub(super) async fn while_alive<T>(docker: &Docker, work: impl Future<Output = T>) -> Result<T> {
    let silence = async {
        loop {
            sleep(PING_AFTER).await;
            if !answers(docker).await {
                return anyhow!("the Docker engine stopped answering");
            }
        }
    };
    tokio::select! {
        biased;
        done = work => Ok(done),
        error = silence => Err(error),
    }
}

pub(super) async fn answers(docker: &Docker) -> bool {
    matches!(timeout(PING_TIMEOUT, Box::pin(docker.ping())).await, Ok(Ok(_)))
}

/// The HTTP status, if the engine itself refused the call.
pub(super) fn status(error: &anyhow::Error) -> Option<u16> {
    match error.downcast_ref() {
        Some(Error::DockerResponseServerError { status_code, .. }) => Some(*status_code),
        _ => None,
    }
}

type Connection = Result<Arc<Engine>, String>;

/// Connects at the first need, and again for later lines if that failed.
pub struct LazyEngine {
    image: Option<String>,
    last_try: Mutex<Option<(Instant, Connection)>>,
}

impl LazyEngine {
    pub fn new(image: Option<String>) -> Self {
        Self { image, last_try: Mutex::default() }
    }

    /// A failure also answers everything that was already waiting, so that a batch does not time out line by line.
    pub async fn get(&self, waiting_since: Instant) -> Connection {
        let mut last_try = self.last_try.lock().await;
        if let Some((ended, result)) = &*last_try
            && (result.is_ok() || *ended > waiting_since)
        {
            return result.clone();
        }
        let result = Engine::connect(self.image.as_deref()).await.map_err(|error| format!("{error:#}"));
        last_try.insert((Instant::now(), result)).1.clone()
    }

    pub async fn close(&self, patience: Duration) {
        if let Some((_, Ok(engine))) = &*self.last_try.lock().await {
            engine.close(patience).await;
        }
    }
}
