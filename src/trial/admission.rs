//! Looks up what a checked request needs, and refuses it, before any spend, if it cannot have that.

use std::sync::Arc;
use std::time::Instant;

use serde_json::Value;

use super::admitted::{Runtime, Trial};
use super::bridge::Bridge;
use super::cancel::Cancel;
use super::checks::{check, check_first_call, check_for_a_live_run, check_runtime};
use super::configuration::configuration;
use super::fingerprint::fingerprint;
use crate::agent;
use crate::contract::{OurFailure, Rejection, Request, TrialResult};
use crate::evidence::Store;
use crate::model::Route;

pub enum Admitted {
    Run(Trial),
    /// The output directory already has its result.
    Stored(Box<TrialResult>),
}

impl Bridge {
    /// `read_at` is when the line was read.
    pub async fn admit(
        self: &Arc<Self>,
        request: Request,
        route: Arc<Route>,
        read_at: Instant,
        cancel: &Cancel,
    ) -> Result<Admitted, Rejection> {
        match &self.store {
            Some(_) => Store::check_name(&request.cell)?,
            None => self.check_can_spend(&request, &route)?,
        }
        let runtime = tokio::select! {
            biased;
            runtime = self.find_runtime(&request, read_at) => runtime,
            () = cancel.token.cancelled() => Err(OurFailure::Cancelled),
        };
        let trial = self.new_trial(request, route, runtime);
        if let Some(store) = &self.store {
            if let Ok(runtime) = &trial.runtime
                && !cancel.token.is_cancelled()
            {
                let fingerprint = fingerprint(&trial, runtime);
                if let Some(stored) = store.resume(&trial.request, agent::name(&trial.request), &fingerprint).await? {
                    return Ok(Admitted::Stored(Box::new(stored)));
                }
            }
            // Only now, since a stored cell needs no key.
            self.check_can_spend(&trial.request, &trial.route)?;
        }
        check_runtime(&trial)?;
        Ok(Admitted::Run(trial))
    }

    /// For `exec`, which adds a session to a cell whatever is stored for it.
    pub async fn admit_session(self: &Arc<Self>, request: Request) -> Result<Trial, Rejection> {
        let route = check(&self.models.routes, &request)?;
        self.check_can_spend(&request, &route)?;
        let runtime = self.find_runtime(&request, Instant::now()).await;
        let trial = self.new_trial(request, route, runtime);
        check_runtime(&trial)?;
        Ok(trial)
    }

    /// The request's `configuration.json`. It needs the engine, whose absence is the outer error, but no key.
    pub async fn configuration(self: &Arc<Self>, request: Request) -> Result<Result<Value, Rejection>, OurFailure> {
        let check = if self.models.replaying() { check } else { check_for_a_live_run };
        let route = match check(&self.models.routes, &request) {
            Ok(route) => route,
            Err(rejection) => return Ok(Err(rejection)),
        };
        let runtime = self.find_runtime(&request, Instant::now()).await?;
        Ok(Ok(configuration(&self.new_trial(request, route, Ok(runtime)))))
    }

    fn check_can_spend(&self, request: &Request, route: &Route) -> Result<(), Rejection> {
        if self.models.replaying() {
            return Ok(());
        }
        self.models.check_key(route, request)?;
        check_first_call(request, route)
    }

    async fn find_runtime(&self, request: &Request, waiting_since: Instant) -> Result<Runtime, OurFailure> {
        let engine = self.engine.get(waiting_since).await.map_err(OurFailure::ContainerStart)?;
        let find = async |name: Option<&str>| {
            engine.image(name).await.map_err(|error| OurFailure::ContainerStart(format!("{error:#}")))
        };
        let image = find(request.environment.image.as_deref().or(self.image.as_deref())).await?;
        let verifier_image = match request.separate_verifier().and_then(|verifier| verifier.image.as_deref()) {
            Some(name) => Some(find(Some(name)).await?),
            None => None,
        };
        Ok(Runtime { engine, image, verifier_image })
    }

    /// Settles what the request left to the image or to a recording.
    fn new_trial(
        self: &Arc<Self>,
        mut request: Request,
        route: Arc<Route>,
        runtime: Result<Runtime, OurFailure>,
    ) -> Trial {
        if self.models.recorded_by_first_release(&request.cell) {
            request.rules = request.rules.as_first_released();
        }
        if self.models.replaying() {
            request.rules.continues = false;
        }
        if request.environment.in_place()
            && let Ok(runtime) = &runtime
        {
            request.environment.workdir.get_or_insert_with(|| runtime.image.workdir.clone());
        }
        Trial { bridge: self.clone(), request: Arc::new(request), route, runtime }
    }
}
