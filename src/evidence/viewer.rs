//! The `result.json` that `harbor view` and Pier read.

use std::path::Path;

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::contract::{Request, TrialResult};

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
            "metadata": {"cell_id": request.cell, "outcome": result.outcome},
        },
        "exception_info": exception,
        "started_at": started.to_string(),
        "finished_at": finished,
    })
}
