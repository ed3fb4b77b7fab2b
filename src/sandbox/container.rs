//! A container that the engine may have, and its confirmed removal.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use bollard::models::{ContainerCreateBody, MountType};
use bollard::query_parameters::CreateContainerOptions;
use parking_lot::Mutex;
use tokio::time::sleep;

use super::client::status;
use super::daemon::Daemon;
use super::loss::Removal;
use super::{spec, sweep};

const RETRY_PAUSE: Duration = Duration::from_secs(3);

pub struct Container {
    pub name: String,
    daemon: Arc<Daemon>,
    state: Mutex<State>,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Absent,
    /// The engine was asked and has not answered, so the container may still appear.
    Unknown,
    Created,
}

impl Container {
    pub fn named(prefix: &str, daemon: Arc<Daemon>) -> Arc<Self> {
        Arc::new(Self { name: spec::fresh_name(prefix), daemon, state: Mutex::new(State::Absent) })
    }

    /// By the engine's last word.
    pub fn exists(&self) -> bool {
        *self.state.lock() == State::Created
    }

    /// Must not be abandoned halfway: only the answer tells whether there is something to remove.
    pub async fn create(&self, body: ContainerCreateBody) -> Result<()> {
        let client = &self.daemon.client;
        // Docker creates the volumes that are missing, with each mount's labels. Podman would leave those out.
        if self.daemon.is_podman() {
            for volume in volume_names(&body) {
                self.daemon.create_volume(volume).await?;
            }
        }
        let options = CreateContainerOptions { name: Some(self.name.clone()), ..Default::default() };
        let result = client.call(client.docker.create_container(Some(options), body)).await;
        *self.state.lock() = match &result {
            Ok(_) => State::Created,
            Err(error) if status(error).is_some() => State::Absent,
            Err(_) => State::Unknown,
        };
        result.map(drop).context("cannot create the container")
    }

    /// Removes it, and then the volumes. If that is not confirmed, the tries go on for as long as the process lives.
    pub async fn remove(self: Arc<Self>, volumes: Vec<String>) -> Removal {
        let state = *self.state.lock();
        let (why, confirmations_wanted) = match state {
            // A create that was held up can still arrive after the engine has denied that the container exists.
            State::Unknown => ("the Docker engine never said whether it created a container".into(), 20),
            State::Absent | State::Created => match self.remove_once(&volumes).await {
                Ok(()) => return Removal::Confirmed,
                Err(error) => (format!("{error:#}"), 1),
            },
        };
        tokio::spawn(async move {
            for _ in 0..confirmations_wanted {
                sleep(RETRY_PAUSE).await;
                while self.remove_once(&volumes).await.is_err() {
                    sleep(RETRY_PAUSE).await;
                }
            }
        });
        Removal::Unconfirmed(why)
    }

    async fn remove_once(&self, volumes: &[String]) -> Result<()> {
        let client = &self.daemon.client;
        let state = *self.state.lock();
        if state != State::Absent {
            let _turn = client.while_alive(self.daemon.removals.acquire()).await?;
            sweep::remove_container(client, &self.name).await?;
        }
        if state == State::Created {
            *self.state.lock() = State::Absent;
        }
        for volume in volumes {
            sweep::remove_volume(client, volume).await?;
        }
        Ok(())
    }
}

fn volume_names(body: &ContainerCreateBody) -> Vec<&str> {
    let mounts = body.host_config.iter().flat_map(|config| config.mounts.iter().flatten());
    mounts.filter(|mount| mount.typ == Some(MountType::VOLUME)).filter_map(|mount| mount.source.as_deref()).collect()
}
