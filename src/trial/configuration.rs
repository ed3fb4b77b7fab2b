//! `configuration.json`: the request as it was resolved, and what it ran on.

use serde::Serialize;
use serde_json::Value;

use super::admitted::Trial;
use super::fingerprint::sealed_digest;
use crate::agent;
use crate::contract::{Agent, CellId, Environment, Identity, Limits, Ref};
use crate::model::Route;

#[derive(Serialize)]
struct Configuration<'a> {
    package_digest: &'a Ref,
    /// Null for an agent that calls no model.
    route: Option<&'a Route>,
    limits: &'a Limits,
    network_policy: &'a str,
    agent: &'a Agent,
    cell_id: &'a CellId,
    prompts: Value,
    /// Null without an engine or an image.
    identity: Option<Identity>,
    bridge_version: &'static str,
    replayed: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    environment: Option<&'a Environment>,
    #[serde(skip_serializing_if = "Option::is_none")]
    verifier: Option<VerifierSummary<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tools_digest: Option<&'a Ref>,
}

#[derive(Serialize)]
struct VerifierSummary<'a> {
    files_digest: Ref,
    timeout_s: f64,
    separate: bool,
    /// Null where it is the trial's.
    image_digest: Option<&'a Ref>,
}

pub fn configuration(trial: &Trial) -> Value {
    let request = &trial.request;
    let runtime = trial.runtime.as_ref().ok();
    let verifier = request.verifier.as_ref().map(|verifier| VerifierSummary {
        files_digest: sealed_digest(&verifier.files),
        timeout_s: verifier.timeout_s,
        separate: verifier.separate.is_some(),
        image_digest: runtime.and_then(|runtime| runtime.verifier_image.as_ref()).map(|image| &image.id),
    });
    serde_json::json!(Configuration {
        package_digest: &request.package.digest,
        route: request.agent.calls_a_model().then_some(&trial.vetted.route),
        limits: &request.limits,
        network_policy: &request.network_policy,
        agent: &request.agent,
        cell_id: &request.cell,
        prompts: agent::prompt_digests(request),
        identity: runtime.map(|runtime| Identity::with_image(runtime.image.id.clone())),
        bridge_version: env!("CARGO_PKG_VERSION"),
        replayed: trial.bridge.models.replaying(),
        environment: Some(&request.environment).filter(|environment| **environment != Environment::default()),
        verifier,
        tools_digest: trial.bridge.tools_digest.as_ref(),
    })
}
