//! The task that owns a container. It outlives its trial if it must, so that no path skips the removal.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use bollard::container::AttachContainerResults;
use bollard::query_parameters::{AttachContainerOptions, EventsOptions, WaitContainerOptions};
use futures_util::StreamExt;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::container::Container;
use super::engine::{Engine, status, while_alive};
use super::link::{Ending, Link, Outbox};
use super::{Loss, Parcel, spec};
use crate::clock::Clock;
use crate::contract::Request;

pub struct Life {
    pub engine: Arc<Engine>,
    pub request: Arc<Request>,
    pub clock: Arc<Clock>,
    pub link: Arc<Link>,
    pub released: CancellationToken,
}

impl Life {
    /// Returns how the removal went.
    pub async fn run(self, parcel: Arc<Parcel>, outbox: Outbox) -> Result<(), String> {
        let volume = match parcel.deliver(&self.released).await {
            Ok(volume) => volume,
            Err(failure) => {
                self.link.lose(Loss::NeverStarted(failure.why));
                return failure.removal;
            }
        };
        let mut container = Container::named("assay-pier");
        let loss = match Box::pin(self.launch(&mut container, &volume)).await {
            Ok(attached) => {
                log::debug!("{}: container {} started", self.request.cell, container.name);
                self.released.run_until_cancelled(self.accompany(&container.name, attached, outbox)).await
            }
            Err(error) => Some(Loss::NeverStarted(format!("{error:#}"))),
        };
        if loss.is_none() && self.link.is_idle() {
            // The stream has just been closed, so the guest is exiting, which costs the engine less than a kill.
            let options = WaitContainerOptions { condition: "removed".into() };
            let mut removed = pin!(self.engine.docker.wait_container(&container.name, Some(options)));
            let _ = timeout(Duration::from_secs(1), removed.next()).await;
        }
        self.link.lose(loss.unwrap_or_else(|| Loss::Broken("the sandbox was removed".into())));
        container.remove(&self.engine, vec![volume]).await
    }

    async fn launch(&self, container: &mut Container, volume: &str) -> Result<AttachContainerResults> {
        let (engine, docker) = (&self.engine, &self.engine.docker);
        let _turn = self.unless_released(while_alive(docker, engine.launches.acquire())).await?;
        let mut created = self.create(container, volume).await;
        if created.as_ref().is_err_and(|error| status(error).is_some()) {
            engine.depot.restore_base(engine).await;
            created = self.create(container, volume).await;
        }
        created?;
        let options =
            AttachContainerOptions { stream: true, stdin: true, stdout: true, stderr: true, ..Default::default() };
        let attached =
            self.unless_released(engine.call(docker.attach_container(&container.name, Some(options)))).await?;
        engine.call(docker.start_container(&container.name, None)).await.context("cannot start the container")?;
        Ok(attached)
    }

    async fn create(&self, container: &mut Container, volume: &str) -> Result<()> {
        let base = self.engine.depot.base_mountpoint().await.context("the guest's volume is gone")?;
        container.create(&self.engine, spec::sandbox(&self.engine, &self.request, volume, &base)).await
    }

    async fn unless_released<T>(&self, step: impl Future<Output = Result<T>>) -> Result<T> {
        self.released.run_until_cancelled(step).await.unwrap_or_else(|| Err(anyhow!("the trial ended first")))
    }

    async fn accompany(&self, name: &str, attached: AttachContainerResults, outbox: Outbox) -> Loss {
        match self.link.pump(attached, outbox, &self.engine.docker, &self.clock, &self.request.limits).await {
            Ending::Broken(why) => Loss::Broken(why),
            Ending::Closed(last_words) => match Box::pin(self.inquest(name)).await {
                Some(loss) if last_words.is_empty() => loss,
                _ if last_words.is_empty() => Loss::Broken("the Docker engine dropped the sandbox's stream".into()),
                _ => Loss::Broken(format!("the guest failed: {last_words}")),
            },
        }
    }

    /// With `AutoRemove`, the engine's events are the only witnesses of how a container died.
    async fn inquest(&self, name: &str) -> Option<Loss> {
        let filters = HashMap::from([("container".to_owned(), vec![name.to_owned()])]);
        let options = EventsOptions { since: Some("1".into()), until: None, filters: Some(filters) };
        let mut events = pin!(self.engine.docker.events(Some(options)).take_until(sleep(Duration::from_secs(8))));
        let (mut killed, mut oom_at, mut died) = (false, None, None);
        while let Some(Ok(event)) = events.next().await {
            let exit_code = event.actor.and_then(|actor| actor.attributes?.remove("exitCode"));
            match event.action.as_deref() {
                Some("kill") => killed = true,
                Some("oom") => oom_at = event.time_nano,
                Some("die") => died = event.time_nano.zip(exit_code),
                // The `oom` event can come after `die`.
                Some("destroy") => break,
                _ => {}
            }
        }
        let (died_at, exit_code) = died?;
        // An earlier `oom` took only one of the agent's processes.
        let oom_ended_it = oom_at.is_some_and(|at| died_at - at < 5_000_000_000) && exit_code == "137" && !killed;
        let otherwise = format!("the container was ended from outside, with exit status {exit_code}");
        Some(if oom_ended_it { Loss::OutOfMemory } else { Loss::Broken(otherwise) })
    }
}
