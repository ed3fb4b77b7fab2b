//! A trial's hold on its container.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tokio::io::DuplexStream;
use tokio::sync::{OwnedSemaphorePermit, mpsc, watch};
use tokio_util::sync::CancellationToken;

use super::container::Container;
use super::engine::Engine;
use super::lifecycle::Lifecycle;
use super::link::Link;
use super::logs::Logs;
use super::loss::{Loss, OrRefusal, Removal};
use super::observed;
use super::plan::Plan;
use super::uploads::QueuedPackage;
use crate::clock::Clock;
use crate::contract::{Effective, MIB, OurFailure};
use crate::frames::{Ask, Observed, Question, ToGuest};

/// A trial's share of whatever bounds the number of sandboxes. It is held while any container of the trial may exist.
pub type Permits = Arc<Vec<OwnedSemaphorePermit>>;

/// Dropping it removes the container too.
pub struct Sandbox {
    pub plan: Arc<Plan>,
    engine: Arc<Engine>,
    link: Arc<Link>,
    observed: OnceLock<Observed>,
    released: CancellationToken,
    permits: Permits,
    /// This container, and the others that were started for the same trial.
    family: Arc<Mutex<Vec<Member>>>,
}

#[derive(Clone)]
struct Member {
    container: Arc<Container>,
    released: CancellationToken,
    removal: watch::Receiver<Option<Removal>>,
}

impl Sandbox {
    /// Returns at once. A repository in place has no `package`.
    pub fn start(
        engine: Arc<Engine>,
        plan: Plan,
        package: Option<Arc<QueuedPackage>>,
        clock: Arc<Clock>,
        permits: Permits,
    ) -> Self {
        let (link, outbox) = Link::new(clock);
        let plan = Arc::new(plan);
        let container = Container::named("assay-pier", engine.daemon.clone());
        let released = CancellationToken::new();
        let (removed, removal) = watch::channel(None);
        let member = Member { container: container.clone(), released: released.clone(), removal };
        let lifecycle = Lifecycle {
            engine: engine.clone(),
            plan: plan.clone(),
            container,
            link: link.clone(),
            released: released.clone(),
        };
        let held = permits.clone();
        engine.daemon.tasks.spawn(async move {
            removed.send_replace(Some(lifecycle.run(package, outbox).await));
            drop(held);
        });
        let family = Arc::new(Mutex::new(vec![member]));
        Self { plan, engine, link, observed: OnceLock::new(), released, permits, family }
    }

    /// Another sandbox of this trial, in place. This one's `remove` covers it.
    pub fn start_another(&self, plan: Plan) -> Self {
        let clock = Arc::new(Clock::new(plan.limits.timeout()));
        let mut other = Self::start(self.engine.clone(), plan, None, clock, self.permits.clone());
        self.family.lock().append(&mut other.family.lock());
        other.family = self.family.clone();
        other
    }

    /// A second container of the same image, which no agent has touched.
    pub fn start_untouched(&self) -> Self {
        self.start_another(Plan::clone(&self.plan))
    }

    /// `check_limits` for such a container, whose failure is the loss of a trial that is under way.
    pub async fn check_as_second(&self) -> Result<(), Loss> {
        let Err(failure) = self.check_limits().await else { return Ok(()) };
        let why = failure.into_outcome().detail();
        Err(Loss::Broken(format!("a second container of the image did not start: {why}")))
    }

    /// The first step. No agent has run yet, so nothing that goes wrong is the model's doing.
    pub async fn check_limits(&self) -> Result<&Observed, OurFailure> {
        let observed = self.set_up(self.plan.to_question(self.engine.uploads.volumes.has_tools())).await?;
        let observed = self.observed.get_or_init(|| observed);
        observed::verify(observed, &self.plan)?;
        Ok(observed)
    }

    /// For a question that comes before the agent.
    pub async fn set_up<Q: Question + Into<Ask>>(&self, question: Q) -> Result<Q::Answer, OurFailure> {
        let answer = self.ask(question).await.map_err(Loss::into_start_failure)?;
        answer.map_err(|why| OurFailure::ContainerStart(format!("the sandbox could not be set up: {why}")))
    }

    pub async fn ask<Q: Question + Into<Ask>>(&self, question: Q) -> Result<OrRefusal<Q::Answer>, Loss> {
        let mut answer = self.link.ask(question).await;
        // Withheld, so that neither the model nor the journal learns of a kill that was not the trial's doing.
        if self.link.inbox().oom_kills.were_the_machines(u64::from(self.plan.limits.memory_mb) * MIB) {
            let why = "the kernel killed a process below limits.memory_mb; the engine's machine is short of memory";
            answer = Err(Loss::Broken(why.into()));
        }
        match &self.plan.memory_alarm {
            Some(alarm) => alarm.screen(answer, self.oom_kills()),
            None => answer,
        }
    }

    /// For questions that the guest has no reason to refuse.
    pub async fn demand<Q: Question + Into<Ask>>(&self, question: Q) -> Result<Q::Answer, Loss> {
        self.ask(question).await?.map_err(|why| Loss::Broken(format!("the guest failed: {why}")))
    }

    pub async fn tell(&self, message: &ToGuest) {
        self.link.send(message).await;
    }

    pub async fn lost(&self) -> Loss {
        self.link.lost().await
    }

    /// The kernel's count as of the guest's last answer.
    pub fn oom_kills(&self) -> u64 {
        self.link.inbox().oom_kills.count
    }

    /// The connections that the agent makes to the relay's port. Each may send `max_bytes`.
    pub fn listen(&self, max_bytes: usize) -> mpsc::Receiver<DuplexStream> {
        self.link.inbox().tunnel.listen(max_bytes)
    }

    /// Copies the agent's terminal output to `screen`, besides recording it.
    pub fn show_terminal_on(&self, screen: mpsc::Sender<bytes::Bytes>) {
        self.link.inbox().screen = Some(screen);
    }

    pub fn take_logs(&self) -> Logs {
        std::mem::take(&mut self.link.inbox().logs)
    }

    /// Removes every container of the trial, and its package's volume.
    pub async fn remove(&self) -> Removal {
        let family = self.family.lock().clone();
        for member in &family {
            member.released.cancel();
        }
        let mut all = Removal::Confirmed;
        for mut member in family {
            let removal = member.removal.wait_for(Option::is_some).await.ok().and_then(|removal| removal.clone());
            all = all.and(removal.unwrap_or(Removal::Unconfirmed("the task that owns the container panicked".into())));
        }
        all
    }

    /// What was observed, from inside and from the engine.
    pub fn effective(&self, removal: &Removal) -> Effective {
        let seen = self.observed.get().map(|seen| observed::effective(seen, &self.plan.places));
        Effective {
            containers_remaining: self.family.lock().iter().filter(|member| member.container.exists()).count() as u32,
            teardown_completed: *removal == Removal::Confirmed,
            ..seen.unwrap_or_default()
        }
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        self.released.cancel();
    }
}
