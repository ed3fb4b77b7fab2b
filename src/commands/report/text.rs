//! The report as tables for a person.

use std::cmp::Reverse;
use std::io::{self, Write};

use super::statistics::Interval;
use super::summary::{ArmSummary, Counts, Difference, Money, Summary};

const NONE: &str = "-";

pub fn write(out: &mut impl Write, summary: &Summary) -> io::Result<()> {
    if summary.arms.is_empty() {
        writeln!(out, "No trials yet.\n")?;
    }
    let arms = summary.arms.iter().map(arm_row).collect();
    table(
        out,
        ["Arm", "Reward", "95% interval", "Tasks", "Scored", "Ungraded", "Unscored", "Cost", "Per solved"],
        arms,
    )?;
    let differences = summary.differences.iter().map(difference_row).collect();
    table(out, ["Paired by task", "Difference", "95% interval", "Tasks"], differences)?;
    table(out, ["The model's failures", "Trials"], cause_rows(summary, |arm| &arm.trials.failures))?;
    table(out, ["Unscored, and in no mean", "Trials"], cause_rows(summary, |arm| &arm.trials.unscored_causes))?;
    for arm in &summary.arms {
        for note in notes(arm) {
            writeln!(out, "{}: {note}", arm.arm)?;
        }
    }
    if summary.stray_rejections > 0 {
        writeln!(out, "Rejected lines that name no cell: {}", summary.stray_rejections)?;
    }
    writeln!(out, "In all, with discarded attempts: {}", total(&summary.money))
}

fn arm_row(arm: &ArmSummary) -> [String; 9] {
    [
        arm.arm.to_owned(),
        arm.mean_reward.map_or(NONE.into(), |mean| format!("{mean:.3}")),
        arm.interval.map_or(NONE.into(), |Interval { low, high }| format!("{low:.3} to {high:.3}")),
        arm.tasks.to_string(),
        arm.trials.scored.to_string(),
        arm.trials.ungraded.to_string(),
        arm.trials.unscored.to_string(),
        dollars(arm.money.cost_usd),
        arm.cost_per_solved_usd.map_or(NONE.into(), dollars),
    ]
}

fn difference_row(difference: &Difference) -> [String; 4] {
    let Interval { low, high } = difference.interval;
    [
        format!("{} - {}", difference.arm, difference.baseline),
        format!("{:+.3}", difference.mean_difference),
        format!("{low:+.3} to {high:+.3}"),
        difference.tasks.to_string(),
    ]
}

fn cause_rows<'a>(summary: &'a Summary, counts: impl Fn(&'a ArmSummary) -> &'a Counts) -> Vec<[String; 2]> {
    let width = summary.arms.iter().map(|arm| arm.arm.len()).max().unwrap_or(0);
    let mut rows = Vec::new();
    for arm in &summary.arms {
        let mut causes: Vec<_> = counts(arm).iter().collect();
        causes.sort_by_key(|(_, count)| Reverse(*count));
        for (cause, count) in causes {
            // A cause is whatever the file said.
            rows.push([format!("{:width$}  {}", arm.arm, cause.escape_debug()), count.to_string()]);
        }
    }
    rows
}

fn notes(arm: &ArmSummary) -> Vec<String> {
    let mut notes = Vec::new();
    if arm.trials.ungraded > 0 {
        notes.push("its ungraded trials had no verifier, and so have no reward".into());
    }
    if arm.tasks > 0 && arm.tasks_missing > 0 {
        notes.push(format!("tasks of the study that are not in its mean: {}", arm.tasks_missing));
    }
    if arm.replaced_verdicts > 0 {
        notes.push(format!("verdicts that a later line of the same cell replaced: {}", arm.replaced_verdicts));
    }
    if arm.money.reserved_usd > 0.0 || arm.money.attempts_of_unknown_cost > 0 {
        notes.push(total(&arm.money));
    }
    notes
}

fn total(money: &Money) -> String {
    let mut text = format!("{} billed", dollars(money.cost_usd));
    if money.reserved_usd > 0.0 {
        text += &format!("; {} more is only reserved", dollars(money.reserved_usd));
    }
    if money.attempts_of_unknown_cost > 0 {
        text += &format!("; attempts of unknown cost: {}", money.attempts_of_unknown_cost);
    }
    text
}

fn dollars(amount: f64) -> String {
    if amount > 0.0 && amount < 1.0 { format!("${amount:.4}") } else { format!("${amount:.2}") }
}

/// The first column is a name and the rest are figures. A table with no rows is left out.
fn table<const COLUMNS: usize>(
    out: &mut impl Write,
    header: [&str; COLUMNS],
    mut rows: Vec<[String; COLUMNS]>,
) -> io::Result<()> {
    if rows.is_empty() {
        return Ok(());
    }
    rows.insert(0, header.map(String::from));
    let widths: [usize; COLUMNS] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
    for row in &rows {
        write!(out, "{:<1$}", row[0], widths[0])?;
        for (figure, width) in row.iter().zip(widths).skip(1) {
            write!(out, "  {figure:>width$}")?;
        }
        writeln!(out)?;
    }
    writeln!(out)
}
