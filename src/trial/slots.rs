//! How many trials run at once, and how many sandboxes exist. Trials get both in the order in which they asked.

use std::sync::Arc;

use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore, watch};

use crate::contract::Limits;
use crate::sandbox::{Engine, Room};

/// Sandboxes beyond `--jobs`: being prepared for the next trials, or being removed.
const SPARE_SANDBOXES: usize = 3;

pub struct Slots {
    job_count: usize,
    jobs: Arc<Semaphore>,
    sandboxes: Arc<Semaphore>,
    queue: Mutex<()>,
    /// True while the reader of stdout lags, so that no more is paid for than it takes.
    pub congested: watch::Sender<bool>,
}

impl Slots {
    pub fn new(jobs: usize) -> Self {
        Self {
            job_count: jobs,
            jobs: Arc::new(Semaphore::new(jobs)),
            sandboxes: Arc::new(Semaphore::new(jobs + SPARE_SANDBOXES)),
            queue: Mutex::new(()),
            congested: watch::Sender::new(false),
        }
    }

    /// Room for one more sandbox.
    pub async fn seat(&self, engine: &Engine, limits: &Limits) -> Room {
        let _turn = self.queue.lock().await;
        let sandbox = self.sandboxes.clone().acquire_owned().await;
        let memory = engine.memory.clone().acquire_many_owned(limits.memory_mb).await;
        let _ = self.congested.subscribe().wait_for(|congested| !congested).await;
        [sandbox, memory].into_iter().flatten().collect()
    }

    pub fn busy_jobs(&self) -> usize {
        self.job_count - self.jobs.available_permits()
    }

    pub async fn job(&self) -> Option<OwnedSemaphorePermit> {
        self.jobs.clone().acquire_owned().await.ok()
    }
}
