//! Removes containers and volumes: a trial's own, and whatever a dead bridge left.
//!
//! Everything carries its owner's label. A janitor process sweeps as soon as its bridge dies; if that dies too, the
//! next bridge's start-up sweep does it.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use anyhow::Result;
use bollard::Docker;
use bollard::errors::Error;
use bollard::models::ContainerSummary;
use bollard::query_parameters::{
    ListContainersOptions, ListVolumesOptions, RemoveContainerOptions, RemoveVolumeOptions,
};
use futures_util::{StreamExt, stream};
use tokio::time::sleep;
use tokio_util::task::TaskTracker;

use super::engine::{call, status};

pub const JANITOR_COMMAND: &str = "janitor";
const OWNER_LABEL: &str = "pier-bridge.owner";
/// No trial lasts this long, so what another machine's bridge has not used for a day is abandoned.
const ABANDONED_AFTER_S: i64 = 24 * 3600;

pub struct Keeper {
    docker: Docker,
    owner: String,
    janitor: OnceLock<Option<Child>>,
    start_up_sweep: TaskTracker,
}

impl Keeper {
    pub fn new(docker: Docker) -> Self {
        let pid = std::process::id();
        let owner = format!("{}/{pid}/{}", pid_space(), start_time(&pid.to_string()).unwrap_or_default());
        Self { docker, owner, janitor: OnceLock::new(), start_up_sweep: TaskTracker::new() }
    }

    pub fn labels(&self) -> HashMap<String, String> {
        HashMap::from([(OWNER_LABEL.to_owned(), self.owner.clone())])
    }

    /// To be called before anything is created.
    pub fn begin(&self) {
        self.janitor.get_or_init(|| {
            let docker = self.docker.clone();
            self.start_up_sweep.spawn(async move {
                if let Err(error) = sweep(&docker, OWNER_LABEL, is_abandoned).await {
                    log::debug!("the start-up sweep left something: {error:#}");
                }
            });
            let mut janitor = Command::new("/proc/self/exe");
            janitor.arg0("pier-bridge").args([JANITOR_COMMAND, &self.owner]).process_group(0);
            let janitor = janitor.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
            janitor.inspect_err(|error| log::warn!("cannot start the janitor process: {error}")).ok()
        });
    }

    pub async fn own_containers(&self) -> Result<usize> {
        Ok(containers(&self.docker, &format!("{OWNER_LABEL}={}", self.owner)).await?.len())
    }

    pub async fn close(&self) {
        let Some(janitor) = self.janitor.get() else { return };
        match sweep_owner(&self.docker, &self.owner).await {
            Ok(()) => drop(janitor.as_ref().and_then(|janitor| janitor.stdin.as_ref()?.write_all(b"clean").ok())),
            Err(error) => log::warn!("something may be left in the engine until the next run: {error:#}"),
        }
        self.start_up_sweep.close();
        self.start_up_sweep.wait().await;
    }
}

/// The janitor process. Its stdin ends when the bridge does, and without a word if the bridge did not clean up.
pub async fn janitor(owner: &str) -> Result<()> {
    if std::io::stdin().read(&mut [0])? > 0 {
        return Ok(());
    }
    let docker = Docker::connect_with_defaults()?.negotiate_version().await?;
    // More than once, since the engine may still be working on a create that the bridge had sent.
    for pause_ms in [0, 200, 500, 1000, 3000] {
        sleep(Duration::from_millis(pause_ms)).await;
        let _ = sweep_owner(&docker, owner).await;
    }
    Ok(())
}

async fn sweep_owner(docker: &Docker, owner: &str) -> Result<()> {
    sweep(docker, &format!("{OWNER_LABEL}={owner}"), |_, _| true).await
}

/// `doomed` is given the owner and when the thing was created.
async fn sweep(docker: &Docker, label: &str, doomed: impl Fn(&str, Option<i64>) -> bool) -> Result<()> {
    let containers = containers(docker, label).await?.into_iter().filter_map(|container| {
        doomed(container.labels?.get(OWNER_LABEL)?, container.created).then_some(container.id?)
    });
    let containers: Vec<_> = containers.collect();
    let removals = stream::iter(containers).map(|id| async move { remove_container(docker, &id).await });
    let mut results: Vec<_> = removals.buffer_unordered(16).collect().await;

    let volumes =
        call(docker, docker.list_volumes(Some(ListVolumesOptions { filters: with_label(label) }))).await?.volumes;
    for volume in volumes.unwrap_or_default() {
        let created = volume.created_at.and_then(|time| time.parse::<jiff::Timestamp>().ok());
        if volume.labels.get(OWNER_LABEL).is_some_and(|owner| doomed(owner, created.map(|time| time.as_second()))) {
            let removal = call(docker, docker.remove_volume(&volume.name, None::<RemoveVolumeOptions>)).await;
            results.push(removal.or_else(|error| if status(&error) == Some(404) { Ok(()) } else { Err(error) }));
        }
    }
    results.into_iter().collect()
}

async fn containers(docker: &Docker, label: &str) -> Result<Vec<ContainerSummary>> {
    let options = ListContainersOptions { all: true, filters: with_label(label), ..Default::default() };
    call(docker, docker.list_containers(Some(options))).await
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

pub async fn remove_container(docker: &Docker, name: &str) -> Result<()> {
    let options = RemoveContainerOptions { force: true, v: true, link: false };
    until_gone(docker, || docker.remove_container(name, Some(options.clone()))).await
}

pub async fn remove_volume(docker: &Docker, name: &str) -> Result<()> {
    until_gone(docker, || docker.remove_volume(name, None::<RemoveVolumeOptions>)).await
}

/// The engine refuses while `AutoRemove` is at work on the same container, so a refusal is worth more tries than silence.
async fn until_gone<F: Future<Output = Result<(), Error>>>(docker: &Docker, remove: impl Fn() -> F) -> Result<()> {
    let started = Instant::now();
    loop {
        let Err(error) = call(docker, remove()).await else { return Ok(()) };
        match status(&error) {
            Some(404) => return Ok(()),
            Some(_) if started.elapsed() < Duration::from_secs(30) => {}
            None if started.elapsed() < Duration::from_secs(2) => {}
            _ => return Err(error),
        }
        sleep((started.elapsed() / 4).max(Duration::from_millis(10))).await;
    }
}
