//! Lets a trial's upload take along the small packages that are queued behind it, since each upload costs the engine
//! a container and a process.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::SetOnce;
use tokio_util::sync::CancellationToken;

use super::loss::Removal;
use super::volumes::{PackageContent, UploadFailure, Volumes};
use crate::contract::MIB;

const MAX_PACKAGES: usize = 32;
/// Bounds how much later a trial starts for taking others along. It is about 2,000 small files.
const MAX_SHARED_BYTES: u64 = 8 * MIB;
/// Before the first upload, so that the lines that were read with the first one are queued too.
const GATHERING: Duration = Duration::from_millis(2);

pub struct Uploads {
    pub volumes: Volumes,
    queue: Mutex<VecDeque<Weak<QueuedPackage>>>,
    /// One shared upload at a time, so that packages gather for the next.
    turn: tokio::sync::Mutex<()>,
    has_begun: AtomicBool,
}

/// The package of a trial that has no sandbox yet.
pub struct QueuedPackage {
    uploads: Arc<Uploads>,
    content: PackageContent,
    bytes: u64,
    /// An upload has taken it, or its trial has ended.
    is_claimed: AtomicBool,
    /// What a shared upload made of it.
    volume: SetOnce<Result<String, UploadFailure>>,
}

impl Uploads {
    pub fn new(volumes: Volumes) -> Self {
        Self { volumes, queue: Mutex::default(), turn: tokio::sync::Mutex::default(), has_begun: false.into() }
    }

    pub fn enqueue(self: &Arc<Self>, content: PackageContent) -> Arc<QueuedPackage> {
        let package = &content.request.package;
        let bytes = package.bytes_on_tmpfs() + package.instruction.len() as u64;
        let queued = Arc::new(QueuedPackage {
            uploads: self.clone(),
            content,
            bytes,
            is_claimed: false.into(),
            volume: SetOnce::new(),
        });
        if bytes <= MAX_SHARED_BYTES {
            self.queue.lock().push_back(Arc::downgrade(&queued));
        }
        queued
    }

    /// `leader`, and the next queued packages as far as they fit.
    fn claim_batch(&self, leader: &Arc<QueuedPackage>) -> Vec<Arc<QueuedPackage>> {
        let mut batch = vec![leader.clone()];
        let mut bytes = leader.bytes;
        let mut queue = self.queue.lock();
        while batch.len() < MAX_PACKAGES {
            let Some(next) = queue.pop_front() else { break };
            let Some(package) = next.upgrade().filter(|package| !package.is_claimed()) else { continue };
            bytes += package.bytes;
            if bytes > MAX_SHARED_BYTES {
                queue.push_front(next);
                break;
            }
            if package.claim() {
                batch.push(package);
            }
        }
        batch
    }

    async fn upload_batch(&self, leader: &Arc<QueuedPackage>) {
        if !self.has_begun.swap(true, Ordering::Relaxed) {
            tokio::time::sleep(GATHERING).await;
        }
        let batch = self.claim_batch(leader);
        let contents = batch.iter().map(|package| package.content.clone()).collect();
        let volumes = self.volumes.fill(contents, &CancellationToken::new()).await;
        for (index, package) in batch.iter().enumerate() {
            let volume = volumes.as_ref().map(|volumes| volumes[index].clone());
            let _ = package.volume.set(volume.map_err(UploadFailure::clone));
        }
    }
}

impl QueuedPackage {
    fn is_claimed(&self) -> bool {
        self.is_claimed.load(Ordering::Relaxed)
    }

    /// True for the one caller that is to upload it, or to see that nobody does.
    fn claim(&self) -> bool {
        !self.is_claimed.swap(true, Ordering::Relaxed)
    }

    /// The caller then owns the volume.
    pub(super) async fn into_volume(self: Arc<Self>, abort: &CancellationToken) -> Result<String, UploadFailure> {
        if self.bytes > MAX_SHARED_BYTES {
            return self.upload_alone(abort).await;
        }
        let led_the_batch = !self.is_claimed() && self.lead_a_batch().await;
        match self.volume.wait().await.clone() {
            Ok(volume) => Ok(volume),
            Err(failure) if led_the_batch && failure.removal != Removal::Confirmed => Err(failure),
            // It may have been another package's fault, or long ago.
            Err(_) => self.upload_alone(abort).await,
        }
    }

    /// False if another trial's batch has taken this package in the meantime.
    async fn lead_a_batch(self: &Arc<Self>) -> bool {
        let _turn = self.uploads.volumes.daemon.client.while_alive(self.uploads.turn.lock()).await;
        if !self.claim() {
            return false;
        }
        self.uploads.upload_batch(self).await;
        true
    }

    async fn upload_alone(&self, abort: &CancellationToken) -> Result<String, UploadFailure> {
        Ok(self.uploads.volumes.fill(vec![self.content.clone()], abort).await?.remove(0))
    }

    /// For a trial that never got a sandbox. Dropping the future does not stop the removal.
    pub async fn discard(self: Arc<Self>) -> Removal {
        if self.claim() {
            return Removal::Confirmed;
        }
        let tasks = self.uploads.volumes.daemon.tasks.clone();
        let removal = tasks.spawn(async move {
            match self.volume.wait().await.clone() {
                Ok(volume) => self.uploads.volumes.remove(volume).await,
                Err(failure) => failure.removal,
            }
        });
        removal.await.unwrap_or_else(|error| Removal::Unconfirmed(error.to_string()))
    }
}
