//! Looks up what a checked request needs, and refuses it, before any spend, if it cannot have that.

use std::sync::Arc;
use std::time::Instant;

use serde_json::Value;

use super::admitted::{Trial, Vetted};
use super::bridge::Bridge;
use super::cancel::Cancel;
use super::checks::{check, check_bound_image, check_engine_has_room, check_first_call, check_for_a_live_run};
use super::configuration::configuration;
use super::fingerprint::fingerprint;
use super::runtime::Whereabouts;
use crate::agent;
use crate::contract::{OurFailure, Rejection, Request, TrialResult};
use crate::evidence::Store;
use crate::model::Refusal;

pub enum Admission {
    Run(Trial),
    /// The output directory already has its result.
    Stored(Box<TrialResult>),
}

impl Bridge {
    /// `read_at` is when the line was read. It never waits for a pull.
    pub async fn admit(
        self: &Arc<Self>,
        request: Request,
        vetted: Vetted,
        read_at: Instant,
        cancel: &Cancel,
    ) -> Result<Admission, Rejection> {
        match &self.store {
            Some(_) => Store::check_name(&request.cell)?,
            None => self.check_can_spend(&request, &vetted)?,
        }
        let whereabouts = tokio::select! {
            biased;
            whereabouts = self.locate(&request, read_at) => whereabouts,
            () = cancel.token.cancelled() => Err(OurFailure::Cancelled),
        };
        let mut trial = self.new_trial(request, vetted, &whereabouts);
        if self.store.is_some() {
            if !cancel.token.is_cancelled()
                && let Some(stored) = trial.stored_result().await?
            {
                return Ok(Admission::Stored(Box::new(stored)));
            }
            // Only now, since a stored cell needs no key.
            self.check_can_spend(&trial.request, &trial.vetted)?;
        }
        check_bound_image(&trial)?;
        if let Ok(whereabouts) = whereabouts {
            check_engine_has_room(&trial.request, &whereabouts.engine)?;
            trial.order_images(whereabouts);
        }
        Ok(Admission::Run(trial))
    }

    /// For `exec`, which adds a session to a cell whatever is stored for it. It does wait for a pull.
    pub async fn admit_session(self: &Arc<Self>, request: Request) -> Result<Trial, Rejection> {
        let vetted = check(&self.models.routes, &request)?;
        self.check_can_spend(&request, &vetted)?;
        let whereabouts = self.locate(&request, Instant::now()).await;
        let mut trial = self.new_trial(request, vetted, &whereabouts);
        if let Ok(whereabouts) = whereabouts {
            check_engine_has_room(&trial.request, &whereabouts.engine)?;
            trial.order_images(whereabouts);
            trial.receive_images().await;
        }
        check_bound_image(&trial)?;
        Ok(trial)
    }

    /// The request's `configuration.json`. It needs the engine, whose absence is the outer error, but no key.
    pub async fn configuration(self: &Arc<Self>, request: Request) -> Result<Result<Value, Rejection>, OurFailure> {
        let check = if self.models.replaying() { check } else { check_for_a_live_run };
        let vetted = match check(&self.models.routes, &request) {
            Ok(vetted) => vetted,
            Err(rejection) => return Ok(Err(rejection)),
        };
        let whereabouts = self.locate(&request, Instant::now()).await;
        let mut trial = self.new_trial(request, vetted, &whereabouts);
        if trial.runtime.is_err() {
            trial.order_images(whereabouts?);
            trial.receive_images().await;
        }
        match &trial.runtime {
            Ok(_) => Ok(Ok(configuration(&trial))),
            Err(failure) => Err(failure.clone()),
        }
    }

    fn check_can_spend(&self, request: &Request, vetted: &Vetted) -> Result<(), Rejection> {
        if self.models.replaying() {
            return Ok(());
        }
        self.models.check_key(&vetted.route, request)?;
        check_first_call(request, vetted)
    }

    async fn locate(&self, request: &Request, waiting_since: Instant) -> Result<Whereabouts, OurFailure> {
        let engine = self.engine.get(waiting_since).await.map_err(OurFailure::ContainerStart)?;
        let locate = async |name: Option<&str>| {
            engine.locate(name).await.map_err(|error| OurFailure::ContainerStart(format!("{error:#}")))
        };
        let image = locate(request.environment.image.as_deref().or(self.image.as_deref())).await?;
        let verifier_image = match request.separate_verifier().and_then(|verifier| verifier.image.as_deref()) {
            Some(name) => Some(locate(Some(name)).await?),
            None => None,
        };
        Ok(Whereabouts { engine, image, verifier_image })
    }

    /// Settles what the request left to the image or to a recording.
    fn new_trial(
        self: &Arc<Self>,
        mut request: Request,
        vetted: Vetted,
        whereabouts: &Result<Whereabouts, OurFailure>,
    ) -> Trial {
        if self.models.recorded_by_first_release(&request.cell) {
            request.rules = request.rules.as_first_released();
        }
        if self.models.replaying() {
            request.rules.continues = false;
        }
        let runtime = whereabouts.as_ref().map_err(OurFailure::clone).and_then(Whereabouts::known_runtime);
        let mut trial = Trial { bridge: self.clone(), request: Arc::new(request), vetted, runtime, pull: None };
        trial.settle_workdir();
        trial
    }
}

impl Trial {
    async fn stored_result(&self) -> Result<Option<TrialResult>, Rejection> {
        let (Some(store), Ok(runtime)) = (&self.bridge.store, &self.runtime) else { return Ok(None) };
        store.resume(&self.request, agent::name(&self.request), &fingerprint(self, runtime)).await
    }

    fn order_images(&mut self, whereabouts: Whereabouts) {
        if !whereabouts.to_borrow().is_empty() {
            self.pull = Some(self.bridge.pulls.join(whereabouts));
        }
    }

    async fn receive_images(&mut self) {
        let Some(pull) = &self.pull else { return };
        self.runtime = pull.runtime().await;
        self.settle_workdir();
    }

    /// The rest of `admit`, for a trial whose image had to be pulled. `Some` is its stored result after all.
    pub(super) async fn admit_after_pull(&mut self) -> Result<Option<TrialResult>, OurFailure> {
        let Some(pull) = &self.pull else { return Ok(None) };
        pull.turn().await;
        self.check_run_goes_on().await?;
        self.receive_images().await;
        // The line was accepted, so it is owed a result, and this one is neither stored nor scored.
        let too_late = |rejection: Rejection| OurFailure::ContainerStart(rejection.detail);
        check_bound_image(self).map_err(too_late)?;
        self.stored_result().await.map_err(too_late)
    }

    /// A run that has stopped must not pull hundreds of images, only to fail on each. Failing here gives up the pull.
    async fn check_run_goes_on(&self) -> Result<(), OurFailure> {
        let Self { bridge, request, vetted, .. } = self;
        if let Some(why) = bridge.store.as_ref().and_then(|store| store.failure()) {
            return Err(OurFailure::Exception("output_directory", why.into()));
        }
        if !request.agent.calls_a_model() {
            return Ok(());
        }
        let not_pulled =
            |fault, why: &str| Err(OurFailure::Fault(fault, format!("{why}, so the image was not pulled")));
        if let Some(fault) = bridge.models.halt() {
            return not_pulled(fault, "--halt has stopped all spending");
        }
        // Its journal may have every answer that it needs.
        if let Some(store) = &bridge.store
            && store.has_begun(&request.cell).await
        {
            return Ok(());
        }
        match bridge.models.refusal_of_first_call(&vetted.route, request, vetted.first_request_bytes) {
            Some(Refusal { fault, why }) => not_pulled(fault, &why),
            None => Ok(()),
        }
    }

    fn settle_workdir(&mut self) {
        let Ok(runtime) = &self.runtime else { return };
        if self.request.environment.in_place() && self.request.environment.workdir.is_none() {
            let request = Arc::get_mut(&mut self.request).expect("nothing has it before the trial's image is known");
            request.environment.workdir = Some(runtime.image.workdir.clone());
        }
    }
}
