//! Gets the guest and the packages into volumes.
//!
//! The API writes to a volume only through a container, and each upload costs the engine a process of its own. So a
//! loader container, which is never started, takes one upload for a trial and the small ones queued behind it.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

use anyhow::{Context, Result};
use bollard::models::VolumeCreateRequest;
use bollard::query_parameters::UploadToContainerOptions;
use futures_util::stream;
use tokio::sync::SetOnce;
use tokio_util::sync::CancellationToken;

use super::container::{Container, remove_volume};
use super::engine::{Engine, UPLOAD_TIMEOUT, call_within, status, while_alive};
use super::{archive, spec};
use crate::contract::{MIB, Request};

const MAX_PARCELS: usize = 16;
/// Bounds how much later a trial starts for taking others along. It is about 2,000 small files.
const MAX_SHARED_BYTES: u64 = 8 * MIB;

pub struct Depot {
    /// The volume that all sandboxes share: the guest and a hosts file.
    pub base: String,
    /// Where the engine keeps that volume, once it is filled.
    base_mountpoint: tokio::sync::Mutex<Option<String>>,
    queued: Mutex<VecDeque<Weak<Parcel>>>,
    /// One shared upload at a time, so that parcels gather for the next.
    turn: tokio::sync::Mutex<()>,
}

/// A queued trial's package.
pub struct Parcel {
    pub(super) engine: Arc<Engine>,
    pub(super) request: Arc<Request>,
    bytes: u64,
    /// Set once an upload has taken it.
    delivery: OnceLock<SetOnce<Delivery>>,
}

/// The volume's name.
pub type Delivery = Result<String, Failure>;

#[derive(Clone)]
pub struct Failure {
    pub why: String,
    pub removal: Result<(), String>,
}

impl Depot {
    pub fn new() -> Self {
        let base = spec::fresh_name("pier-bridge-guest");
        Self { base, base_mountpoint: Default::default(), queued: Mutex::default(), turn: Default::default() }
    }

    pub async fn base_mountpoint(&self) -> Option<String> {
        self.base_mountpoint.lock().await.clone()
    }

    /// `docker volume prune` can take the base whenever no sandbox is up.
    pub async fn restore_base(&self, engine: &Arc<Engine>) {
        let mut mountpoint = self.base_mountpoint.lock().await;
        let inspected = engine.call(engine.docker.inspect_volume(&self.base)).await;
        mountpoint.take_if(|_| inspected.is_err_and(|error| status(&error) == Some(404)));
        if mountpoint.is_none() {
            drop(mountpoint);
            let _ = fill_volumes(engine, &[], &CancellationToken::new()).await;
        }
    }

    /// Claims the next queued parcels, as far as they fit.
    fn companions(&self, leader: &Parcel) -> Vec<Arc<Parcel>> {
        let mut queued = self.queued.lock().unwrap_or_else(PoisonError::into_inner);
        let (mut companions, mut bytes) = (Vec::new(), leader.bytes);
        while let Some(next) = queued.front().filter(|_| companions.len() + 1 < MAX_PARCELS) {
            if let Some(parcel) = next.upgrade().filter(|parcel| parcel.delivery.get().is_none()) {
                bytes += parcel.bytes;
                if bytes > MAX_SHARED_BYTES {
                    break;
                }
                companions.extend(parcel.claim().then_some(parcel));
            }
            queued.pop_front();
        }
        companions
    }
}

impl Parcel {
    pub fn queue(engine: Arc<Engine>, request: Arc<Request>) -> Arc<Self> {
        let bytes = request.package.bytes_on_tmpfs() + request.package.instruction.len() as u64;
        let parcel = Arc::new(Self { engine, request, bytes, delivery: OnceLock::new() });
        if bytes <= MAX_SHARED_BYTES {
            parcel
                .engine
                .depot
                .queued
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .push_back(Arc::downgrade(&parcel));
        }
        parcel
    }

    /// True for the one caller that is to deliver it, or to see that nobody does.
    fn claim(&self) -> bool {
        self.delivery.set(SetOnce::new()).is_ok()
    }

    /// The caller then owns the volume.
    pub(super) async fn deliver(self: &Arc<Self>, released: &CancellationToken) -> Delivery {
        if self.bytes > MAX_SHARED_BYTES {
            return self.deliver_alone(released).await;
        }
        let depot = &self.engine.depot;
        let turn = match self.delivery.get() {
            None => while_alive(&self.engine.docker, depot.turn.lock()).await.ok(),
            Some(_) => None,
        };
        let leads = self.claim();
        if leads {
            let parcels = [vec![self.clone()], depot.companions(self)].concat();
            let volumes = fill_volumes(&self.engine, &parcels, &CancellationToken::new()).await;
            for (index, parcel) in parcels.iter().enumerate() {
                let delivery = volumes.as_ref().map(|volumes| volumes[index].clone()).map_err(Failure::clone);
                let _ = parcel.delivery.get().map(|slot| slot.set(delivery));
            }
        }
        drop(turn);
        match self.shared_delivery().await {
            Some(Ok(volume)) => Ok(volume),
            Some(Err(failure)) if leads && failure.removal.is_err() => Err(failure),
            // It may have been another package's fault, or long ago.
            _ => self.deliver_alone(released).await,
        }
    }

    async fn deliver_alone(self: &Arc<Self>, released: &CancellationToken) -> Delivery {
        Ok(fill_volumes(&self.engine, std::slice::from_ref(self), released).await?.remove(0))
    }

    async fn shared_delivery(&self) -> Option<Delivery> {
        Some(self.delivery.get()?.wait().await.clone())
    }

    /// For a trial that never got a sandbox. Dropping the future does not stop the removal.
    pub async fn discard(self: Arc<Self>) -> Result<(), String> {
        if self.claim() {
            return Ok(());
        }
        let chores = self.engine.chores.clone();
        let removal = chores.spawn(async move {
            match self.shared_delivery().await {
                Some(Ok(volume)) => remove_volume(&self.engine, volume).await,
                Some(Err(failure)) => failure.removal,
                None => Ok(()),
            }
        });
        removal.await.map_err(|error| error.to_string())?
    }
}

/// One volume for each parcel, or none at all.
async fn fill_volumes(
    engine: &Arc<Engine>,
    parcels: &[Arc<Parcel>],
    abort: &CancellationToken,
) -> Result<Vec<String>, Failure> {
    engine.keeper.begin();
    let volumes: Vec<_> = parcels.iter().map(|_| spec::fresh_name("pier-bridge-package")).collect();
    let mut loader = Container::named("pier-bridge-loader");
    match Box::pin(upload(engine, &mut loader, parcels, &volumes, abort)).await {
        Ok(()) => {
            // Nobody waits for this: a volume can only be removed once the loader is, which confirms both.
            let owned = engine.clone();
            engine.chores.spawn(async move { loader.remove(&owned, Vec::new()).await });
            Ok(volumes)
        }
        Err(error) => Err(Failure { why: format!("{error:#}"), removal: loader.remove(engine, volumes).await }),
    }
}

async fn upload(
    engine: &Engine,
    loader: &mut Container,
    parcels: &[Arc<Parcel>],
    volumes: &[String],
    abort: &CancellationToken,
) -> Result<()> {
    let (docker, depot) = (&engine.docker, &engine.depot);
    let mut contents = Vec::new();
    for (parcel, volume) in parcels.iter().zip(volumes) {
        let package = &parcel.request.package;
        contents.push(archive::workspace(volume, package, &spec::workspace_mount_points(engine, package)?));
    }
    // The first upload brings the guest too, and the others wait for it.
    let mut unfilled = Some(while_alive(docker, depot.base_mountpoint.lock()).await?).filter(|base| base.is_none());
    let mut mountpoint = None;
    if unfilled.is_some() {
        let (name, labels) = (Some(depot.base.clone()), Some(engine.keeper.labels()));
        let base = engine.call(docker.create_volume(VolumeCreateRequest { name, labels, ..Default::default() }));
        mountpoint = Some(base.await.context("cannot create a volume")?.mountpoint);
        contents.push(archive::base(&depot.base));
    }
    let targets = volumes.iter().chain(unfilled.is_some().then_some(&depot.base));
    loader.create(engine, spec::loader(engine, targets)).await?;

    let tar = bollard::body_stream(stream::iter(archive::pieces(contents)));
    let options = UploadToContainerOptions { path: "/".into(), ..Default::default() };
    let sent = call_within(docker, UPLOAD_TIMEOUT, docker.upload_to_container(&loader.name, Some(options), tar));
    abort.run_until_cancelled(sent).await.context("the trial ended first")?.context("cannot upload the package")?;
    unfilled.iter_mut().for_each(|base| **base = mountpoint.take());
    Ok(())
}
