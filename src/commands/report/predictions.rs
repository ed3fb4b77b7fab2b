//! `--predictions`: the file that SWE-bench's own grader reads.

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde::Serialize;

use super::cell::{CellEnding, Study, Verdict};

const TASKS_NAMED: usize = 10;

#[derive(Serialize)]
struct Prediction<'a> {
    instance_id: &'a str,
    model_name_or_path: &'a str,
    model_patch: &'a str,
}

pub fn write(out: &mut impl Write, study: &Study, repeat: Option<u64>) -> io::Result<()> {
    let mut unscored = Vec::new();
    for (name, arm) in &study.arms {
        for (task, repeats) in &arm.tasks {
            let Some(verdict) = choose(repeats, repeat) else {
                unscored.push(task.as_str());
                continue;
            };
            let prediction = Prediction { instance_id: task, model_name_or_path: name, model_patch: &verdict.patch };
            serde_json::to_writer(&mut *out, &prediction)?;
            writeln!(out)?;
        }
    }
    if !unscored.is_empty() {
        let count = unscored.len();
        let more = if count > TASKS_NAMED { ", ..." } else { "" };
        unscored.truncate(TASKS_NAMED);
        log::warn!("tasks with no verdict are left out, {count} in all: {}{more}", unscored.join(", "));
    }
    Ok(())
}

/// The grader keeps one prediction for each task. The choice never depends on how good a verdict is.
fn choose(repeats: &BTreeMap<String, CellEnding>, wanted: Option<u64>) -> Option<&Verdict> {
    let mut verdicts = BTreeMap::new();
    for (repeat, ending) in repeats {
        if let Some(verdict) = ending.verdict() {
            verdicts.insert(repeat.parse().unwrap_or(u64::MAX), verdict);
        }
    }
    match wanted {
        Some(repeat) => verdicts.remove(&repeat),
        None => verdicts.into_values().next(),
    }
}
