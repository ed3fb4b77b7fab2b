//! How many trials work at once, and how many sandboxes exist. Trials get both in the order in which they asked.

use std::sync::Arc;

use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore, watch};
use tokio_util::task::AbortOnDropHandle;

use crate::sandbox::{Engine, Permits};

/// Sandboxes beyond `--jobs`: being prepared for the next trials, or being removed.
const SPARE_SANDBOXES: usize = 3;

/// One of the `--jobs`.
pub type Job = OwnedSemaphorePermit;

/// A place in the line for a job.
pub struct JobTicket(AbortOnDropHandle<Job>);

/// What a trial leaves the queue with.
pub struct Slot {
    pub permits: Permits,
    pub job: JobTicket,
}

pub struct Slots {
    job_count: usize,
    jobs: Arc<Semaphore>,
    sandboxes: Arc<Semaphore>,
    queue: Mutex<()>,
    /// While it is true, no new sandbox is made, so that no more is paid for than the reader of stdout takes.
    pub congested: watch::Sender<bool>,
}

impl JobTicket {
    pub async fn wait(self) -> Job {
        self.0.await.expect("only dropping the ticket ends its task")
    }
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

    /// Waits until one more sandbox, with this much of the engine's memory, may exist.
    pub(super) async fn take(&self, engine: &Engine, memory_mb: u32) -> Slot {
        let _turn = self.queue.lock().await;
        let sandbox = acquire(&self.sandboxes, 1).await;
        let memory = acquire(&engine.memory, memory_mb).await;
        let _ = self.congested.subscribe().wait_for(|congested| !congested).await;
        let jobs = self.jobs.clone();
        let job = tokio::spawn(async move { acquire(&jobs, 1).await });
        Slot { permits: Arc::new(vec![sandbox, memory]), job: JobTicket(AbortOnDropHandle::new(job)) }
    }

    pub fn busy_jobs(&self) -> usize {
        self.job_count - self.jobs.available_permits()
    }
}

async fn acquire(semaphore: &Arc<Semaphore>, count: u32) -> OwnedSemaphorePermit {
    semaphore.clone().acquire_many_owned(count).await.expect("nobody closes it")
}
