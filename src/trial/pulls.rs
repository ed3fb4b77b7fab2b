//! `--pull`: decides when a trial's images are pulled.
//!
//! Trials that need the same images form a batch, wherever their lines stand, so that an image is pulled once.
//! The next batch is served when those that have been no longer keep the jobs busy.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::SetOnce;

use super::runtime::{Runtime, Whereabouts};
use crate::contract::OurFailure;
use crate::sandbox::{Engine, Loan};

/// Trials beyond `--jobs` whose images are pulled already, so that a job need not wait for a download.
const TRIALS_AHEAD: usize = 2;

type Names = Vec<String>;

pub struct PullQueue {
    most_served: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    batches: HashMap<Names, Batch>,
    waiting: VecDeque<Names>,
    /// How many trials the served batches have.
    served: usize,
}

#[derive(Default)]
struct Batch {
    trials: usize,
    /// Set once it is served.
    loans: Arc<SetOnce<HashMap<String, Loan>>>,
}

/// A trial's place in its batch. The images stay until the last one is dropped.
pub struct PullTicket {
    queue: Arc<PullQueue>,
    whereabouts: Whereabouts,
    loans: Arc<SetOnce<HashMap<String, Loan>>>,
}

impl PullQueue {
    pub fn new(jobs: usize) -> Arc<Self> {
        Arc::new(Self { most_served: jobs + TRIALS_AHEAD, state: Mutex::default() })
    }

    pub fn join(self: &Arc<Self>, whereabouts: Whereabouts) -> PullTicket {
        let names = whereabouts.to_borrow();
        let state = &mut *self.state.lock();
        let batch = state.batches.entry(names.clone()).or_default();
        batch.trials += 1;
        if batch.loans.initialized() {
            state.served += 1;
        } else if batch.trials == 1 {
            state.waiting.push_back(names);
        }
        let loans = batch.loans.clone();
        self.serve(state, &whereabouts.engine);
        PullTicket { queue: self.clone(), whereabouts, loans }
    }

    fn serve(&self, state: &mut State, engine: &Engine) {
        while state.served < self.most_served
            && let Some(names) = state.waiting.pop_front()
        {
            // Its trials may have been cancelled.
            let Some(batch) = state.batches.get(&names).filter(|batch| !batch.loans.initialized()) else { continue };
            state.served += batch.trials;
            let _ = batch.loans.set(names.iter().map(|name| (name.clone(), engine.borrow(name))).collect());
        }
    }
}

impl PullTicket {
    /// Waits until the pull starts.
    pub async fn turn(&self) {
        self.loans.wait().await;
    }

    /// Waits for all of the trial's images, so that it never pays for work that could not be graded.
    pub async fn runtime(&self) -> Result<Runtime, OurFailure> {
        let mut images = HashMap::new();
        for (name, loan) in self.loans.wait().await {
            images.insert(name.as_str(), loan.image().await.map_err(OurFailure::ContainerStart)?);
        }
        self.whereabouts.runtime(|name| images.get(name).cloned())
    }
}

impl Drop for PullTicket {
    fn drop(&mut self) {
        let names = self.whereabouts.to_borrow();
        let state = &mut *self.queue.state.lock();
        let batch = state.batches.get_mut(&names).expect("a batch outlives its tickets");
        batch.trials -= 1;
        if batch.loans.initialized() {
            state.served -= 1;
        }
        if batch.trials == 0 {
            state.batches.remove(&names);
        }
        self.queue.serve(state, &self.whereabouts.engine);
    }
}
