//! A trial's money: its own cap, its share of the run's, the ledger, and `--halt`.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rust_decimal::Decimal;

use super::budget::{Budget, Exhausted, Reservation};
use crate::contract::{Fault, GaveUp, OurFailure, Stop};
use crate::evidence::{Attempt, Record, Spend};
use crate::off_thread::off_thread;

/// The money of the whole run.
pub struct Funds {
    pub budget: Arc<Budget>,
    /// `None` without `--halt`.
    halt: Option<OnceLock<Refusal>>,
}

/// Why a call is not sent.
#[derive(Clone)]
pub struct Refusal {
    pub fault: Fault,
    pub why: String,
}

impl Funds {
    pub fn new(cap: Option<Decimal>, spent: Spend, halts: bool) -> Self {
        Self { budget: Budget::new(cap, spent), halt: halts.then(OnceLock::new) }
    }

    pub fn halt(&self) -> Option<&Refusal> {
        self.halt.as_ref()?.get()
    }

    pub async fn reserve(&self, worst_case: Decimal) -> Result<Reservation, Refusal> {
        self.budget.reserve(worst_case).await.map_err(|exhausted| self.refuse(worst_case, exhausted))
    }

    /// For a call that is not due yet. Under `--halt` it must wait its turn, since its refusal ends the calls before it.
    pub fn early_refusal(&self, worst_case: Decimal) -> Option<Refusal> {
        if self.halt.is_some() {
            return None;
        }
        let exhausted = self.budget.check_covers(worst_case).err()?;
        Some(self.refuse(worst_case, exhausted))
    }

    /// Under `--halt`, this stops all spending.
    fn refuse(&self, worst_case: Decimal, Exhausted { left }: Exhausted) -> Refusal {
        let mut why = format!("the next call can cost ${worst_case}, and --max-cost has ${left} left");
        let Spend { booked, reserved } = self.budget.spend();
        if !reserved.is_zero() {
            why += &format!(" (${booked} is billed, and ${reserved} is reserved for calls of unknown cost)");
        }
        match &self.halt {
            Some(halt) => halt.get_or_init(|| Refusal { fault: Fault::BudgetExhausted, why }).clone(),
            None => Refusal { fault: Fault::RunBudget, why },
        }
    }

    /// Under `--halt`, a charge that its reservation does not vouch for stops all spending.
    pub fn audit(&self, cost: Option<Decimal>, worst_case: Decimal) -> Option<Stop> {
        let halt = self.halt.as_ref()?;
        let why = match cost {
            None => "a call's cost is unknown".into(),
            Some(cost) if cost > worst_case => format!("a call cost ${cost}, and its worst case was ${worst_case}"),
            Some(_) => return None,
        };
        let stop = Fault::BillingUncertain.because(&why);
        halt.get_or_init(|| Refusal { fault: Fault::BillingUncertain, why });
        Some(stop)
    }
}

/// A trial's `max_cost_usd`.
pub struct Allowance {
    pub budget: Arc<Budget>,
    /// What calls that were sent again have taken of it.
    wasted: Mutex<Decimal>,
}

impl Allowance {
    pub fn new(cap: Option<Decimal>) -> Self {
        Self { budget: Budget::new(cap, Spend::default()), wasted: Mutex::default() }
    }

    pub fn note_waste(&self, charge: Decimal) {
        *self.wasted.lock() += charge;
    }

    /// Only the model's own calls can make it wait, so the clock goes on. Running out is scored only if the model
    /// has had the whole allowance.
    pub async fn reserve(&self, worst_case: Decimal, is_blameless: bool) -> Result<Reservation, Stop> {
        self.budget.reserve(worst_case).await.map_err(|Exhausted { left }| {
            let wasted = self.wasted.lock().normalize();
            if worst_case <= left + wasted {
                let why = format!(
                    "calls that gave nothing may have cost ${wasted} of agent.max_cost_usd, and the next does not fit"
                );
                return Fault::TrialBudget.because(why);
            }
            if is_blameless {
                return Fault::TrialBudget
                    .because(format!("the first call can cost ${worst_case}; raise agent.max_cost_usd"));
            }
            GaveUp::CostLimit.into()
        })
    }
}

/// A call's line in the output directory's ledger.
pub struct LedgerEntry {
    record: Arc<Record>,
    number: Option<u64>,
}

impl LedgerEntry {
    /// The call must not be sent if this fails.
    pub async fn reserve(record: &Arc<Record>, worst_case: Decimal) -> Result<Self, Stop> {
        let reserved = on_disk(record, move |attempt| attempt.reserve(worst_case)).await;
        let number = reserved.transpose().map_err(|why| OurFailure::Exception("output_directory", why))?;
        Ok(Self { record: record.clone(), number })
    }

    /// A call of unknown cost keeps its reservation.
    pub async fn book(self, cost: Option<Decimal>) {
        if let (Some(number), Some(cost)) = (self.number, cost) {
            on_disk(&self.record, move |attempt| attempt.book(number, cost)).await;
        }
    }
}

/// `None` without an output directory.
async fn on_disk<T: Send + 'static>(
    record: &Arc<Record>,
    write: impl FnOnce(&Attempt) -> T + Send + 'static,
) -> Option<T> {
    record.attempt.as_ref()?;
    let record = record.clone();
    off_thread(move || record.attempt.as_ref().map(write)).await
}
