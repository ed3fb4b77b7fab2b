//! What everything that creates a container or a volume needs.

use std::time::Duration;

use anyhow::{Context, Result};
use bollard::models::VolumeCreateRequest;
use tokio::sync::Semaphore;
use tokio_util::task::TaskTracker;

use super::client::{Client, Product};
use super::sweep::Owner;

pub struct Daemon {
    pub client: Client,
    pub owner: Owner,
    pub cgroup_v2: bool,
    /// Starting more containers at once than this only makes each of them slower.
    pub launches: Semaphore,
    pub removals: Semaphore,
    /// What has to end before the process does.
    pub tasks: TaskTracker,
}

impl Daemon {
    pub fn new(client: Client, cpus: u32, cgroup_v2: bool) -> Self {
        Self {
            owner: Owner::new(client.clone()),
            client,
            cgroup_v2,
            launches: Semaphore::new(2 * cpus as usize + 2),
            removals: Semaphore::new(4 * cpus as usize + 4),
            tasks: TaskTracker::new(),
        }
    }

    pub fn is_podman(&self) -> bool {
        self.client.product == Product::Podman
    }

    /// Whether a sandbox's `/etc/hosts` is bound from the base volume, which lets Docker skip all set-up of a network.
    ///
    /// Docker Desktop vets the source of a bind, and Podman creates one that is missing. Both write the file instead.
    pub fn binds_hosts_file(&self) -> bool {
        self.client.product == Product::Docker
    }

    /// Returns where the engine keeps it. One that exists stays as it is.
    pub async fn create_volume(&self, name: &str) -> Result<String> {
        let labels = Some(self.owner.labels());
        let request = VolumeCreateRequest { name: Some(name.into()), labels, ..Default::default() };
        let volume = self.client.call(self.client.docker.create_volume(request)).await;
        Ok(volume.context("cannot create a volume")?.mountpoint)
    }

    /// Removes what this process still has in the engine. The janitor takes over whatever does not fit `patience`.
    pub async fn close(&self, patience: Duration) {
        self.tasks.close();
        let tidy = async {
            self.tasks.wait().await;
            self.owner.close().await;
        };
        let _ = tokio::time::timeout(patience, tidy).await;
    }
}
