//! Shares out the engine's memory by what trials declare, and under `--overcommit` more than there is.

use std::sync::{Arc, Weak};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

#[derive(Clone, Copy)]
pub struct Need {
    pub memory_mb: u32,
    /// If not, the trial runs only while all trials together declare no more than the engine has.
    pub may_overcommit: bool,
}

/// All the memory that `--overcommit` makes up. The trials that may not be overcommitted hold it, so nobody else can.
pub type Surplus = Arc<OwnedSemaphorePermit>;

pub struct Memory {
    real_mb: u32,
    surplus_mb: u32,
    /// One permit per MB, real or not.
    free: Arc<Semaphore>,
    held_surplus: Weak<OwnedSemaphorePermit>,
    has_said: bool,
}

impl Memory {
    pub fn new(real_mb: u32, factor: f64) -> Self {
        let surplus_mb = (f64::from(real_mb) * (factor - 1.0)) as u32;
        let free = Arc::new(Semaphore::new(real_mb as usize + surplus_mb as usize));
        Self { real_mb, surplus_mb, free, held_surplus: Weak::new(), has_said: false }
    }

    pub async fn reserve(&mut self, need: Need) -> (OwnedSemaphorePermit, Option<Surplus>) {
        if need.may_overcommit {
            return (self.acquire(need.memory_mb).await, None);
        }
        let surplus = match self.held_surplus.upgrade() {
            Some(surplus) => surplus,
            None => Arc::new(self.acquire(self.surplus_mb).await),
        };
        self.held_surplus = Arc::downgrade(&surplus);
        (self.acquire(need.memory_mb).await, Some(surplus))
    }

    /// To be called while a job is free. `running` trials have memory already.
    pub fn say_once_if_short(&mut self, need: Need, running: usize, jobs: usize) {
        let Need { memory_mb, may_overcommit } = need;
        let is_surplus_held = self.held_surplus.strong_count() > 0;
        let surplus_mb = if may_overcommit || is_surplus_held { 0 } else { self.surplus_mb };
        if self.has_said || self.free.available_permits() >= memory_mb as usize + surplus_mb as usize {
            return;
        }
        self.has_said = true;
        let remedy = if self.surplus_mb == 0 {
            "if trials use less than they declare, see --overcommit"
        } else if may_overcommit && !is_surplus_held {
            "--overcommit is used up too"
        } else {
            "--overcommit rests while a trial runs that cannot be continued, or that has been"
        };
        log::warn!(
            "memory holds --jobs {jobs} back to {running}: the next trial declares {memory_mb} MB, and the engine has \
             {} in all; {remedy}",
            self.real_mb
        );
    }

    async fn acquire(&self, mb: u32) -> OwnedSemaphorePermit {
        self.free.clone().acquire_many_owned(mb).await.expect("nobody closes it")
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn nothing_is_overcommitted_beside_a_trial_that_may_not_be() {
        // Whether each trial of 4 MB may overcommit, and how many of them start on 10 MB.
        let table: [(f64, &[bool], usize); 6] = [
            (1.0, &[false; 3], 2),
            (2.0, &[true; 6], 5),
            (2.0, &[false; 3], 2),
            (2.0, &[false, true, true], 2),
            (2.0, &[true, false, true], 2),
            (2.0, &[true, true, false], 2),
        ];
        for (factor, trials, expected) in table {
            let mut memory = Memory::new(10, factor);
            let reserve = |&may_overcommit| memory.reserve(Need { memory_mb: 4, may_overcommit }).now_or_never();
            let started: Vec<_> = trials.iter().map_while(reserve).collect();
            assert_eq!(started.len(), expected, "{factor} {trials:?}");
        }
    }
}
