//! The phases that every agent goes through: prepare, act, capture, grade, tear down.
//!
//! While the agent acts, `Model` reserves each call's money and holds the clock for failed calls, and the sandbox
//! reports its own time. An interrupted trial goes through the same phases, with `Model` serving its journaled answers.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::admitted::Trial;
use super::cancel::{Cancel, LastStep};
use super::grading::{Grader, Grading};
use super::panics;
use super::runtime::Runtime;
use super::slots::{Job, JobTicket};
use super::verdict::{self, Aftermath, AgentRun, FinalState, Terms};
use crate::agent::{self, Actor, Console, Notes, Session};
use crate::clock::Clock;
use crate::contract::{AgentKind, Effective, ModelFailure, OurFailure, Stop};
use crate::evidence::{Record, Timings};
use crate::frames::{Halt, SetAgentEnv};
use crate::model::Model;
use crate::sandbox::{Logs, Loss, MemoryAlarm, Permits, Plan, QueuedPackage, Removal, Sandbox};
use crate::tree::{Capture, WorkingCopy};

pub struct Pipeline<'a> {
    trial: &'a Trial,
    runtime: &'a Runtime,
    cancel: &'a Cancel,
    clock: Arc<Clock>,
    sandbox: Sandbox,
    model: Arc<Model>,
}

/// All that happened to a trial that left the queue.
pub struct Course {
    /// `Ok` is a candidate.
    pub verdict: Result<(), Stop>,
    /// `None` if the agent never started.
    pub work: Option<Work>,
    pub effective: Effective,
    pub model: Arc<Model>,
}

/// What the agent did, and what came of it.
pub struct Work {
    pub run: AgentRun,
    pub notes: Notes,
    pub session: Session,
    pub logs: Logs,
    /// During the agent's work.
    pub oom_kills: u64,
    /// `None` if the working copy could not be read.
    pub capture: Option<Capture>,
    /// `None` if the trial has no verifier, or had failed for a reason of ours by then.
    pub grading: Option<Grading>,
    pub timings: Timings,
}

/// A sandbox that an agent can start in.
struct Ready {
    working_copy: WorkingCopy,
    took: Duration,
}

impl<'a> Pipeline<'a> {
    /// The sandbox starts at once. The clock does not.
    pub fn start(
        trial: &'a Trial,
        runtime: &'a Runtime,
        plan: Plan,
        package: Option<Arc<QueuedPackage>>,
        permits: Permits,
        record: Arc<Record>,
        cancel: &'a Cancel,
    ) -> Self {
        let Trial { bridge, request, vetted, .. } = trial;
        let clock = Arc::new(Clock::new(request.limits.timeout()));
        let sandbox = Sandbox::start(runtime.engine.clone(), plan, package, clock.clone(), permits);
        let model =
            Model::new(&bridge.models, vetted.route.clone(), request, record, clock.clone(), cancel.token.clone());
        Self { trial, runtime, cancel, clock, sandbox, model }
    }

    /// Also returns the job, if the next trial has to wait until this one's result is stored.
    pub async fn run(self, ticket: JobTicket, console: Option<Console>) -> (Course, Option<Job>) {
        // However the work ends, what follows it must not be skipped: money may be spent, and a container exists.
        let (work, job) = match panics::catch(self.work(ticket, console)).await {
            Ok((work, job)) => (Ok(work), Some(job)),
            Err(failure) => (Err(failure), None),
        };
        let (aftermath, job) = self.tear_down(job, work.as_ref().ok()).await;
        let verdict = match &work {
            Ok(work) => verdict::decide(&work.run, &aftermath, &self.terms()),
            Err(failure) => Err(failure.clone().into()),
        };
        let effective = self.sandbox.effective(&aftermath.removal);
        (Course { verdict, work: work.ok(), effective, model: self.model }, job)
    }

    async fn work(&self, ticket: JobTicket, console: Option<Console>) -> Result<(Work, Job), OurFailure> {
        let is_replay = self.trial.bridge.models.replaying() && console.is_none();
        let session = if is_replay { Session::fixed() } else { Session::now() };

        let (ready, job) = self.prepare_and_wait_for_job(ticket, &session).await?;
        let actor = self.actor(&session, &ready.working_copy);
        let ((ending, notes), agent_time) = timed(self.act(&actor, console)).await;
        let ((final_state, capture), capture_time) = timed(self.capture(&actor)).await;
        let run = self.describe_run(ending, &notes, final_state);
        let logs = self.sandbox.take_logs();
        let oom_kills = self.sandbox.oom_kills();
        let (grading, verify_time) = timed(self.grade(&run)).await;

        let timings = Timings::new(ready.took, agent_time, capture_time, grading.is_some().then_some(verify_time));
        Ok((Work { run, notes, session, logs, oom_kills, capture, grading, timings }, job))
    }

    /// The sandbox is made ready while the trial still waits for one of the `--jobs`.
    async fn prepare_and_wait_for_job(&self, ticket: JobTicket, session: &Session) -> Result<(Ready, Job), OurFailure> {
        let job = async { Ok(ticket.wait().await) };
        let both = async { tokio::try_join!(self.prepare(session), job) };
        let Some(both) = self.cancel.token.run_until_cancelled(both).await else { return Err(OurFailure::Cancelled) };
        let both = both?;
        // Nothing new is paid for that could not be stored.
        match self.trial.bridge.store.as_ref().and_then(|store| store.failure()) {
            Some(why) => Err(OurFailure::Exception("output_directory", why.into())),
            None => Ok(both),
        }
    }

    async fn prepare(&self, session: &Session) -> Result<Ready, OurFailure> {
        let (request, sandbox) = (&self.trial.request, &self.sandbox);
        let started = Instant::now();
        let observed = sandbox.check_limits().await?;
        let needs_shell = matches!(request.agent.kind, AgentKind::Repository(_)) || request.verifier.is_some();
        if needs_shell && !observed.has_shell {
            let why = "the repository agent and a verifier need bash or sh; pass an --image that has one";
            return Err(OurFailure::ContainerStart(format!("{why}, such as python:3.13")));
        }
        sandbox.install_package(&request.package).await?;
        // Before `.bashrc` can change a file, since the patch has to apply to the image.
        let working_copy = WorkingCopy::find(sandbox, request).await.map_err(Loss::into_start_failure)?;

        let mut env = Vec::new();
        // The oracle gets the image's plain variables, as it does in Harbor.
        if request.environment.in_place() && request.agent.calls_a_model() {
            env = sandbox.shell_variables(observed.has_bashrc).await?;
        }
        env.extend(agent::env(request, session));
        if !env.is_empty() {
            sandbox.set_up(SetAgentEnv(env)).await?;
        }
        Ok(Ready { working_copy, took: started.elapsed() })
    }

    /// `Ok` if the agent submitted.
    async fn act(&self, actor: &Actor<'_>, console: Option<Console>) -> (Result<(), Stop>, Notes) {
        panics::if_a_test_asks(&self.trial.request.cell);
        let mut notes = Notes::default();
        self.clock.start();
        let ending = tokio::select! {
            biased;
            _ = self.cancel.noticed() => Err(OurFailure::Cancelled.into()),
            loss = self.sandbox.lost() => Err(loss.into()),
            // Before the agent, so that a command which overran the deadline is not followed by a paid call.
            () = self.clock.expired() => Err(ModelFailure::Deadline.into()),
            ending = actor.act(&mut notes, console) => ending,
        };
        (ending, notes)
    }

    /// Ends the agent's processes, and reads its working copy.
    async fn capture(&self, actor: &Actor<'_>) -> (FinalState, Option<Capture>) {
        log::debug!("{}: the agent ended; reading the working copy", self.trial.request.cell);
        let _deadline_was_the_agents = self.clock.hold();
        self.cancel.within_grace(LastStep::CollectLogs, actor.wrap_up()).await;
        let read = async {
            let vitals = self.sandbox.demand(Halt).await?;
            Ok((vitals, actor.working_copy.capture(&self.sandbox).await?))
        };
        match self.cancel.within_grace(LastStep::Capture, read).await {
            Some(Ok((vitals, capture))) => {
                (FinalState::Read { vitals, offence: capture.offence.clone() }, Some(capture))
            }
            Some(Err(loss)) => (FinalState::Lost(loss), None),
            None => (FinalState::Cancelled, None),
        }
    }

    /// A trial is graded however its agent did, unless it is unscored anyway.
    async fn grade(&self, run: &AgentRun) -> Option<Grading> {
        let verifier = self.trial.request.verifier.as_ref()?;
        if let Err(Stop::Ours(_)) = verdict::decide(run, &Aftermath::UNEVENTFUL, &self.terms()) {
            return None;
        }
        let grader = Grader { verifier, runtime: self.runtime, agents_sandbox: &self.sandbox };
        let grading = self.cancel.token.run_until_cancelled(grader.grade(&run.final_state)).await;
        Some(grading.unwrap_or_else(|| Grading::failed(OurFailure::Cancelled)))
    }

    /// Removes the sandbox, and meanwhile waits for the cost of any call that the agent left behind.
    async fn tear_down(&self, job: Option<Job>, work: Option<&Work>) -> (Aftermath, Option<Job>) {
        let settle = async {
            let late_fault = self.model.settle().await;
            // The next trial need not wait for this one's removal, unless it has to know that this one was stored.
            (late_fault, job.filter(|_| self.trial.bridge.store.is_some()))
        };
        let remove = self.cancel.within_grace(LastStep::Remove, self.sandbox.remove());
        let ((late_fault, job), removal) = tokio::join!(settle, remove);
        let removal = removal.unwrap_or(Removal::NotAwaited);
        log::debug!("{}: removal of the sandbox: {removal:?}", self.trial.request.cell);
        let grading_failure = work.and_then(|work| work.grading.as_ref()?.rewards.clone().err());
        let memory_alarm_rang = self.sandbox.plan.memory_alarm.as_ref().is_some_and(MemoryAlarm::has_rung);
        (Aftermath { late_fault, grading_failure, removal, memory_alarm_rang }, job)
    }

    fn actor<'b>(&'b self, session: &'b Session, working_copy: &'b WorkingCopy) -> Actor<'b> {
        let Self { trial, model, sandbox, clock, .. } = self;
        Actor { request: &trial.request, model, sandbox, clock, session, working_copy }
    }

    fn describe_run(&self, ending: Result<(), Stop>, notes: &Notes, final_state: FinalState) -> AgentRun {
        AgentRun {
            ending,
            final_state,
            has_untold_oom_kill: self.sandbox.oom_kills() > notes.oom_kills_known,
            asked_the_model: self.model.record().trajectory().usage().is_some(),
        }
    }

    fn terms(&self) -> Terms {
        Terms::of(&self.trial.request)
    }
}

async fn timed<T>(phase: impl Future<Output = T>) -> (T, Duration) {
    let started = Instant::now();
    (phase.await, started.elapsed())
}
