//! The report's figures. `--json` prints them as they are.

use std::collections::{BTreeMap, HashSet};

use rust_decimal::Decimal;
use serde::Serialize;

use super::cell::{Arm, CellEnding, Cost, Study};
use super::statistics::{Interval, interval_of_mean, mean};

const SOLVED: f64 = 1.0;

pub type Counts = BTreeMap<String, u64>;
/// The mean reward of each task that has a scored trial.
type TaskMeans<'a> = BTreeMap<&'a str, f64>;

#[derive(Serialize)]
pub struct Summary<'a> {
    pub arms: Vec<ArmSummary<'a>>,
    pub differences: Vec<Difference<'a>>,
    #[serde(flatten)]
    pub money: Money,
    pub stray_rejections: u64,
}

#[derive(Serialize)]
pub struct ArmSummary<'a> {
    pub arm: &'a str,
    pub mean_reward: Option<f64>,
    pub interval: Option<Interval>,
    /// Those in the mean.
    pub tasks: usize,
    /// Those of the whole study that are not in the mean.
    pub tasks_missing: usize,
    #[serde(flatten)]
    pub trials: Trials,
    #[serde(flatten)]
    pub money: Money,
    pub cost_per_solved_usd: Option<f64>,
    pub replaced_verdicts: u64,
}

/// Each cell is one of `scored`, `ungraded` and `unscored`.
#[derive(Default, Serialize)]
pub struct Trials {
    pub scored: u64,
    pub solved: u64,
    /// They have a verdict, and had no verifier.
    pub ungraded: u64,
    pub unscored: u64,
    /// The model's own, among the scored and the ungraded.
    pub failures: Counts,
    pub unscored_causes: Counts,
}

#[derive(Serialize)]
pub struct Money {
    pub cost_usd: f64,
    pub reserved_usd: f64,
    pub attempts_of_unknown_cost: u64,
}

/// `arm` less `baseline`, task by task, over the tasks that both have in their means.
#[derive(Serialize)]
pub struct Difference<'a> {
    pub arm: &'a str,
    pub baseline: &'a str,
    pub tasks: usize,
    pub mean_difference: f64,
    pub interval: Interval,
}

impl<'a> Summary<'a> {
    pub fn of(study: &'a Study) -> Self {
        let scale = scale_of(study);
        let all_tasks = count_tasks(study);
        let mut arms = Vec::new();
        let mut differences = Vec::new();
        let mut total = Cost::default();
        let mut earlier_arms: Vec<(&str, TaskMeans)> = Vec::new();
        for (name, arm) in &study.arms {
            let means = task_means(arm);
            arms.push(ArmSummary::of(name, arm, &means, scale, all_tasks));
            total += arm.cost;
            for (baseline, baseline_means) in &earlier_arms {
                let paired = paired_differences(&means, baseline_means);
                differences.extend(Difference::of(name, baseline, &paired, scale));
            }
            earlier_arms.push((name, means));
        }
        Self { arms, differences, money: total.into(), stray_rejections: study.stray_rejections }
    }
}

impl<'a> ArmSummary<'a> {
    fn of(name: &'a str, arm: &Arm, means: &TaskMeans, scale: Interval, all_tasks: usize) -> Self {
        let values: Vec<f64> = means.values().copied().collect();
        let mut trials = Trials::default();
        for ending in endings(arm) {
            trials.count(ending);
        }
        Self {
            arm: name,
            mean_reward: mean(&values),
            interval: interval_of_mean(&values, scale),
            tasks: values.len(),
            tasks_missing: all_tasks - values.len(),
            money: arm.cost.into(),
            cost_per_solved_usd: arm.cost.billed.checked_div(trials.solved.into()).map(dollars),
            replaced_verdicts: arm.replaced_verdicts,
            trials,
        }
    }
}

impl Trials {
    fn count(&mut self, ending: &CellEnding) {
        let verdict = match ending {
            CellEnding::Verdict(verdict) => verdict,
            CellEnding::Failed(cause) => return self.count_unscored(cause.clone()),
            CellEnding::Rejected(cause) => return self.count_unscored(format!("rejected: {cause}")),
            CellEnding::Unfinished => return self.count_unscored("unfinished".into()),
        };
        if let Some(cause) = &verdict.failure {
            *self.failures.entry(cause.clone()).or_default() += 1;
        }
        match verdict.reward {
            Some(reward) => {
                self.scored += 1;
                self.solved += u64::from(reward >= SOLVED);
            }
            None => self.ungraded += 1,
        }
    }

    fn count_unscored(&mut self, cause: String) {
        self.unscored += 1;
        *self.unscored_causes.entry(cause).or_default() += 1;
    }
}

impl<'a> Difference<'a> {
    fn of(arm: &'a str, baseline: &'a str, paired: &[f64], scale: Interval) -> Option<Self> {
        let mean_difference = mean(paired)?;
        let interval = interval_of_mean(paired, scale.of_differences())?;
        Some(Self { arm, baseline, tasks: paired.len(), mean_difference, interval })
    }
}

impl From<Cost> for Money {
    fn from(cost: Cost) -> Self {
        Self {
            cost_usd: dollars(cost.billed),
            reserved_usd: dollars(cost.reserved),
            attempts_of_unknown_cost: cost.unknown_attempts,
        }
    }
}

/// Through text, which gives the nearest float.
fn dollars(amount: Decimal) -> f64 {
    amount.to_string().parse().expect("a decimal's text is a number")
}

fn endings(arm: &Arm) -> impl Iterator<Item = &CellEnding> {
    arm.tasks.values().flat_map(BTreeMap::values)
}

fn reward(ending: &CellEnding) -> Option<f64> {
    ending.verdict()?.reward
}

fn scale_of(study: &Study) -> Interval {
    let rewards = study.arms.values().flat_map(endings).filter_map(reward);
    rewards.fold(Interval::UNIT, Interval::including)
}

fn count_tasks(study: &Study) -> usize {
    let names: HashSet<_> = study.arms.values().flat_map(|arm| arm.tasks.keys()).collect();
    names.len()
}

/// Every task weighs the same, however many of its repeats were scored.
fn task_means(arm: &Arm) -> TaskMeans<'_> {
    let mut means = TaskMeans::new();
    for (task, repeats) in &arm.tasks {
        let rewards: Vec<f64> = repeats.values().filter_map(reward).collect();
        if let Some(mean) = mean(&rewards) {
            means.insert(task, mean);
        }
    }
    means
}

fn paired_differences(means: &TaskMeans, baseline: &TaskMeans) -> Vec<f64> {
    means.iter().filter_map(|(task, mean)| Some(mean - baseline.get(task)?)).collect()
}
