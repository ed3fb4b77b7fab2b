//! What everything that creates a container or a volume needs.

use std::time::Duration;

use tokio::sync::Semaphore;
use tokio_util::task::TaskTracker;

use super::client::Client;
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
