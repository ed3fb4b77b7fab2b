//! The `result.json` files, of a trial and of the whole directory, that `harbor view` and Pier read.

use std::path::Path;

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::contract::{Ref, Request, TrialResult};

/// Tells our summary from another program's file of the same name.
pub const GENERATOR: &str = "pier-bridge";

/// Without it, the viewer takes every trial for pending.
pub fn job(root: &Path, trials: impl Iterator<Item = Value>) -> Value {
    let (mut count, mut failed, mut cost) = (0, 0, Some(0.0));
    let mut started = Timestamp::now();
    for trial in trials {
        count += 1;
        failed += u64::from(!trial["exception_info"].is_null());
        let spent = &trial["agent_result"];
        let made_calls = spent["metadata"]["requests"] != 0;
        cost = cost.zip(if made_calls { spent["cost_usd"].as_f64() } else { Some(0.0) }).map(|(sum, own)| sum + own);
        started = started.min(trial["started_at"].as_str().and_then(|time| time.parse().ok()).unwrap_or(started));
    }
    json!({
        "generator": GENERATOR,
        "id": Ref::of(root.as_os_str().as_encoded_bytes()).hex()[..32],
        "started_at": started.to_string(),
        "finished_at": Timestamp::now().to_string(),
        "n_total_trials": count,
        "stats": {"n_completed_trials": count, "n_errored_trials": failed, "cost_usd": cost},
    })
}

pub fn trial(request: &Request, result: &TrialResult, agent: &str, directory: &Path, started: Timestamp) -> Value {
    let (subject, arm, _) = request.cell.parts();
    let (route, usage, finished) = (&request.route, result.usage, Timestamp::now().to_string());
    let exception = result.outcome.failure().map(|(cause, detail)| {
        json!({
            "exception_type": format!("{}: {cause}", result.outcome.kind()),
            "exception_message": detail,
            "exception_traceback": "",
            "occurred_at": finished,
        })
    });
    json!({
        "task_name": subject,
        "source": arm,
        "trial_name": request.cell.trial_name(),
        "trial_uri": url::Url::from_directory_path(directory).map(String::from).unwrap_or_default(),
        "task_id": {"path": subject},
        "task_checksum": request.package.digest.hex(),
        "config": {
            "task": {"path": subject},
            "trial_name": request.cell.trial_name(),
            "agent": {"name": agent, "model_name": route.model},
            "verifier": {"disable": true},
        },
        "agent_info": {
            "name": agent,
            "version": env!("CARGO_PKG_VERSION"),
            "model_info": {"name": route.model, "provider": route.provider},
        },
        "agent_result": {
            "n_input_tokens": usage.and_then(|usage| usage.prompt_tokens),
            "n_output_tokens": usage.and_then(|usage| usage.completion_tokens),
            "cost_usd": usage.and_then(|usage| usage.cost_usd),
            "metadata": {"cell_id": request.cell, "outcome": result.outcome, "requests": usage.map_or(0, |usage| usage.requests)},
        },
        "exception_info": exception,
        "started_at": started.to_string(),
        "finished_at": finished,
    })
}
