//! One trial's container, from creation to confirmed removal. The only user of bollard. Knows nothing about models.

mod archive;
mod container;
mod delivery;
mod engine;
mod image;
mod lifecycle;
mod link;
mod logs;
mod observed;
mod spec;
mod sweep;
mod tunnel;

use std::sync::Arc;

pub use delivery::Parcel;
pub use engine::{Engine, LazyEngine};
pub use logs::Logs;
pub use observed::{effective, verify};
pub use sweep::{JANITOR_COMMAND, janitor};
use tokio::io::DuplexStream;
use tokio::sync::{OwnedSemaphorePermit, mpsc, watch};
use tokio_util::sync::CancellationToken;

use self::link::Link;
use crate::clock::Clock;
use crate::contract::{Fault, OurFailure, Request, Stop};
use crate::frames::{Ask, MakeWorkingCopy, Observed, Prepare, Question, ToGuest};

/// What a sandbox's programs find on top of the image's `ENV`.
const ENV: [(&str, &str); 6] = [
    // Uid 1000 need not be in the image's /etc/passwd.
    ("USER", "agent"),
    ("LOGNAME", "agent"),
    ("GIT_AUTHOR_NAME", "agent"),
    ("GIT_AUTHOR_EMAIL", "agent@localhost"),
    ("GIT_COMMITTER_NAME", "agent"),
    ("GIT_COMMITTER_EMAIL", "agent@localhost"),
];

/// A share of whatever bounds the number of sandboxes.
pub type Room = Vec<OwnedSemaphorePermit>;

/// Dropping it removes the container too, but nobody learns how that went.
pub struct Sandbox {
    link: Arc<Link>,
    released: CancellationToken,
    removal: watch::Receiver<Option<Result<(), String>>>,
}

/// Why the sandbox no longer answers.
#[derive(Clone, Debug)]
pub enum Loss {
    NeverStarted(String),
    OutOfMemory,
    Broken(String),
}

impl From<Loss> for Stop {
    fn from(loss: Loss) -> Self {
        use crate::contract::CandidateCause::MemoryLimit;
        match loss {
            Loss::NeverStarted(why) => Stop::Ours(OurFailure::ContainerStart(why)),
            Loss::OutOfMemory => MemoryLimit.because("the sandbox ran out of limits.memory_mb and the kernel ended it"),
            Loss::Broken(why) => Fault::SandboxFailure.because(why),
        }
    }
}

impl Sandbox {
    /// Returns at once. `room` is held for as long as the container may exist.
    pub fn start(parcel: Arc<Parcel>, clock: Arc<Clock>, room: Room) -> Self {
        let (link, outbox) = Link::new();
        let released = CancellationToken::new();
        let (removed, removal) = watch::channel(None);
        let (engine, request) = (parcel.engine.clone(), parcel.request.clone());
        let life = lifecycle::Life { engine, request, clock, link: link.clone(), released: released.clone() };
        parcel.engine.chores.clone().spawn(async move {
            removed.send_replace(Some(life.run(parcel, outbox).await));
            drop(room);
        });
        Self { link, released, removal }
    }

    /// Makes the working copy. No agent has run yet, so whatever goes wrong is a failure to start.
    pub async fn prepare(&self, request: &Request, env: Vec<(String, String)>) -> Result<Observed, Stop> {
        let places = request.places();
        let home = [("HOME", places.scratch.clone()), ("XDG_CACHE_HOME", format!("{}/.cache", places.scratch))];
        let own = ENV.map(|(name, value)| (name, value.to_owned())).into_iter().chain(home);
        let env = own.map(|(name, value)| (name.to_owned(), value)).chain(env).collect();
        let task_files = request.package.task_files().map(|(path, _)| path.to_owned()).collect();
        let files = request.package.repository.len() + request.package.task_files().count();
        let prepared = async {
            let observed = self.demand(Prepare { places, env }).await?;
            Ok(self.ask(MakeWorkingCopy { task_files }).await?.map(|found| (observed, found)))
        };
        Err(Stop::Ours(OurFailure::ContainerStart(match prepared.await {
            Ok(Ok((observed, found))) if found == files => return Ok(observed),
            Ok(Ok((_, found))) => {
                format!("the sandbox has {found} of the package's {files} files; was its volume pruned?")
            }
            Ok(Err(why)) => format!("the working copy could not be made: {why}"),
            Err(Loss::NeverStarted(why) | Loss::Broken(why)) => why,
            Err(Loss::OutOfMemory) => "the working copy does not fit into limits.memory_mb".into(),
        })))
    }

    /// The inner error is the guest's reason for refusing.
    pub async fn ask<Q: Question + Into<Ask>>(&self, question: Q) -> Result<Result<Q::Answer, String>, Loss> {
        self.link.ask(question).await
    }

    /// For requests that the guest has no reason to refuse.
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
        self.link.inbox().oom_kills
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

    /// `Ok` once the engine has confirmed that neither the container nor its volume is left.
    pub async fn remove(&self) -> Result<(), String> {
        self.released.cancel();
        let mut removal = self.removal.clone();
        let removal = removal.wait_for(Option::is_some).await.ok().and_then(|removal| removal.clone());
        removal.unwrap_or_else(|| Err("the task that owns the container panicked".into()))
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        self.released.cancel();
    }
}
