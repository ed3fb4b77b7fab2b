//! Refuses, before any spend, whatever can be known to fail.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rust_decimal::Decimal;

use super::slots::Slots;
use super::{Cancel, Trial};
use crate::agent;
use crate::contract::RejectionCause::{ImageMismatch, UnsupportedLimits};
use crate::contract::{AgentKind, MIB, OurFailure, Rejection, Request, Stop, TrialResult};
use crate::evidence::Store;
use crate::model::{self, Models, Route, Routes};
use crate::sandbox::{Engine, LazyEngine};
use crate::tree::check_bound_package;

pub struct Settings {
    pub routes: Routes,
    pub image: Option<String>,
    pub replay: Option<PathBuf>,
    pub jobs: usize,
    pub max_cost: Option<Decimal>,
    pub halt: bool,
    pub output_dir: Option<PathBuf>,
}

/// What all the trials of a process share.
pub struct Bridge {
    pub models: Models,
    pub slots: Slots,
    pub store: Option<Arc<Store>>,
    engine: LazyEngine,
}

pub enum Admitted {
    Run(Trial),
    /// The output directory already has its result.
    Stored(Box<TrialResult>),
}

impl Bridge {
    pub fn new(settings: Settings) -> Result<Arc<Self>> {
        let open = |path: PathBuf| Store::open(&path).with_context(|| format!("--output-dir {}", path.display()));
        let store = settings.output_dir.map(open).transpose()?;
        let Settings { routes, replay, max_cost, halt, .. } = settings;
        let models = Models::new(model::Settings { routes, replay, max_cost, halt }, store.as_deref())?;
        Ok(Arc::new(Self { models, slots: Slots::new(settings.jobs), store, engine: LazyEngine::new(settings.image) }))
    }

    /// Adds to `check` what depends on the engine, the key and the output directory.
    pub async fn admit(
        self: &Arc<Self>,
        mut request: Request,
        route: Arc<Route>,
        read_at: Instant,
        cancel: &Cancel,
    ) -> Result<Admitted, Rejection> {
        if self.models.recorded_by_first_release(&request.cell) {
            request.rules = request.rules.as_first_released();
        }
        // A run that only resumes needs no key.
        match &self.store {
            Some(_) => Store::check_name(&request.cell)?,
            None => self.models.check_key(&route, &request)?,
        }
        let engine = tokio::select! {
            biased;
            engine = self.engine.get(read_at) => engine.map_err(|why| Stop::Ours(OurFailure::ContainerStart(why))),
            () = cancel.token.cancelled() => Err(Stop::Ours(OurFailure::Cancelled)),
        };
        let trial = Trial { bridge: self.clone(), request: Arc::new(request), route, engine };
        if let Some(store) = &self.store {
            if trial.engine.is_ok()
                && !cancel.token.is_cancelled()
                && let Some(stored) =
                    store.resume(&trial.request, agent::name(&trial.request), &trial.fingerprint()).await?
            {
                return Ok(Admitted::Stored(Box::new(stored)));
            }
            self.models.check_key(&trial.route, &trial.request)?;
        }
        trial.engine.iter().try_for_each(|engine| check_engine(engine, &trial.request))?;
        Ok(Admitted::Run(trial))
    }

    /// For `exec`, which adds a session to a cell whatever is stored for it.
    pub async fn admit_session(self: &Arc<Self>, request: Request) -> Result<Trial, Rejection> {
        let route = check(&self.models.routes, &request)?;
        self.models.check_key(&route, &request)?;
        let engine = self.engine.get(Instant::now()).await.map_err(|why| Stop::Ours(OurFailure::ContainerStart(why)));
        engine.iter().try_for_each(|engine| check_engine(engine, &request))?;
        Ok(Trial { bridge: self.clone(), request: Arc::new(request), route, engine })
    }

    /// The request's `configuration.json`. It needs the engine, but no key.
    pub async fn configuration(self: &Arc<Self>, request: Request) -> Result<Result<serde_json::Value, Rejection>> {
        let route = match check(&self.models.routes, &request) {
            Ok(route) => route,
            Err(rejection) => return Ok(Err(rejection)),
        };
        let engine = self.engine.get(Instant::now()).await.map_err(anyhow::Error::msg)?;
        Ok(Ok(Trial { bridge: self.clone(), request: Arc::new(request), route, engine: Ok(engine) }.configuration()))
    }

    pub async fn close(&self, patience: Duration) {
        if let Some(store) = &self.store {
            store.summarize().await;
        }
        self.engine.close(patience).await;
    }
}

/// All that can be judged without an engine, a key or a network.
pub fn check(routes: &Routes, request: &Request) -> Result<Arc<Route>, Rejection> {
    let route = routes.find(&request.route)?;
    check_limits(request)?;
    agent::check(request, &route)?;
    check_bound_package(request)?;
    Ok(route)
}

fn check_limits(request: &Request) -> Result<(), Rejection> {
    let limits = &request.limits;
    let refuse = |detail: String| Err(UnsupportedLimits.because(detail));
    if limits.cpu < 0.01 {
        return refuse(format!("limits.cpu: is {}, and Docker needs at least 0.01", limits.cpu));
    }
    // Beside the guest: a shell, and one program that it starts.
    let least_pids = if matches!(request.agent.kind, AgentKind::Completion { .. }) { 1 } else { 3 };
    if limits.pids < least_pids {
        return refuse(format!("limits.pids: is {}, and this agent needs at least {least_pids}", limits.pids));
    }
    // With under 1 MiB free, a trial ends as `storage_exhausted`.
    let needed_mb = request.package.bytes_on_tmpfs().div_ceil(MIB) + 1;
    if needed_mb > limits.submission_mb().into() {
        return refuse(format!(
            "limits.storage_mb: is {}, half of which is /submission, and the repository needs {needed_mb} MiB there; \
             raise it to at least {}",
            limits.storage_mb,
            2 * needed_mb
        ));
    }
    Ok(())
}

fn check_engine(engine: &Engine, request: &Request) -> Result<(), Rejection> {
    let (limits, image) = (&request.limits, engine.image_id());
    if let Some(bound) =
        request.exchange.as_ref().map(|exchange| exchange.image_digest()).filter(|bound| *bound != image)
    {
        let detail = format!("exchange.binding.image_digest: is {bound}, but the image in use is {image}; see --image");
        return Err(ImageMismatch.because(detail));
    }
    if limits.cpu > engine.cpus.into() {
        return Err(
            UnsupportedLimits.because(format!("limits.cpu: is {}, and the engine has {}", limits.cpu, engine.cpus))
        );
    }
    if limits.memory_mb > engine.memory_mb {
        let detail = format!("limits.memory_mb: is {}, and the engine has {}", limits.memory_mb, engine.memory_mb);
        return Err(UnsupportedLimits.because(detail));
    }
    Ok(())
}
