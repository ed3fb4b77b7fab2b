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

use super::client::{Client, status};
use super::container::Container;
use super::engine::Engine;
use super::link::{Link, Outbox, StreamEnd};
use super::loss::{Loss, Removal};
use super::observed::DELEGATE;
use super::plan::Plan;
use super::spec;
use super::uploads::QueuedPackage;

/// How long the engine gets to finish its report of a container's death.
const EVENTS_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Lifecycle {
    pub engine: Arc<Engine>,
    pub plan: Arc<Plan>,
    pub container: Arc<Container>,
    pub link: Arc<Link>,
    /// The trial has no more use for the sandbox.
    pub released: CancellationToken,
}

impl Lifecycle {
    pub async fn run(self, package: Option<Arc<QueuedPackage>>, outbox: Outbox) -> Removal {
        let volume = match package {
            None => None,
            Some(package) => match package.into_volume(&self.released).await {
                Ok(volume) => Some(volume),
                Err(failure) => {
                    self.link.lose(Loss::NeverStarted(failure.why));
                    return failure.removal;
                }
            },
        };
        match Box::pin(self.launch(volume.as_deref())).await {
            Ok(attached) => self.stay_attached(attached, outbox).await,
            Err(error) => self.link.lose(Loss::NeverStarted(with_remedy(format!("{error:#}")))),
        }
        self.container.remove(volume.into_iter().collect()).await
    }

    fn client(&self) -> &Client {
        &self.engine.daemon.client
    }

    async fn launch(&self, volume: Option<&str>) -> Result<AttachContainerResults> {
        let (client, name) = (self.client(), &self.container.name);
        let _turn = self.unless_released(client.while_alive(self.engine.daemon.launches.acquire())).await?;
        // Otherwise the bind fails, below, if the base volume is gone.
        if !self.engine.daemon.binds_hosts_file() {
            self.engine.uploads.volumes.forget_base_if_pruned().await;
        }
        let mut created = self.create(volume).await;
        if created.as_ref().is_err_and(|error| status(error).is_some()) {
            self.engine.uploads.volumes.forget_base_if_pruned().await;
            created = self.create(volume).await;
        }
        created?;
        // Podman looks for its detach keys even in a stream that is no terminal's.
        let detach_keys = Some(String::new());
        let options =
            AttachContainerOptions { stream: true, stdin: true, stdout: true, stderr: true, logs: false, detach_keys };
        let attached = self.unless_released(client.call(client.docker.attach_container(name, Some(options)))).await?;
        client.call(client.docker.start_container(name, None)).await.context("cannot start the container")?;
        log::debug!("{}: container {name} started", self.plan.cell);
        Ok(attached)
    }

    async fn create(&self, volume: Option<&str>) -> Result<()> {
        let base = self.engine.uploads.volumes.base().await?;
        self.container.create(spec::sandbox(&self.engine.daemon, &self.plan, &base, volume)).await
    }

    async fn unless_released<T>(&self, step: impl Future<Output = Result<T>>) -> Result<T> {
        self.released.run_until_cancelled(step).await.unwrap_or_else(|| Err(anyhow!("the trial ended first")))
    }

    async fn stay_attached(&self, attached: AttachContainerResults, outbox: Outbox) {
        if let Some(loss) = self.released.run_until_cancelled(self.until_lost(attached, outbox)).await {
            return self.link.lose(loss);
        }
        if self.link.is_idle() && !self.engine.daemon.is_podman() {
            // The stream has just been closed, so the guest is exiting, which costs the engine less than a kill.
            let options = WaitContainerOptions { condition: "removed".into() };
            let mut removed = pin!(self.client().docker.wait_container(&self.container.name, Some(options)));
            let _ = timeout(Duration::from_secs(1), removed.next()).await;
        }
        self.link.lose(Loss::Broken("the sandbox was removed".into()));
    }

    async fn until_lost(&self, attached: AttachContainerResults, outbox: Outbox) -> Loss {
        match self.link.pump(attached, outbox, self.client(), &self.plan.limits).await {
            StreamEnd::Broken(why) => Loss::Broken(why),
            StreamEnd::Closed { stderr } if !stderr.is_empty() => Loss::Broken(format!("the guest failed: {stderr}")),
            StreamEnd::Closed { .. } => Box::pin(self.cause_of_death()).await,
        }
    }

    /// Docker has removed the container by now, so its events are the only witnesses of how it died.
    async fn cause_of_death(&self) -> Loss {
        let filters = HashMap::from([("container".to_owned(), vec![self.container.name.clone()])]);
        let options = EventsOptions { since: Some("1".into()), until: None, filters: Some(filters) };
        let mut events = pin!(self.client().docker.events(Some(options)).take_until(sleep(EVENTS_TIMEOUT)));
        let mut was_killed = false;
        let mut ran_out_of_memory = false;
        let mut exit_code = None;
        while let Ok(Some(Ok(event))) = self.client().while_alive(events.next()).await {
            match event.action.as_deref() {
                Some("kill" | "stop") => was_killed = true,
                // It can come after `die`, or many seconds before it.
                Some("oom") => ran_out_of_memory = true,
                Some("die") => exit_code = event.actor.and_then(|actor| actor.attributes?.remove("exitCode")),
                Some("destroy" | "remove") => break,
                _ => {}
            }
            // Podman sends no `oom`, and the container stays until it is removed.
            if exit_code.is_some() && self.engine.daemon.is_podman() {
                ran_out_of_memory = self.is_marked_oom_killed().await;
                break;
            }
        }
        match exit_code.as_deref() {
            None => Loss::Broken("the Docker engine dropped the sandbox's stream".into()),
            Some("137") if ran_out_of_memory && !was_killed => Loss::OutOfMemory,
            Some(code) => Loss::Broken(format!("the container was ended from outside, with exit status {code}")),
        }
    }

    async fn is_marked_oom_killed(&self) -> bool {
        let inspected = self.client().call(self.client().docker.inspect_container(&self.container.name, None)).await;
        inspected.ok().and_then(|container| container.state?.oom_killed) == Some(true)
    }
}

/// Docker, crun and runc each have their own words for a cgroup controller that is missing, and none says what to do.
fn with_remedy(why: String) -> String {
    let lacks_a_controller = ["NanoCPUs can not be set", "controller `", "cpu.max"].iter().any(|it| why.contains(it));
    if lacks_a_controller { format!("{why}; {DELEGATE}") } else { why }
}
