//! A spending cap that holds however many calls overlap: each reserves its worst case first.

use std::sync::Arc;

use rust_decimal::Decimal;
use tokio::sync::{Mutex, watch};

use crate::clock::Clock;

/// The decimal that a float was written as. Refuses what no call can cost, so that sums cannot overflow.
pub fn usd(amount: f64) -> Option<Decimal> {
    (0.0..=1e9).contains(&amount).then(|| amount.abs().to_string().parse().ok())?
}

pub struct Budget {
    cap: Option<Decimal>,
    books: watch::Sender<Books>,
    /// First come, first served, so that a large call is not starved.
    queue: Mutex<()>,
}

#[derive(Clone, Copy)]
struct Books {
    spent: Decimal,
    reserved: Decimal,
}

/// When dropped, it is released and `charge` is spent.
pub struct Reservation {
    budget: Arc<Budget>,
    amount: Decimal,
    charge: Decimal,
}

impl Budget {
    pub fn new(cap: Option<Decimal>, spent: Decimal) -> Arc<Self> {
        Arc::new(Self {
            cap,
            books: watch::Sender::new(Books { spent, reserved: Decimal::ZERO }),
            queue: Mutex::new(()),
        })
    }

    /// Calls of unknown cost count with their worst case.
    pub fn spent(&self) -> Decimal {
        self.books.borrow().spent
    }

    /// Waits, with the clock stopped, while only other reservations are in the way. The error is what is left.
    pub async fn reserve(self: &Arc<Self>, amount: Decimal, clock: &Clock) -> Result<Reservation, Decimal> {
        let _stopped = clock.hold();
        let _turn = self.queue.lock().await;
        if let Some(cap) = self.cap {
            let decided = |books: &Books| books.spent + amount > cap || books.spent + books.reserved + amount <= cap;
            let _ = self.books.subscribe().wait_for(decided).await;
            if self.spent() + amount > cap {
                return Err((cap - self.spent()).max(Decimal::ZERO));
            }
        }
        self.books.send_modify(|books| books.reserved += amount);
        Ok(Reservation { budget: self.clone(), amount, charge: Decimal::ZERO })
    }
}

impl Reservation {
    /// From here on the money may be spent, so not even a panic releases it.
    pub fn commit(&mut self) {
        self.charge = self.amount;
    }

    pub fn settle(mut self, cost: Decimal) {
        self.charge = cost;
        drop(self);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.budget.books.send_modify(|books| {
            books.reserved -= self.amount;
            books.spent += self.charge;
        });
    }
}
