//! Calls to Docker. None can hang.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use bollard::Docker;
use bollard::errors::Error;
use tokio::time::{sleep, timeout};

/// A busy engine can take long over a call, so only one that also ignores a ping counts as gone.
const PING_AFTER: Duration = Duration::from_secs(2);
const PING_TIMEOUT: Duration = Duration::from_secs(6);
const CALL_TIMEOUT: Duration = Duration::from_secs(45);
pub const UPLOAD_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub struct Client {
    pub docker: Docker,
}

impl Client {
    pub async fn connect() -> Result<Self> {
        let reach = async {
            let docker = Docker::connect_with_defaults()?.with_timeout(UPLOAD_TIMEOUT);
            let docker = timeout(PING_TIMEOUT, docker.negotiate_version()).await.context("it does not answer")??;
            anyhow::Ok(Self { docker })
        };
        let remedy = "start Docker, or point DOCKER_HOST at a unix:// or tcp:// one";
        reach.await.map_err(|error| anyhow!("cannot reach the Docker engine ({error:#}); {remedy}"))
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

/// The HTTP status, if the engine itself refused the call.
pub fn status(error: &anyhow::Error) -> Option<u16> {
    match error.downcast_ref() {
        Some(Error::DockerResponseServerError { status_code, .. }) => Some(*status_code),
        _ => None,
    }
}
