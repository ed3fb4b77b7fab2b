//! Finds the engine, and makes calls to it. None can hang.

use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, anyhow};
use bollard::Docker;
use bollard::errors::Error;
use bollard::models::SystemVersion;
use futures_util::future::try_join;
use tokio::time::{sleep, timeout};

/// A busy engine can take long over a call, so only one that also ignores a ping counts as gone.
const PING_AFTER: Duration = Duration::from_secs(2);
const PING_TIMEOUT: Duration = Duration::from_secs(6);
const CALL_TIMEOUT: Duration = Duration::from_secs(45);
pub const UPLOAD_TIMEOUT: Duration = Duration::from_secs(300);

const DOCKER_SOCKET: &str = "/var/run/docker.sock";
const NO_ENGINE: &str = "start Docker, or Podman's socket (`systemctl --user enable --now podman.socket`), \
                         or point DOCKER_HOST at a unix:// or tcp:// engine";

#[derive(Clone)]
pub struct Client {
    pub docker: Docker,
    /// As `DOCKER_HOST` would give it.
    pub host: String,
    pub product: Product,
}

/// They all speak Docker's API, but do not all do the same with it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Product {
    Docker,
    DockerDesktop,
    Podman,
}

impl Product {
    fn of(version: SystemVersion) -> Self {
        if version.components.iter().flatten().any(|component| component.name == "Podman Engine") {
            return Self::Podman;
        }
        let is_desktop = version.platform.is_some_and(|platform| platform.name.starts_with("Docker Desktop"));
        if is_desktop { Self::DockerDesktop } else { Self::Docker }
    }
}

impl Client {
    pub async fn connect() -> Result<Self> {
        Self::reach().await.map_err(|error| anyhow!("cannot reach the Docker engine ({error:#}); {NO_ENGINE}"))
    }

    async fn reach() -> Result<Self> {
        let host = tokio::task::spawn_blocking(find_host).await??;
        let docker = Docker::connect_with_host(&host)?.with_timeout(UPLOAD_TIMEOUT);
        let unknown = Self { docker, host, product: Product::Docker };
        let introduction = try_join(unknown.docker.clone().negotiate_version(), unknown.docker.version());
        let (docker, version) = unknown.call(introduction).await?;
        Ok(Self { docker, product: Product::of(version), ..unknown })
    }

    pub async fn call<T>(&self, request: impl Future<Output = Result<T, Error>>) -> Result<T> {
        self.call_within(CALL_TIMEOUT, request).await
    }

    pub async fn call_within<T>(&self, limit: Duration, request: impl Future<Output = Result<T, Error>>) -> Result<T> {
        // Boxed, since bollard's futures are large and hundreds of trials hold ours.
        let answer = self.while_alive(timeout(limit, Box::pin(request))).await?;
        let answer = answer.map_err(|_| anyhow!("the Docker engine did not answer within {} s", limit.as_secs()))?;
        Ok(answer?)
    }

    /// Gives up on `work` once the engine stops answering pings.
    pub async fn while_alive<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        let silence = async {
            loop {
                sleep(PING_AFTER).await;
                if !self.answers().await {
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

    pub async fn answers(&self) -> bool {
        matches!(timeout(PING_TIMEOUT, Box::pin(self.docker.ping())).await, Ok(Ok(_)))
    }
}

/// The engine that `DOCKER_HOST` or a Docker context names, or else the first one here that lets this user in.
fn find_host() -> Result<String> {
    let chosen = bollard::context::resolve_host("")?;
    if !chosen.is_empty() {
        return Ok(chosen);
    }
    let usual = format!("/run/user/{}", rustix::process::getuid().as_raw());
    let own = std::env::var("XDG_RUNTIME_DIR").ok().filter(|path| Path::new(path).is_absolute()).unwrap_or(usual);
    let rootless_docker = format!("{own}/docker.sock");
    let rootless_podman = format!("{own}/podman/podman.sock");
    let sockets = [DOCKER_SOCKET, &rootless_docker, &rootless_podman, "/run/podman/podman.sock"];
    let open = sockets.into_iter().find(|socket| UnixStream::connect(socket).is_ok());
    Ok(format!("unix://{}", open.unwrap_or(DOCKER_SOCKET)))
}

/// The HTTP status, if the engine itself refused the call.
pub fn status(error: &anyhow::Error) -> Option<u16> {
    match error.downcast_ref() {
        Some(Error::DockerResponseServerError { status_code, .. }) => Some(*status_code),
        _ => None,
    }
}
