//! A bound on the bytes that wait in memory.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub struct ByteLimit {
    bytes: usize,
    free: Arc<Semaphore>,
}

/// A part of the limit, until it is dropped.
pub type Share = OwnedSemaphorePermit;

impl ByteLimit {
    pub fn new(bytes: usize) -> Self {
        Self { bytes, free: Arc::new(Semaphore::new(bytes)) }
    }

    /// Waits for room. What is larger than the whole limit takes all of it.
    pub async fn take(&self, bytes: usize) -> Share {
        let permits = bytes.min(self.bytes) as u32;
        self.free.clone().acquire_many_owned(permits).await.expect("it is never closed")
    }
}
