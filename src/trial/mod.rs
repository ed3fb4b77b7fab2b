//! The one pipeline that every agent goes through: start, observe, act, capture, tear down, report.

mod admission;
mod cancel;
mod fingerprint;
mod slots;
mod verdict;

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use admission::{Admitted, Bridge, Settings, check};
pub use cancel::Cancel;
use futures_util::FutureExt;
use serde_json::{Value, json};
use tokio::sync::OwnedSemaphorePermit;

use crate::agent::{self, Actor, Console, Notes, Session};
use crate::clock::Clock;
use crate::contract::{AgentKind, Effective, Identity, ModelFailure, OurFailure, Ref, Request, Stop, TrialResult};
use crate::evidence::{Record, Report, assemble};
use crate::frames::{self, Vitals};
use crate::model::{Model, Route};
use crate::sandbox::{self, Engine, Loss, Parcel, Room, Sandbox};
use crate::tree::{self, Capture};

/// A request that was admitted.
pub struct Trial {
    bridge: Arc<Bridge>,
    request: Arc<Request>,
    route: Arc<Route>,
    engine: Result<Arc<Engine>, Stop>,
}

/// What happened, step by step. Whatever ends a trial early leaves the later members empty.
#[derive(Default)]
struct Story {
    effective: Effective,
    /// `None` if the agent never started.
    act: Option<Result<(), Stop>>,
    notes: Notes,
    end: Option<Result<(Vitals, Capture), Loss>>,
    oom_kills: u64,
    /// Before the agent, or in the bridge itself.
    interruption: Option<Stop>,
    late_fault: Option<Stop>,
    /// `None` if a cancel did not wait for it.
    removal: Option<Result<(), String>>,
    timings: Vec<(&'static str, Duration)>,
}

impl Trial {
    /// `on_start` is called when the trial leaves the queue. A `console` makes it a session of `exec`.
    pub async fn run(self, cancel: Cancel, console: Option<Console>, on_start: impl FnOnce()) -> TrialResult {
        let parcel = match &self.engine {
            Ok(engine) => Parcel::queue(engine.clone(), self.request.clone()),
            Err(stop) => return self.never_started(stop.clone(), true),
        };
        let (room, record) = match self.leave_queue(&cancel, console.is_none()).await {
            Ok(started) => started,
            Err(stop) => {
                return self.never_started(stop, cancel.within_grace(1.0, parcel.discard()).await == Some(Ok(())));
            }
        };
        on_start();
        // Boxed, so that the thousands of trials that wait above stay small.
        let (report, _job) = Box::pin(self.attend(parcel, room, &record, &cancel, console)).await;
        let finish = tokio::task::spawn_blocking(move || {
            let result = assemble_or_own_up(&self.request, &report);
            record.attempt.iter().for_each(|attempt| attempt.finish(&self.request, &report, &result));
            result
        });
        finish.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
    }

    async fn leave_queue(&self, cancel: &Cancel, resumable: bool) -> Result<(Room, Arc<Record>), Stop> {
        let engine = self.engine.as_ref().map_err(Stop::clone)?;
        let room = tokio::select! {
            biased;
            () = cancel.noticed() => return Err(Stop::Ours(OurFailure::Cancelled)),
            room = self.bridge.slots.seat(engine, &self.request.limits) => room,
        };
        let attempt = match &self.bridge.store {
            Some(store) => Some(store.begin(&self.request, self.fingerprint(), resumable).await),
            None => None,
        };
        let attempt = attempt.transpose().map_err(|why| Stop::Ours(OurFailure::Exception("output_directory", why)))?;
        Ok((room, Arc::new(Record::new(attempt))))
    }

    async fn attend(
        &self,
        parcel: Arc<Parcel>,
        room: Room,
        record: &Arc<Record>,
        cancel: &Cancel,
        console: Option<Console>,
    ) -> (Report, Option<OwnedSemaphorePermit>) {
        let (request, models) = (&self.request, &self.bridge.models);
        let clock = Arc::new(Clock::new(request.limits.timeout()));
        let sandbox = Sandbox::start(parcel, clock.clone(), room);
        let model =
            Model::new(models, self.route.clone(), request, record.clone(), clock.clone(), cancel.token.clone());
        let session = if models.replaying() && console.is_none() { Session::fixed() } else { Session::now() };
        let agent = Actor { request, model: &model, sandbox: &sandbox, clock: &clock, session: &session };

        let mut story = Story::default();
        let mut job = None;
        let steps = async {
            // The sandbox is made ready while the trial still waits for a job.
            let turn = async { Ok(self.bridge.slots.job().await) };
            let ready = async { tokio::try_join!(self.prepare(&agent, &mut story), turn) };
            job = cancel.token.run_until_cancelled(ready).await.ok_or(Stop::Ours(OurFailure::Cancelled))??.1;
            if let Some(why) = self.bridge.store.as_ref().and_then(|store| store.failure()) {
                return Err(Stop::Ours(OurFailure::Exception("output_directory", why.into())));
            }
            clock.start();
            self.work(&agent, &clock, cancel, console, &mut story).await;
            Ok(())
        };
        let ended = AssertUnwindSafe(steps).catch_unwind().await;
        story.interruption = ended.unwrap_or_else(|panic| Err(verdict::panicked(&*panic))).err();
        story.oom_kills = sandbox.oom_kills();

        let settle = async {
            let late_fault = model.settle().await;
            // The next trial need not wait for this one's teardown, unless it has to know that this one was stored.
            job.take_if(|_| record.attempt.is_none());
            late_fault
        };
        (story.late_fault, story.removal) = tokio::join!(settle, cancel.within_grace(1.0, sandbox.remove()));
        log::debug!("{}: removal of the sandbox: {:?}", request.cell, story.removal);
        (self.report(story, &agent), job)
    }

    async fn prepare(&self, agent: &Actor<'_>, story: &mut Story) -> Result<(), Stop> {
        let started = Instant::now();
        let observed = agent.sandbox.prepare(&self.request, agent.env()).await?;
        story.timings.push(("start_s", started.elapsed()));
        story.effective = sandbox::effective(&observed, &self.request.places());
        sandbox::verify(&observed, &self.request.limits)?;
        if matches!(self.request.agent.kind, AgentKind::Repository(_)) && !observed.has_shell {
            let why = "the repository agent needs bash or sh; pass an --image that has one, such as python:3.13";
            return Err(Stop::Ours(OurFailure::ContainerStart(why.into())));
        }
        Ok(())
    }

    async fn work(
        &self,
        agent: &Actor<'_>,
        clock: &Clock,
        cancel: &Cancel,
        console: Option<Console>,
        story: &mut Story,
    ) {
        #[cfg(debug_assertions)]
        assert!(
            std::env::var("PIER_BRIDGE_PANIC_IN").as_deref() != Ok(self.request.cell.as_str()),
            "a test asked for it"
        );
        let (sandbox, started) = (agent.sandbox, Instant::now());
        story.act = Some(tokio::select! {
            biased;
            () = cancel.noticed() => Err(Stop::Ours(OurFailure::Cancelled)),
            loss = sandbox.lost() => Err(loss.into()),
            act = agent.act(&mut story.notes, console) => act,
            () = clock.expired() => Err(Stop::Model(ModelFailure::Deadline)),
        });
        story.timings.push(("agent_s", started.elapsed()));
        log::debug!("{}: the agent ended; reading the working copy", self.request.cell);

        // The deadline is the agent's; the guest's lease must last through what follows.
        let (_stopped, started) = (clock.hold(), Instant::now());
        cancel.within_grace(0.3, agent.wrap_up()).await;
        let end = async {
            let vitals = sandbox.demand(frames::Halt).await?;
            Ok((vitals, tree::read(sandbox, &self.request).await?))
        };
        story.end = cancel.within_grace(0.5, end).await;
        story.timings.push(("capture_s", started.elapsed()));
    }

    fn report(&self, story: Story, agent: &Actor<'_>) -> Report {
        let mut report = self.blank_report(verdict::judge(&story, &self.request));
        report.trajectory = std::mem::take(&mut *agent.model.record.trajectory());
        report.trajectory.timed_out = story.act == Some(Err(Stop::Model(ModelFailure::Deadline)));
        report.effective = Effective { teardown_completed: story.removal == Some(Ok(())), ..story.effective };
        let mut facts = json!({"summary": story.notes.summary, "oom_kills": story.oom_kills});
        let (vitals, capture) = story.end.and_then(Result::ok).unzip();
        if self.bridge.models.replaying() {
            facts["first_divergence"] = agent.model.first_divergence().map(|call| json!({"call": call})).into();
        } else {
            let seconds = |(name, time): (&str, Duration)| (name.to_owned(), (time.as_millis() as f64 / 1000.0).into());
            facts["timings"] = Value::Object(story.timings.into_iter().map(seconds).collect());
            facts["peak_memory_bytes"] = vitals.and_then(|vitals| vitals.peak_memory_bytes).into();
        }
        if let (AgentKind::Command { argv }, Some(_)) = (&self.request.agent.kind, &story.act) {
            report.logs = agent.session.files(agent.sandbox.take_logs(), &report.agent_name, argv, &story.notes);
            report.session = Some(agent.session.0.clone());
            facts["session"] = agent.session.0.as_str().into();
            facts["agent_exit_status"] = story.notes.exit_status.into();
        }
        let (was_read, capture) = (capture.is_some(), capture.unwrap_or_default());
        facts["left_out"] = capture.left_out.into();
        report.facts.extend(facts.as_object_mut().map(std::mem::take).unwrap_or_default());
        let submission = was_read.then_some(capture.submission);
        Report { submission, rejected: capture.rejected, output: story.notes.output, ..report }
    }

    /// `configuration.json`.
    pub fn configuration(&self) -> Value {
        self.blank_report(None).configuration
    }

    fn never_started(&self, stop: Stop, teardown_completed: bool) -> TrialResult {
        let effective = Effective { teardown_completed, ..Effective::default() };
        assemble(&self.request, &Report { effective, ..self.blank_report(Some(stop)) })
    }

    fn blank_report(&self, stop: Option<Stop>) -> Report {
        let agent_name = agent::name(&self.request).to_owned();
        let facts =
            [("agent".into(), agent_name.as_str().into()), ("replayed".into(), self.bridge.models.replaying().into())];
        let mut configuration = self.as_asked();
        configuration["cell_id"] = json!(self.request.cell);
        configuration["route"] = json!(*self.route);
        configuration["prompts"] = agent::prompt_digests(&self.request);
        configuration["identity"] = json!(self.image().cloned().map(Identity::with_image));
        configuration["bridge_version"] = env!("CARGO_PKG_VERSION").into();
        let halt = self.bridge.models.halt().map(|halt| ("halt".into(), json!(halt)));
        Report { stop, agent_name, configuration, facts: facts.into_iter().chain(halt).collect(), ..Report::default() }
    }

    fn image(&self) -> Option<&Ref> {
        self.engine.as_deref().ok().map(Engine::image_id)
    }

    /// The request, resolved.
    fn as_asked(&self) -> Value {
        let Request { route, limits, network_policy, package, agent, .. } = &*self.request;
        json!({
            "package_digest": package.digest,
            "route": route,
            "limits": limits,
            "network_policy": network_policy,
            "agent": agent,
        })
    }

    /// What a stored result must agree with to stand in for this trial.
    fn fingerprint(&self) -> Ref {
        let image = self.image().cloned().unwrap_or_else(|| Ref::of(""));
        fingerprint::fingerprint(&self.request, &image, None, self.bridge.models.replaying())
    }
}

/// Even a bug in the evidence must not hide what was spent.
fn assemble_or_own_up(request: &Request, report: &Report) -> TrialResult {
    std::panic::catch_unwind(AssertUnwindSafe(|| assemble(request, report))).unwrap_or_else(|panic| TrialResult {
        usage: report.trajectory.usage(),
        effective: report.effective.clone(),
        ..crashed(request.cell.clone(), &*panic)
    })
}

pub fn crashed(cell_id: crate::contract::CellId, panic: &(dyn std::any::Any + Send)) -> TrialResult {
    let outcome = verdict::panicked(panic).into_outcome();
    TrialResult { cell_id, outcome, usage: None, effective: Effective::default(), artifacts: Default::default() }
}
