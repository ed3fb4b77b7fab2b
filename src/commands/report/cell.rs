//! What a report knows of a study, whether it came from a directory or from a file.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use rust_decimal::Decimal;

use crate::contract::CellId;
use crate::evidence::Spend;

#[derive(Clone, Copy, PartialEq)]
pub enum Patches {
    Keep,
    Skip,
}

#[derive(Default)]
pub struct Study {
    pub arms: BTreeMap<String, Arm>,
    /// Rejected lines that name no cell.
    pub stray_rejections: u64,
}

#[derive(Default)]
pub struct Arm {
    /// By task, and then by the repeat as the cell spells it.
    pub tasks: BTreeMap<String, BTreeMap<String, CellEnding>>,
    /// Of every attempt, discarded ones too.
    pub cost: Cost,
    /// Verdicts that a later one of the same cell replaced.
    pub replaced_verdicts: u64,
}

#[derive(Debug, PartialEq)]
pub enum CellEnding {
    Verdict(Verdict),
    /// An infrastructure failure, by its cause.
    Failed(String),
    /// By the rejection's cause.
    Rejected(String),
    /// It is running, or its bridge was killed.
    Unfinished,
}

/// A candidate, or a candidate failure.
#[derive(Debug, PartialEq)]
pub struct Verdict {
    pub failure: Option<String>,
    /// `None` if the request had no verifier.
    pub reward: Option<f64>,
    /// Empty under `Patches::Skip`.
    pub patch: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cost {
    pub billed: Decimal,
    /// The worst case of calls that are in flight, or whose charge never became known.
    pub reserved: Decimal,
    /// Attempts of unknown cost for which not even a worst case was recorded.
    pub unknown_attempts: u64,
}

impl Cost {
    pub fn at_worst(&self) -> Decimal {
        self.billed.saturating_add(self.reserved)
    }
}

impl From<Spend> for Cost {
    fn from(spend: Spend) -> Self {
        Self { billed: spend.booked, reserved: spend.reserved, unknown_attempts: 0 }
    }
}

impl AddAssign for Cost {
    fn add_assign(&mut self, other: Self) {
        self.billed = self.billed.saturating_add(other.billed);
        self.reserved = self.reserved.saturating_add(other.reserved);
        self.unknown_attempts += other.unknown_attempts;
    }
}

impl Study {
    pub fn arm_of(&mut self, cell: &CellId) -> &mut Arm {
        let (_, arm, _) = cell.parts();
        self.arms.entry(arm.to_owned()).or_default()
    }

    /// A cell's last verdict stands, as in a replay. Without one its last failure does, and then its last rejection.
    pub fn record(&mut self, cell: &CellId, ending: CellEnding) {
        let (task, _, repeat) = cell.parts();
        let arm = self.arm_of(cell);
        let repeats = arm.tasks.entry(task.to_owned()).or_default();
        let earlier = repeats.entry(repeat.to_owned()).or_insert(CellEnding::Unfinished);
        if ending.rank() < earlier.rank() {
            return;
        }
        if matches!(earlier, CellEnding::Verdict(_)) {
            arm.replaced_verdicts += 1;
        }
        *earlier = ending;
    }

    pub fn arm_names(&self) -> String {
        let names: Vec<&str> = self.arms.keys().map(String::as_str).collect();
        if names.is_empty() { "none".into() } else { names.join(", ") }
    }
}

impl CellEnding {
    pub fn verdict(&self) -> Option<&Verdict> {
        match self {
            Self::Verdict(verdict) => Some(verdict),
            _ => None,
        }
    }

    fn rank(&self) -> u8 {
        match self {
            Self::Unfinished => 0,
            Self::Rejected(_) => 1,
            Self::Failed(_) => 2,
            Self::Verdict(_) => 3,
        }
    }
}
