//! A container that the engine may have, and its confirmed removal.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bollard::models::ContainerCreateBody;
use bollard::query_parameters::CreateContainerOptions;
use tokio::time::sleep;

use super::engine::{Engine, status, while_alive};
use super::{spec, sweep};

#[derive(Clone)]
pub struct Container {
    pub name: String,
    state: State,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Absent,
    /// The engine was asked and did not answer, so the container may still appear.
    Unknown,
    Created,
}

/// Like `Container::remove`, for a volume that no container of its own has used.
pub async fn remove_volume(engine: &Arc<Engine>, volume: String) -> Result<(), String> {
    Container { name: String::new(), state: State::Absent }.remove(engine, vec![volume]).await
}

impl Container {
    pub fn named(prefix: &str) -> Self {
        Self { name: spec::fresh_name(prefix), state: State::Absent }
    }

    /// Must not be abandoned halfway: only the answer tells whether there is something to remove.
    pub async fn create(&mut self, engine: &Engine, body: ContainerCreateBody) -> Result<()> {
        let options = CreateContainerOptions { name: Some(self.name.clone()), ..Default::default() };
        let result = engine.call(engine.docker.create_container(Some(options), body)).await;
        self.state = match &result {
            Ok(_) => State::Created,
            Err(error) if status(error).is_some() => State::Absent,
            Err(_) => State::Unknown,
        };
        result.map(drop).context("cannot create the container")
    }

    /// `Ok` once the engine has confirmed that the container and the volumes are gone. Otherwise the tries go on in
    /// the background, for as long as the process lives.
    pub async fn remove(self, engine: &Arc<Engine>, volumes: Vec<String>) -> Result<(), String> {
        let removal = async {
            if self.state == State::Unknown {
                bail!("the Docker engine never said whether it created a container");
            }
            self.remove_once(engine, &volumes).await
        };
        let Err(error) = removal.await else { return Ok(()) };
        // A create that was held up can still arrive after the engine has denied that the container exists.
        let mut confirmations_wanted = if self.state == State::Unknown { 20 } else { 1 };
        let engine = engine.clone();
        tokio::spawn(async move {
            while confirmations_wanted > 0 {
                sleep(Duration::from_secs(3)).await;
                confirmations_wanted -= u32::from(self.remove_once(&engine, &volumes).await.is_ok());
            }
        });
        Err(format!("{error:#}"))
    }

    async fn remove_once(&self, engine: &Engine, volumes: &[String]) -> Result<()> {
        if self.state != State::Absent {
            let _turn = while_alive(&engine.docker, engine.removals.acquire()).await?;
            sweep::remove_container(&engine.docker, &self.name).await?;
        }
        for volume in volumes {
            sweep::remove_volume(&engine.docker, volume).await?;
        }
        Ok(())
    }
}
