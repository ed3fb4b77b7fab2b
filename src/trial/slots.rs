//! How many trials work at once, and how many sandboxes exist. Trials get both in the order in which they asked.

use std::sync::Arc;

use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore, watch};
use tokio_util::task::AbortOnDropHandle;

use super::memory::{Memory, Need, Surplus};
use crate::sandbox::{Engine, Permits};

/// Sandboxes beyond `--jobs`: being prepared for the next trials, or being removed.
const SPARE_SANDBOXES: usize = 3;

/// One of the `--jobs`.
pub type Job = OwnedSemaphorePermit;

/// A place in the line for a job.
pub struct JobTicket(AbortOnDropHandle<Job>);

/// What a trial leaves the queue with.
pub struct Slot {
    /// Its right to a sandbox and its share of the memory, which its containers hold until they are gone.
    pub permits: Permits,
    /// While any trial holds this, `--overcommit` rests.
    pub surplus: Option<Surplus>,
    /// The job comes later, so that the sandbox can be made meanwhile.
    pub job: JobTicket,
}

pub struct Slots {
    job_count: usize,
    jobs: Arc<Semaphore>,
    sandboxes: Arc<Semaphore>,
    /// `--overcommit`, or 1.
    memory_factor: f64,
    /// Its lock is the head of the queue. `None` until the engine's size is known.
    memory: Mutex<Option<Memory>>,
    /// While it is true, no new sandbox is made, so that no more is paid for than the reader of stdout takes.
    pub congested: watch::Sender<bool>,
}

impl JobTicket {
    pub async fn wait(self) -> Job {
        self.0.await.expect("only dropping the ticket ends its task")
    }
}

impl Slots {
    pub fn new(jobs: usize, memory_factor: f64) -> Self {
        Self {
            job_count: jobs,
            jobs: Arc::new(Semaphore::new(jobs)),
            sandboxes: Arc::new(Semaphore::new(jobs + SPARE_SANDBOXES)),
            memory_factor,
            memory: Mutex::new(None),
            congested: watch::Sender::new(false),
        }
    }

    pub(super) fn overcommits(&self) -> bool {
        self.memory_factor > 1.0
    }

    /// Waits until one more sandbox, with this much of the engine's memory, may exist.
    pub(super) async fn take(&self, engine: &Engine, need: Need) -> Slot {
        let mut memory = self.memory.lock().await;
        let memory = memory.get_or_insert_with(|| Memory::new(engine.memory_mb, self.memory_factor));
        let sandbox = acquire(&self.sandboxes).await;
        let others = self.job_count + SPARE_SANDBOXES - self.sandboxes.available_permits() - 1;
        if others < self.job_count {
            memory.say_once_if_short(need, others, self.job_count);
        }
        let (share, surplus) = memory.reserve(need).await;
        let _ = self.congested.subscribe().wait_for(|congested| !congested).await;
        let jobs = self.jobs.clone();
        let job = tokio::spawn(async move { acquire(&jobs).await });
        Slot { permits: Arc::new(vec![sandbox, share]), surplus, job: JobTicket(AbortOnDropHandle::new(job)) }
    }

    pub fn busy_jobs(&self) -> usize {
        self.job_count - self.jobs.available_permits()
    }
}

async fn acquire(semaphore: &Arc<Semaphore>) -> OwnedSemaphorePermit {
    semaphore.clone().acquire_owned().await.expect("nobody closes it")
}
