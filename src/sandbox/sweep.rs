//! Removes containers and volumes: a trial's own, and whatever a dead bridge left.
//!
//! Everything carries its owner's label. A janitor process sweeps as soon as its bridge dies; if that dies too, the
//! next bridge's start-up sweep does it.

use std::collections::HashMap;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use anyhow::Result;
use bollard::errors::Error;
use bollard::models::ContainerSummary;
use bollard::query_parameters::{
    ListContainersOptions, ListVolumesOptions, RemoveContainerOptions, RemoveVolumeOptions,
};
use futures_util::{StreamExt, stream};
use tokio::time::sleep;
use tokio_util::task::TaskTracker;

use super::client::{Client, status};

pub const JANITOR_COMMAND: &str = "janitor";
pub const OWNER_LABEL: &str = "pier-bridge.owner";
/// An agent and its verifier have a day each, so what another machine's bridge made longer ago than this is abandoned.
const ABANDONED_AFTER_S: i64 = 7 * 24 * 3600;

/// This process, as the owner of what it creates.
pub struct Owner {
    client: Client,
    name: String,
    janitor: OnceLock<Option<Child>>,
    start_up_sweep: TaskTracker,
}

impl Owner {
    pub fn new(client: Client) -> Self {
        let pid = std::process::id();
        let name = format!("{}/{pid}/{}", pid_space(), start_time(&pid.to_string()).unwrap_or_default());
        Self { client, name, janitor: OnceLock::new(), start_up_sweep: TaskTracker::new() }
    }

    pub fn labels(&self) -> HashMap<String, String> {
        HashMap::from([(OWNER_LABEL.to_owned(), self.name.clone())])
    }

    /// To be called before anything is created.
    pub fn begin(&self) {
        self.janitor.get_or_init(|| {
            let client = self.client.clone();
            self.start_up_sweep.spawn(async move {
                if let Err(error) = sweep(&client, OWNER_LABEL, is_abandoned).await {
                    log::debug!("the start-up sweep left something: {error:#}");
                }
            });
            let mut janitor = Command::new("/proc/self/exe");
            janitor.arg0("pier-bridge").args([JANITOR_COMMAND, &self.name]).process_group(0);
            // By the time that it connects, a search could find another engine.
            janitor.env("DOCKER_HOST", &self.client.host);
            let janitor = janitor.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
            janitor.inspect_err(|error| log::warn!("cannot start the janitor process: {error}")).ok()
        });
    }

    pub async fn own_containers(&self) -> Result<usize> {
        Ok(containers(&self.client, &format!("{OWNER_LABEL}={}", self.name)).await?.len())
    }

    pub async fn close(&self) {
        let Some(janitor) = self.janitor.get() else { return };
        match sweep_owner(&self.client, &self.name).await {
            Ok(()) => dismiss(janitor.as_ref()),
            Err(error) => log::warn!("something may be left in the engine until the next run: {error:#}"),
        }
        self.start_up_sweep.close();
        self.start_up_sweep.wait().await;
    }
}

fn dismiss(janitor: Option<&Child>) {
    if let Some(mut stdin) = janitor.and_then(|janitor| janitor.stdin.as_ref()) {
        let _ = stdin.write_all(b"clean");
    }
}

pub async fn sweep_owner(client: &Client, owner: &str) -> Result<()> {
    sweep(client, &format!("{OWNER_LABEL}={owner}"), |_, _| true).await
}

/// `doomed` is given the owner and when the thing was created.
async fn sweep(client: &Client, label: &str, doomed: impl Fn(&str, Option<i64>) -> bool) -> Result<()> {
    let containers = containers(client, label).await?.into_iter().filter_map(|container| {
        doomed(container.labels?.get(OWNER_LABEL)?, container.created).then_some(container.id?)
    });
    let containers: Vec<_> = containers.collect();
    let removals = stream::iter(containers).map(|id| async move { remove_container(client, &id).await });
    let mut results: Vec<_> = removals.buffer_unordered(16).collect().await;

    let volumes =
        client.call(client.docker.list_volumes(Some(ListVolumesOptions { filters: with_label(label) }))).await?.volumes;
    for volume in volumes.unwrap_or_default() {
        let created = volume.created_at.and_then(|time| time.parse::<jiff::Timestamp>().ok());
        if volume.labels.get(OWNER_LABEL).is_some_and(|owner| doomed(owner, created.map(|time| time.as_second()))) {
            let removal = client.call(client.docker.remove_volume(&volume.name, None::<RemoveVolumeOptions>)).await;
            results.push(removal.or_else(|error| if status(&error) == Some(404) { Ok(()) } else { Err(error) }));
        }
    }
    results.into_iter().collect()
}

async fn containers(client: &Client, label: &str) -> Result<Vec<ContainerSummary>> {
    let options = ListContainersOptions { all: true, filters: with_label(label), ..Default::default() };
    client.call(client.docker.list_containers(Some(options))).await
}

fn with_label(label: &str) -> Option<HashMap<String, Vec<String>>> {
    Some(HashMap::from([("label".to_owned(), vec![label.to_owned()])]))
}

fn is_abandoned(owner: &str, created: Option<i64>) -> bool {
    let Some((pid, started)) = owner.strip_prefix(&format!("{}/", pid_space())).and_then(|rest| rest.split_once('/'))
    else {
        return created.is_some_and(|created| jiff::Timestamp::now().as_second() - created > ABANDONED_AFTER_S);
    };
    match start_time(pid) {
        Some(time) => time != started,
        // /proc can hide other users' processes.
        None => {
            let pid = pid.parse().ok().and_then(rustix::process::Pid::from_raw);
            pid.is_some_and(|pid| rustix::process::test_kill_process(pid) == Err(rustix::io::Errno::SRCH))
        }
    }
}

/// Where a pid means the same process as it does here: this boot, and this pid namespace.
fn pid_space() -> String {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    format!("{}/{}", boot.trim(), std::fs::read_link("/proc/self/ns/pid").unwrap_or_default().display())
}

/// Tells a process from a later one with its pid, and from its own zombie.
fn start_time(pid: &str) -> Option<String> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
    Some(if fields[0] == "Z" { "exited" } else { fields.get(19)? }.to_owned())
}

pub async fn remove_container(client: &Client, name: &str) -> Result<()> {
    let options = RemoveContainerOptions { force: true, v: true, link: false };
    until_gone(client, || client.docker.remove_container(name, Some(options.clone()))).await
}

pub async fn remove_volume(client: &Client, name: &str) -> Result<()> {
    until_gone(client, || client.docker.remove_volume(name, None::<RemoveVolumeOptions>)).await
}

/// The engine refuses while `AutoRemove` is at work on the same container, so a refusal is worth more tries than silence.
async fn until_gone<F: Future<Output = Result<(), Error>>>(client: &Client, remove: impl Fn() -> F) -> Result<()> {
    let started = Instant::now();
    loop {
        let Err(error) = client.call(remove()).await else { return Ok(()) };
        match status(&error) {
            Some(404) => return Ok(()),
            Some(_) if started.elapsed() < Duration::from_secs(30) => {}
            None if started.elapsed() < Duration::from_secs(2) => {}
            _ => return Err(error),
        }
        sleep((started.elapsed() / 4).max(Duration::from_millis(10))).await;
    }
}
