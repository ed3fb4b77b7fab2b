//! What comes before and after the pipeline: the wait for a sandbox, and the storing of the result.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::admitted::{Runtime, Trial};
use super::cancel::{Cancel, LastStep};
use super::fingerprint::fingerprint;
use super::pipeline::Pipeline;
use super::slots::Slot;
use super::{panics, report};
use crate::agent::Console;
use crate::contract::{OurFailure, TrialResult};
use crate::evidence::{Record, Report, assemble};
use crate::sandbox::{Plan, Removal};

impl Trial {
    /// `on_start` is called when the trial leaves the queue. A `console` makes it a session of `exec`.
    pub async fn run(self, cancel: Cancel, console: Option<Console>, on_start: impl FnOnce()) -> TrialResult {
        let runtime = match &self.runtime {
            Ok(runtime) => runtime,
            Err(failure) => return self.never_started(failure.clone(), Removal::Confirmed),
        };
        let plan = Plan::for_agent(&self.request, runtime.image.clone());
        let package = match runtime.engine.queue_package(&plan, &self.request) {
            Ok(package) => package,
            Err(error) => return self.never_started(OurFailure::ContainerStart(error.to_string()), Removal::Confirmed),
        };
        let (slot, record) = match self.leave_queue(runtime, &cancel, console.is_none()).await {
            Ok(started) => started,
            Err(failure) => {
                // An upload for another trial may have taken this one's package along.
                let removal = match package {
                    Some(package) => cancel.within_grace(LastStep::Remove, package.discard()).await,
                    None => Some(Removal::Confirmed),
                };
                return self.never_started(failure, removal.unwrap_or(Removal::NotAwaited));
            }
        };
        on_start();

        // Boxed, so that the thousands of trials that wait above stay small.
        let (report, job) = Box::pin(async {
            let pipeline = Pipeline::start(&self, runtime, plan, package, slot.permits, record.clone(), &cancel);
            let (course, job) = pipeline.run(slot.job, console).await;
            (report::of_course(&self, course), job)
        })
        .await;
        let result = self.finish(report, record).await;
        drop(job);
        result
    }

    /// `resumable` is false for a session of `exec`, which does not stand for its cell.
    async fn leave_queue(
        &self,
        runtime: &Runtime,
        cancel: &Cancel,
        resumable: bool,
    ) -> Result<(Slot, Arc<Record>), OurFailure> {
        // The agent's sandbox is idle by the time that a separate verifier's works.
        let memory_mb = self.request.all_limits().map(|(_, limits)| limits.memory_mb).max().unwrap_or_default();
        let slot = tokio::select! {
            biased;
            _ = cancel.noticed() => return Err(OurFailure::Cancelled),
            slot = self.bridge.slots.take(&runtime.engine, memory_mb) => slot,
        };
        let Some(store) = &self.bridge.store else { return Ok((slot, Arc::new(Record::new(None)))) };
        let attempt = store.begin(&self.request, fingerprint(self, runtime), resumable).await;
        let attempt = attempt.map_err(|why| OurFailure::Exception("output_directory", why))?;
        Ok((slot, Arc::new(Record::new(Some(attempt)))))
    }

    /// Makes the result and stores it, off the async thread.
    async fn finish(&self, report: Report, record: Arc<Record>) -> TrialResult {
        let request = self.request.clone();
        let finish = tokio::task::spawn_blocking(move || {
            let result = catch_unwind(AssertUnwindSafe(|| assemble(&request, &report))).unwrap_or_else(|panic| {
                let crashed = panics::crashed(request.cell.clone(), &*panic);
                TrialResult { usage: report.trajectory.usage(), effective: report.effective.clone(), ..crashed }
            });
            if let Some(attempt) = &record.attempt {
                attempt.finish(&request, &report, &result);
            }
            result
        });
        finish.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
    }

    fn never_started(&self, failure: OurFailure, removal: Removal) -> TrialResult {
        assemble(&self.request, &report::of_no_start(self, failure, &removal))
    }
}
