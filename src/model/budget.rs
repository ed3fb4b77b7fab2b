//! A spending cap that holds however many calls overlap: each reserves its worst case first.

use std::sync::Arc;

use rust_decimal::Decimal;
use tokio::sync::{Mutex, watch};

use crate::evidence::Spend;

pub struct Budget {
    cap: Option<Decimal>,
    books: watch::Sender<Books>,
    /// First come, first served, so that a large call is not starved.
    queue: Mutex<()>,
}

#[derive(Clone, Copy)]
struct Books {
    /// Of the calls that have ended.
    spent: Spend,
    /// The worst cases of those that have not.
    held: Decimal,
}

/// The cap cannot cover a call, even once all others have ended.
#[derive(Debug, PartialEq)]
pub struct Exhausted {
    pub left: Decimal,
}

/// When dropped, it is released and `charge` is spent.
pub struct Reservation {
    budget: Arc<Budget>,
    amount: Decimal,
    charge: Spend,
}

impl Budget {
    pub fn new(cap: Option<Decimal>, spent: Spend) -> Arc<Self> {
        let books = watch::Sender::new(Books { spent, held: Decimal::ZERO });
        Arc::new(Self { cap, books, queue: Mutex::new(()) })
    }

    pub fn spend(&self) -> Spend {
        let Books { spent, held } = *self.books.borrow();
        Spend { reserved: spent.reserved + held, ..spent }.normalize()
    }

    /// Whether `reserve` would wait.
    pub fn is_busy(&self, amount: Decimal) -> bool {
        self.cap.is_some() && (self.queue.try_lock().is_err() || !self.is_decided(&self.books.borrow(), amount))
    }

    /// Waits while only other reservations are in the way.
    pub async fn reserve(self: &Arc<Self>, amount: Decimal) -> Result<Reservation, Exhausted> {
        if self.cap.is_some() {
            let _turn = self.queue.lock().await;
            let _ = self.books.subscribe().wait_for(|books| self.is_decided(books, amount)).await;
            self.check_covers(amount)?;
        }
        self.books.send_modify(|books| books.held += amount);
        Ok(Reservation { budget: self.clone(), amount, charge: Spend::default() })
    }

    /// Goes by the calls that have ended, so a failure is final.
    pub fn check_covers(&self, amount: Decimal) -> Result<(), Exhausted> {
        let Some(cap) = self.cap else { return Ok(()) };
        let left = cap - self.books.borrow().spent.total();
        if amount > left {
            return Err(Exhausted { left: left.max(Decimal::ZERO).normalize() });
        }
        Ok(())
    }

    /// For a call that was paid for without a reservation.
    pub fn charge(&self, cost: Decimal) {
        self.books.send_modify(|books| books.spent.booked += cost);
    }

    fn is_decided(&self, books: &Books, amount: Decimal) -> bool {
        let Some(cap) = self.cap else { return true };
        let left = cap - books.spent.total();
        amount > left || books.held + amount <= left
    }
}

impl Reservation {
    /// From here on the money may be spent, so not even a panic releases it.
    pub fn commit(&mut self) {
        self.charge = Spend { booked: Decimal::ZERO, reserved: self.amount };
    }

    /// An unknown cost keeps the whole reservation.
    pub fn settle(mut self, cost: Option<Decimal>) {
        match cost {
            Some(booked) => self.charge = Spend { booked, reserved: Decimal::ZERO },
            None => self.commit(),
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.budget.books.send_modify(|books| {
            books.held -= self.amount;
            books.spent.booked += self.charge.booked;
            books.spent.reserved += self.charge.reserved;
        });
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::time::{Instant, sleep};

    use super::*;

    fn spend(booked: i64, reserved: i64) -> Spend {
        Spend { booked: booked.into(), reserved: reserved.into() }
    }

    /// Calls that start together, each as its worst case and its cost, and take a second. Gives the second in which
    /// each was admitted.
    async fn run(cap: i64, calls: &[(i64, Option<i64>)]) -> (Vec<Option<u64>>, Spend) {
        let budget = &Budget::new(Some(cap.into()), Spend::default());
        let started = Instant::now();
        let calls = calls.iter().map(|&(worst_case, cost)| async move {
            let reservation = budget.reserve(worst_case.into()).await.ok()?;
            let admitted = started.elapsed().as_secs();
            sleep(Duration::from_secs(1)).await;
            reservation.settle(cost.map(Decimal::from));
            Some(admitted)
        });
        (futures_util::future::join_all(calls).await, budget.spend())
    }

    #[tokio::test(start_paused = true)]
    async fn a_call_starts_waits_or_is_refused() {
        let cases = [
            ("both fit", vec![(5, Some(1)), (5, Some(2))], vec![Some(0), Some(0)], spend(3, 0)),
            ("it waits for a release", vec![(6, Some(1)), (6, Some(1))], vec![Some(0), Some(1)], spend(2, 0)),
            ("it waits in vain", vec![(6, Some(5)), (6, Some(1))], vec![Some(0), None], spend(5, 0)),
            ("an unknown cost stays", vec![(6, None), (6, Some(1))], vec![Some(0), None], spend(0, 6)),
            ("it can never fit", vec![(11, Some(1)), (1, Some(1))], vec![None, Some(0)], spend(1, 0)),
            (
                "a small call does not pass a large one",
                vec![(6, Some(0)), (9, Some(0)), (1, Some(0))],
                vec![Some(0), Some(1), Some(1)],
                spend(0, 0),
            ),
        ];
        for (name, calls, admitted, spent) in cases {
            assert_eq!(run(10, &calls).await, (admitted, spent), "{name}");
        }
    }

    #[tokio::test]
    async fn a_dropped_reservation_is_spent_only_once_committed() {
        let budget = Budget::new(Some(10.into()), spend(1, 1));
        drop(budget.reserve(8.into()).await.unwrap());
        let mut sent = budget.reserve(5.into()).await.unwrap();
        assert!(budget.is_busy(4.into()) && !budget.is_busy(3.into()));
        sent.commit();
        drop(sent);
        assert_eq!(budget.spend(), spend(1, 6));
        assert_eq!(budget.reserve(4.into()).await.err(), Some(Exhausted { left: 3.into() }));
    }
}
