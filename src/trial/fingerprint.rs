//! What a stored result must agree with to stand in for a trial. It is part of the output directory's format.
//!
//! The first release's members, their order and their values are frozen: a change would run every stored cell again.
//! Anything newer enters only when a request uses it.

use serde_json::{Map, Value, json};

use super::admitted::Trial;
use super::runtime::Runtime;
use crate::contract::{Agent, AgentKind, Limits, Ref, Tree, Verifier, entries_digest};
use crate::evidence::Fingerprint;

pub fn fingerprint(trial: &Trial, runtime: &Runtime) -> Fingerprint {
    let mut newer = newer_members(trial, runtime);
    let whole = digest(trial, runtime, &newer);
    newer.retain(|name, _| name != "verifier" && name != "verifier_image");
    let without_verifier = trial.request.verifier.is_some().then(|| digest(trial, runtime, &newer));
    Fingerprint { whole, without_verifier }
}

fn digest(trial: &Trial, runtime: &Runtime, newer: &Map<String, Value>) -> Ref {
    let request = &trial.request;
    let route = &request.route;
    let asked = json!({
        "package_digest": request.package.digest,
        "route": {"endpoint": route.endpoint, "model": route.model, "provider": route.provider},
        "limits": limits(&request.limits),
        "network_policy": request.network_policy,
        "agent": agent(&request.agent),
    });
    let mut parts =
        vec![asked, json!(request.exchange), json!(runtime.image.id), json!(trial.bridge.models.replaying())];
    if !newer.is_empty() {
        parts.push(json!(newer));
    }
    Ref::of(Value::Array(parts).to_string())
}

fn limits(limits: &Limits) -> Value {
    json!({
        "cpu": limits.cpu,
        "memory_mb": limits.memory_mb,
        "pids": limits.pids,
        "timeout_s": limits.timeout_s,
        "storage_mb": limits.storage_mb,
    })
}

fn agent(agent: &Agent) -> Value {
    let mut members = match &agent.kind {
        AgentKind::Completion { system_prompt, .. } => json!({"kind": "completion", "system_prompt": system_prompt}),
        AgentKind::Repository(options) => json!({
            "kind": "repository",
            "system_prompt": options.system_prompt,
            "command_timeout_s": options.command_timeout_s,
            "max_tool_output_bytes": options.max_tool_output_bytes,
            "max_conversation_bytes": options.max_conversation_bytes,
            "temperature": options.temperature,
        }),
        AgentKind::Command { argv, .. } => json!({"kind": "command", "argv": argv}),
        AgentKind::Oracle => return json!({"kind": "oracle", "env": agent.env}),
        AgentKind::Nop => return json!({"kind": "nop"}),
    };
    members["max_turns"] = json!(agent.calls.max_turns);
    members["max_cost_usd"] = json!(agent.calls.max_cost_usd);
    members["max_output_tokens"] = json!(agent.calls.max_output_tokens);
    members["max_request_bytes"] = json!(agent.calls.max_request_bytes);
    members["max_response_bytes"] = json!(agent.calls.max_response_bytes);
    members["request_timeout_s"] = json!(agent.calls.request_timeout_s);
    members["env"] = json!(agent.env);
    members["writable_prefixes"] = json!(agent.writable_prefixes);
    members
}

/// Images count by their ids, so their names are left out.
fn newer_members(trial: &Trial, runtime: &Runtime) -> Map<String, Value> {
    let request = &trial.request;
    let environment = &request.environment;
    let later_options = request.agent.later_options();
    let members = [
        ("agent", (!later_options.is_empty()).then(|| json!(later_options))),
        ("in_place", environment.in_place().then(|| json!(true))),
        ("workdir", environment.workdir.as_ref().map(|workdir| json!(workdir))),
        ("user", environment.user.as_ref().map(|user| json!(user))),
        ("env", (!environment.env.is_empty()).then(|| json!(environment.env))),
        ("verifier", request.verifier.as_ref().map(verifier)),
        ("verifier_image", runtime.verifier_image.as_ref().map(|image| json!(image.id))),
        ("tools", trial.bridge.tools_digest.as_ref().map(|digest| json!(digest))),
        ("solution", (!request.solution.is_empty()).then(|| json!(sealed_digest(&request.solution)))),
    ];
    members.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect()
}

fn verifier(verifier: &Verifier) -> Value {
    let collect = verifier.collect.iter().map(|step| json!([step.command, step.timeout_s, step.user]));
    let separate = verifier.separate.as_ref().map(|separate| {
        let artifacts = separate.artifacts.iter().map(|artifact| json!([artifact.path, artifact.exclude]));
        json!({
            "workdir": separate.workdir,
            "env": separate.env,
            "limits": separate.limits.as_ref().map(limits),
            "artifacts": Value::from_iter(artifacts),
        })
    });
    json!({
        "files": sealed_digest(&verifier.files),
        "timeout_s": verifier.timeout_s,
        "user": verifier.user,
        "env": verifier.env,
        "collect": Value::from_iter(collect),
        "separate": separate,
    })
}

pub(super) fn sealed_digest(files: &Tree) -> Ref {
    entries_digest(files.iter().map(|(path, entry)| (&**path, entry)))
}
