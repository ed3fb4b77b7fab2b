//! The `result.json` files, of a trial and of the whole directory, that `harbor view` and Pier read.

use std::collections::BTreeMap;
use std::path::Path;

use jiff::Timestamp;
use rust_decimal::Decimal;
use serde::Deserialize;
use serde_json::{Value, json};

use super::facts::Rewards;
use super::ledger::{Spend, Totals};
use crate::contract::{Ref, Request, TrialResult};

/// Tells our summary from another program's file of the same name.
pub const GENERATOR: &str = "pier-bridge";

/// What the whole directory's file needs of a trial's.
#[derive(Deserialize)]
pub struct TrialSummary {
    /// The arm.
    source: String,
    started_at: String,
    exception_info: Option<serde::de::IgnoredAny>,
    verifier_result: Option<VerifierResult>,
    agent_result: AgentResult,
}

#[derive(Deserialize)]
struct VerifierResult {
    rewards: Rewards,
}

#[derive(Deserialize)]
struct AgentResult {
    cost_usd: Option<f64>,
    metadata: Metadata,
}

#[derive(Deserialize)]
struct Metadata {
    requests: u64,
}

/// Without it, the viewer takes every trial for pending.
pub fn job(root: &Path, trials: impl Iterator<Item = TrialSummary>) -> Value {
    let (mut count, mut failed) = (0, 0);
    let mut cost_is_known = true;
    let mut started = Timestamp::now();
    let mut rewards_by_arm = BTreeMap::<String, Vec<f64>>::new();
    for trial in trials {
        count += 1;
        failed += u64::from(trial.exception_info.is_some());
        cost_is_known &= trial.agent_result.cost_usd.is_some() || trial.agent_result.metadata.requests == 0;
        started = started.min(trial.started_at.parse().unwrap_or(started));
        if let Some(reward) = trial.verifier_result.and_then(|result| result.rewards.reward.as_f64()) {
            rewards_by_arm.entry(trial.source).or_default().push(reward);
        }
    }
    let spend = Totals::read(root).ok().map(|totals| totals.run().normalize());
    let cost_usd = spend.filter(|_| cost_is_known).and_then(known_cost);
    let mut stats = json!({"n_completed_trials": count, "n_errored_trials": failed, "cost_usd": cost_usd});
    for (arm, rewards) in rewards_by_arm {
        let mean = rewards.iter().sum::<f64>() / rewards.len() as f64;
        stats["evals"][arm] = json!({"n_trials": rewards.len(), "metrics": [{"mean": mean}]});
    }
    json!({
        "generator": GENERATOR,
        "id": Ref::of(root.as_os_str().as_encoded_bytes()).hex()[..32],
        "started_at": started.to_string(),
        "finished_at": Timestamp::now().to_string(),
        "n_total_trials": count,
        "stats": stats,
        "spend": spend,
    })
}

/// The viewer has one figure for a cost, so it gets none while some of that is only reserved.
fn known_cost(spend: Spend) -> Option<f64> {
    // Through text, which gives the nearest float.
    (spend.reserved == Decimal::ZERO).then(|| spend.booked.to_string().parse().ok())?
}

/// Of all attempts at the trial. A line of the first release knows only its own.
fn trial_cost(result: &TrialResult) -> (Option<f64>, Option<Spend>) {
    #[derive(Deserialize)]
    struct Facts {
        spend: Spend,
    }
    let own = result.usage.and_then(|usage| usage.cost_usd);
    match artifact::<Facts>(result, "result.json") {
        Some(Facts { spend }) => (own.and(known_cost(spend)), Some(spend)),
        None => (own, None),
    }
}

fn artifact<T: serde::de::DeserializeOwned>(result: &TrialResult, name: &str) -> Option<T> {
    serde_json::from_str(result.artifacts.get(name)?).ok()
}

pub fn trial(request: &Request, result: &TrialResult, agent: &str, directory: &Path, started: Timestamp) -> Value {
    let (subject, arm, _) = request.cell.parts();
    let usage = result.usage;
    let (cost_usd, spend) = trial_cost(result);
    let rewards = artifact::<Rewards>(result, "reward.json");
    let finished = Timestamp::now().to_string();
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
            "agent": {"name": agent, "model_name": request.model_name()},
            "verifier": {"disable": request.verifier.is_none()},
        },
        "agent_info": {
            "name": agent,
            "version": env!("CARGO_PKG_VERSION"),
            "model_info": {"name": request.model_name(), "provider": request.agent.calls_a_model().then_some(&request.route.provider)},
        },
        "agent_result": {
            "n_input_tokens": usage.and_then(|usage| usage.prompt_tokens),
            "n_output_tokens": usage.and_then(|usage| usage.completion_tokens),
            "cost_usd": cost_usd,
            "metadata": {
                "cell_id": request.cell,
                "outcome": result.outcome,
                "requests": usage.map_or(0, |usage| usage.requests),
                "spend": spend,
            },
        },
        "verifier_result": rewards.map(|rewards| json!({"rewards": rewards})),
        "exception_info": exception,
        "started_at": started.to_string(),
        "finished_at": finished,
    })
}
