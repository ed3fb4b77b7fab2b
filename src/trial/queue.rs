//! What comes before and after the pipeline: the waits for an image and a sandbox, and the storing of the result.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::admitted::Trial;
use super::cancel::{Cancel, LastStep};
use super::fingerprint::fingerprint;
use super::memory::Need;
use super::pipeline::Pipeline;
use super::runtime::Runtime;
use super::slots::Slot;
use super::{panics, report};
use crate::agent::Console;
use crate::contract::{AgentKind, OurFailure, TrialResult};
use crate::evidence::{Record, Report, assemble};
use crate::off_thread::off_thread;
use crate::sandbox::{MemoryAlarm, Plan, Removal};

/// Why an attempt got no sandbox.
struct NoStart {
    failure: OurFailure,
    removal: Removal,
}

impl Trial {
    /// `on_start` is called when the trial leaves the queue. A `console` makes it a session of `exec`.
    pub async fn run(mut self, cancel: Cancel, console: Option<Console>, on_start: impl FnOnce()) -> TrialResult {
        if self.pull.is_some() && console.is_none() {
            let admitted = cancel.token.run_until_cancelled(Box::pin(self.admit_after_pull())).await;
            match admitted.unwrap_or(Err(OurFailure::Cancelled)) {
                Ok(Some(stored)) => return stored,
                Ok(None) => {}
                Err(failure) => self.runtime = Err(failure),
            }
        }
        let alarm = (console.is_none() && self.may_overcommit()).then(MemoryAlarm::default);
        let result = match self.attempt(&cancel, console, alarm.clone(), on_start).await {
            Ok(result) => result,
            Err(NoStart { failure, removal }) => {
                return assemble(&self.request, &report::of_no_start(&self, failure, &removal));
            }
        };
        if !alarm.is_some_and(|alarm| alarm.has_rung()) || cancel.token.is_cancelled() {
            return result;
        }
        log::warn!("{}: {}; it will go on once its memory is certain", self.request.cell, MemoryAlarm::WHY);
        // If that never starts, it is the first result that tells what was spent.
        Box::pin(self.attempt(&cancel, None, None, || {})).await.unwrap_or(result)
    }

    /// Only if a second attempt would pay for no answer again.
    fn may_overcommit(&self) -> bool {
        let Self { bridge, request, .. } = self;
        let is_free = bridge.models.replaying() || !request.agent.calls_a_model();
        let is_installed = matches!(request.agent.kind, AgentKind::Command { .. });
        let continues = bridge.store.is_some() && request.rules.continues && !is_installed;
        bridge.slots.overcommits() && (is_free || continues)
    }

    /// With an `alarm`, its memory is overcommitted.
    async fn attempt(
        &self,
        cancel: &Cancel,
        console: Option<Console>,
        alarm: Option<MemoryAlarm>,
        on_start: impl FnOnce(),
    ) -> Result<TrialResult, NoStart> {
        let runtime = self.runtime.as_ref().map_err(OurFailure::clone)?;
        let mut plan = Plan::for_agent(&self.request, runtime.image.clone());
        plan.memory_alarm = alarm;
        let may_overcommit = plan.memory_alarm.is_some();
        let package = runtime.engine.queue_package(&plan, &self.request);
        let package = package.map_err(|error| OurFailure::ContainerStart(error.to_string()))?;
        let (slot, record) = match self.leave_queue(runtime, cancel, may_overcommit, console.is_none()).await {
            Ok(started) => started,
            Err(failure) => {
                // An upload for another trial may have taken this one's package along.
                let removal = match package {
                    Some(package) => cancel.within_grace(LastStep::Remove, package.discard()).await,
                    None => Some(Removal::Confirmed),
                };
                return Err(NoStart { failure, removal: removal.unwrap_or(Removal::NotAwaited) });
            }
        };
        on_start();

        // Boxed, so that the thousands of trials that wait above stay small.
        let (report, job) = Box::pin(async {
            let pipeline = Pipeline::start(self, runtime, plan, package, slot.permits, record.clone(), cancel);
            let (course, job) = pipeline.run(slot.job, console).await;
            (report::of_course(self, course), job)
        })
        .await;
        drop(slot.surplus);
        let result = self.finish(report, record).await;
        drop(job);
        Ok(result)
    }

    /// `resumable` is false for a session of `exec`, which does not stand for its cell.
    async fn leave_queue(
        &self,
        runtime: &Runtime,
        cancel: &Cancel,
        may_overcommit: bool,
        resumable: bool,
    ) -> Result<(Slot, Arc<Record>), OurFailure> {
        // The agent's sandbox is idle by the time that a separate verifier's works.
        let memory_mb = self.request.all_limits().map(|(_, limits)| limits.memory_mb).max().unwrap_or_default();
        let slot = tokio::select! {
            biased;
            _ = cancel.noticed() => return Err(OurFailure::Cancelled),
            slot = self.bridge.slots.take(&runtime.engine, Need { memory_mb, may_overcommit }) => slot,
        };
        let Some(store) = &self.bridge.store else { return Ok((slot, Arc::new(Record::new(None)))) };
        let attempt = store.begin(&self.request, fingerprint(self, runtime), resumable).await;
        let attempt = attempt.map_err(|why| OurFailure::Exception("output_directory", why))?;
        Ok((slot, Arc::new(Record::new(Some(attempt)))))
    }

    /// Makes the result and stores it, off the async thread.
    async fn finish(&self, report: Report, record: Arc<Record>) -> TrialResult {
        let request = self.request.clone();
        off_thread(move || {
            let result = catch_unwind(AssertUnwindSafe(|| assemble(&request, &report))).unwrap_or_else(|panic| {
                let crashed = panics::crashed(request.cell.clone(), &*panic);
                TrialResult { usage: report.trajectory.usage(), effective: report.effective.clone(), ..crashed }
            });
            if let Some(attempt) = &record.attempt {
                attempt.finish(&request, &report, &result);
            }
            result
        })
        .await
    }
}

impl From<OurFailure> for NoStart {
    fn from(failure: OurFailure) -> Self {
        Self { failure, removal: Removal::Confirmed }
    }
}
