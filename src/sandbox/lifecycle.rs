//! The task that owns a container. It outlives its trial if it must, so that no path skips the removal.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bollard::container::AttachContainerResults;
use bollard::query_parameters::{
    AttachContainerOptions, CreateContainerOptions, EventsOptions, UploadToContainerOptions,
};
use futures_util::{StreamExt, stream};
use tokio::sync::{OwnedSemaphorePermit, watch};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::engine::{Engine, UPLOAD_TIMEOUT, call_within, status, while_alive};
use super::link::{Ending, Link, Outbox};
use super::{Loss, archive, spec, sweep};
use crate::clock::Clock;
use crate::contract::Request;

pub struct Life {
    pub engine: Arc<Engine>,
    pub request: Arc<Request>,
    pub clock: Arc<Clock>,
    pub link: Arc<Link>,
    pub released: CancellationToken,
}

enum Created {
    No,
    /// The engine was asked and did not answer, so the container may still appear.
    Perhaps,
    Yes,
}

impl Life {
    pub async fn run(
        self,
        outbox: Outbox,
        removed: watch::Sender<Option<Result<(), String>>>,
        room: Vec<OwnedSemaphorePermit>,
    ) {
        let awaited_at_exit = self.engine.sandboxes.token();
        let name = spec::fresh_name("assay-pier");
        let mut created = Created::No;
        match Box::pin(self.launch(&name, &mut created)).await {
            Ok(attached) => {
                log::debug!("{}: container {name} started", self.request.cell);
                if let Some(loss) = self.released.run_until_cancelled(self.accompany(&name, attached, outbox)).await {
                    self.link.lose(loss);
                }
            }
            Err(error) => self.link.lose(Loss::NeverStarted(format!("{error:#}"))),
        }
        let Self { engine, request, link, .. } = self;
        link.lose(Loss::Broken("the sandbox was removed".into()));
        drop((request, link));

        let removal = match created {
            Created::No => Ok(()),
            Created::Yes => remove(&engine, &name).await.map_err(|error| format!("{error:#}")),
            Created::Perhaps => Err("the Docker engine never said whether it created the container".into()),
        };
        // A create that was held up can still arrive after the engine has denied that the container exists.
        let mut confirmations_wanted =
            if matches!(created, Created::Perhaps) { 20 } else { u32::from(removal.is_err()) };
        removed.send_replace(Some(removal));
        drop((room, awaited_at_exit));
        while confirmations_wanted > 0 {
            sleep(Duration::from_secs(3)).await;
            confirmations_wanted -= u32::from(remove(&engine, &name).await.is_ok());
        }
    }

    async fn launch(&self, name: &str, created: &mut Created) -> Result<AttachContainerResults> {
        let (engine, docker) = (&self.engine, &self.engine.docker);
        let mount_points = spec::workspace_mount_points(engine, &self.request.package)?;
        let _turn = self.unless_released(while_alive(docker, engine.launches.acquire())).await?;
        let mut result = self.create(name, created).await;
        if result.as_ref().is_err_and(|error| status(error).is_some()) {
            engine.base.forget_if_pruned(engine).await;
            result = self.create(name, created).await;
        }
        result?;

        let mount_points: Vec<_> = mount_points.iter().map(String::as_str).collect();
        let tar = bollard::body_stream(stream::iter(archive::workspace(&self.request.package, &mount_points)));
        let options = UploadToContainerOptions { path: spec::INBOX.into(), ..Default::default() };
        let upload = call_within(docker, UPLOAD_TIMEOUT, docker.upload_to_container(name, Some(options), tar));
        self.unless_released(upload).await.context("cannot upload the package")?;

        let options =
            AttachContainerOptions { stream: true, stdin: true, stdout: true, stderr: true, ..Default::default() };
        let attached = self.unless_released(engine.call(docker.attach_container(name, Some(options)))).await?;
        engine.call(docker.start_container(name, None)).await.context("cannot start the container")?;
        Ok(attached)
    }

    /// Never abandoned halfway: only its answer tells whether there is something to remove.
    async fn create(&self, name: &str, created: &mut Created) -> Result<()> {
        let engine = &self.engine;
        let base = while_alive(&engine.docker, engine.base.mountpoint(engine)).await??;
        let options = CreateContainerOptions { name: Some(name.into()), ..Default::default() };
        let body = spec::sandbox(engine, &self.request, name, &base);
        let result = engine.call(engine.docker.create_container(Some(options), body)).await;
        // A refused create can still leave the volume.
        let answered = result.as_ref().map_or_else(|error| status(error).is_some(), |_| true);
        *created = if answered { Created::Yes } else { Created::Perhaps };
        result.map(drop).context("cannot create the container")
    }

    async fn unless_released<T>(&self, step: impl Future<Output = Result<T>>) -> Result<T> {
        match self.released.run_until_cancelled(step).await {
            Some(result) => result,
            None => bail!("the trial ended first"),
        }
    }

    async fn accompany(&self, name: &str, attached: AttachContainerResults, outbox: Outbox) -> Loss {
        match self.link.pump(attached, outbox, &self.engine.docker, &self.clock, &self.request.limits).await {
            Ending::Broken(why) => Loss::Broken(why),
            Ending::Closed(last_words) => match timeout(Duration::from_secs(5), Box::pin(self.inquest(name))).await {
                Ok(Some(loss)) if last_words.is_empty() => loss,
                _ if last_words.is_empty() => Loss::Broken("the Docker engine dropped the sandbox's stream".into()),
                _ => Loss::Broken(format!("the guest failed: {last_words}")),
            },
        }
    }

    /// With `AutoRemove`, the engine's events are the only witnesses of how a container died.
    async fn inquest(&self, name: &str) -> Option<Loss> {
        let filters = HashMap::from([("container".to_owned(), vec![name.to_owned()])]);
        let options = EventsOptions { since: Some("1".into()), until: None, filters: Some(filters) };
        let mut events = pin!(self.engine.docker.events(Some(options)));
        let (mut killed, mut oom_at, mut died) = (false, None, None);
        while let Some(event) = events.next().await {
            let event = event.ok()?;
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

async fn remove(engine: &Engine, name: &str) -> Result<()> {
    let _turn = while_alive(&engine.docker, engine.removals.acquire()).await?;
    sweep::remove_container(&engine.docker, name).await?;
    sweep::remove_volume(&engine.docker, name).await
}
