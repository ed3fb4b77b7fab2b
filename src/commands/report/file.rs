//! Reads a file of result lines, in which a cell can have several.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{BufRead, BufReader};
use std::path::Path;

use anyhow::{Context, Result, bail};
use rust_decimal::Decimal;
use serde::Deserialize;

use super::cell::{CellEnding, Cost, Patches, Study};
use super::line::Line;
use crate::contract::{CellId, without_bom};
use crate::evidence::Spend;

/// What `result.json` says of money.
#[derive(Default, Deserialize)]
struct Facts {
    /// With an output directory, of every attempt at the cell so far.
    spend: Option<Spend>,
    /// Its usage includes that of an earlier attempt.
    #[serde(default)]
    continued: bool,
}

/// Two lower bounds on what a cell cost. Lines cannot tell whether their runs shared a directory, so the higher counts.
#[derive(Default)]
struct CellCost {
    sum_of_lines: Cost,
    highest_spend: Cost,
}

#[derive(Default)]
struct Reader {
    study: Study,
    costs: HashMap<CellId, CellCost>,
    hasher: RandomState,
    verdicts_seen: HashSet<u64>,
}

pub fn read(path: &Path, patches: Patches) -> Result<Study> {
    let mut lines = BufReader::with_capacity(1 << 20, File::open(path)?);
    let mut reader = Reader::default();
    let mut bytes = Vec::new();
    for number in 1u64.. {
        bytes.clear();
        if lines.read_until(b'\n', &mut bytes)? == 0 {
            break;
        }
        let text = without_bom(&bytes).trim_ascii();
        if text.is_empty() {
            continue;
        }
        match serde_json::from_slice(text) {
            Ok(line) => reader.add(&line, patches).with_context(|| format!("line {number}"))?,
            Err(error) if error.is_eof() && !bytes.ends_with(b"\n") => {
                log::warn!("line {number} is left out: it is cut short, or still being written");
                break;
            }
            Err(error) => bail!("line {number} is not a result: {error}"),
        }
    }
    Ok(reader.finish())
}

impl Reader {
    fn add(&mut self, line: &Line, patches: Patches) -> Result<()> {
        let ending = line.ending(patches)?;
        let cell = match CellId::try_from(line.cell_id.clone().unwrap_or_default()) {
            Ok(cell) => cell,
            Err(_) if matches!(ending, CellEnding::Rejected(_)) => {
                self.study.stray_rejections += 1;
                return Ok(());
            }
            Err(why) => bail!("cell_id: {why}"),
        };
        if ending.verdict().is_some() && self.was_seen(line) {
            return Ok(());
        }
        let facts = match &line.artifacts.facts {
            Some(text) => serde_json::from_str(text).context("result.json")?,
            None => Facts::default(),
        };
        self.costs.entry(cell.clone()).or_default().add(line, &facts)?;
        self.study.record(&cell, ending);
        Ok(())
    }

    /// A resumed run prints every stored verdict again. Two real trials differ at least in their timings.
    fn was_seen(&mut self, line: &Line) -> bool {
        let marks = (&line.cell_id, &line.outcome, &line.artifacts.facts, &line.artifacts.rewards);
        !self.verdicts_seen.insert(self.hasher.hash_one(marks))
    }

    fn finish(mut self) -> Study {
        for (cell, cost) in self.costs {
            self.study.arm_of(&cell).cost += higher(cost.sum_of_lines, cost.highest_spend);
        }
        self.study
    }
}

impl CellCost {
    fn add(&mut self, line: &Line, facts: &Facts) -> Result<()> {
        if let Some(spend) = facts.spend {
            self.highest_spend = higher(self.highest_spend, spend.into());
        }
        if !facts.continued {
            self.sum_of_lines += cost_of(line).context("trajectory.json")?;
        }
        Ok(())
    }
}

fn higher(first: Cost, second: Cost) -> Cost {
    if second.at_worst() > first.at_worst() { second } else { first }
}

fn cost_of(line: &Line) -> Result<Cost> {
    #[derive(Deserialize)]
    struct Trajectory {
        responses: Vec<Charge>,
    }
    #[derive(Deserialize)]
    struct Charge {
        cost_usd: Option<Decimal>,
        reserved_usd: Option<Decimal>,
    }

    let Some(usage) = &line.usage else { return Ok(Cost::default()) };
    if let Some(billed) = usage.cost_usd.and_then(|usd| Decimal::try_from(usd).ok()) {
        return Ok(Cost { billed, ..Cost::default() });
    }
    // One unknown charge makes the line's cost null. The trajectory still has the others.
    let mut cost = Cost::default();
    if let Some(quoted) = line.artifacts.trajectory {
        let text: String = serde_json::from_str(quoted.get())?;
        for charge in serde_json::from_str::<Trajectory>(&text)?.responses {
            match charge.cost_usd {
                Some(billed) => cost += Cost { billed, ..Cost::default() },
                None => cost += Cost { reserved: charge.reserved_usd.unwrap_or_default(), ..Cost::default() },
            }
        }
    }
    cost.unknown_attempts = cost.reserved.is_zero().into();
    Ok(cost)
}
