//! Fits an agent's cleaned request to the route.

use hyper::HeaderMap;
use serde_json::{Value, json};

use super::request::Cleaned;
use super::translate;
use crate::contract::{Fault, Stop};
use crate::model::api::Api;
use crate::model::convert::items;
use crate::model::estimate::PromptPart;
use crate::model::kind::ProviderKind;
use crate::model::outgoing::{Body, Outgoing, Release};
use crate::model::route::Route;

const BETA_HEADER: &str = "anthropic-beta";
/// One changes how the key is read, and the other the price.
const REFUSED_BETAS: [&str; 2] = ["oauth-", "context-1m-"];

/// Adds to `cleaned.removed` what the route cannot take.
pub fn outgoing(route: &Route, release: Release, cleaned: &mut Cleaned, headers: &HeaderMap) -> Result<Outgoing, Stop> {
    let mut api = cleaned.api;
    if release == Release::Current {
        cleaned.remove_fields(|field| route.lacks(field));
    }
    let mut members = match (route.kind, api) {
        (ProviderKind::Anthropic, Api::Responses) => {
            let why = "the agent speaks the Responses API, which Anthropic does not serve; use another agent or route";
            return Err(Fault::ProviderError.because(why));
        }
        (ProviderKind::Anthropic, Api::Chat) => {
            cleaned.remove_fields(|field| !translate::carries(field));
            api = Api::Messages;
            translate::request(&std::mem::take(&mut cleaned.body))
        }
        _ => std::mem::take(&mut cleaned.body),
    };
    if route.kind == ProviderKind::OpenAi {
        fit_to_openai(api, &mut members);
    }
    if route.needs_cache_control() && api != Api::Responses && release == Release::Current && !marks_a_cache(&members) {
        members["cache_control"] = json!({"type": "ephemeral"});
    }
    let parts = parts(api, &members);
    let mut outgoing =
        Body { api, members, parts, max_output_tokens: cleaned.max_output_tokens }.into_outgoing(route, release);
    if route.kind == ProviderKind::Anthropic {
        outgoing.headers = betas(headers);
    }
    Ok(outgoing)
}

fn fit_to_openai(api: Api, members: &mut Value) {
    // llama.cpp ignores a choice by name. With one tool, `required` says the same.
    if items(&members["tools"]).len() == 1 && members["tool_choice"]["type"] == "function" {
        members["tool_choice"] = "required".into();
    }
    // OpenAI would keep every response, though the relay lets no request refer to one.
    if api == Api::Responses
        && members["include"].as_array().is_some_and(|it| it.contains(&"reasoning.encrypted_content".into()))
    {
        members["store"] = false.into();
    }
}

/// An agent that marks the cache itself may have used up the marks that a request can have.
fn marks_a_cache(value: &Value) -> bool {
    match value {
        Value::Object(members) => members.contains_key("cache_control") || members.values().any(marks_a_cache),
        Value::Array(items) => items.iter().any(marks_a_cache),
        _ => false,
    }
}

fn parts(api: Api, members: &Value) -> Vec<PromptPart> {
    let preamble = ["system", "instructions", "tools"].into_iter().filter_map(|name| members.get(name));
    preamble.chain(items(&members[api.history()])).map(|value| PromptPart::of(value.to_string().as_bytes())).collect()
}

/// Anthropic refuses a field of a beta feature without its header. OpenRouter adds those headers itself.
fn betas(headers: &HeaderMap) -> HeaderMap {
    let is_allowed = |beta: &&str| {
        let is_name = !beta.is_empty()
            && beta.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-');
        is_name && !REFUSED_BETAS.iter().any(|refused| beta.starts_with(refused))
    };
    let lists = headers.get_all(BETA_HEADER).iter().filter_map(|list| list.to_str().ok());
    let betas: Vec<_> = lists.flat_map(|list| list.split(',')).map(str::trim).filter(is_allowed).take(64).collect();
    let mut forwarded = HeaderMap::new();
    if !betas.is_empty() {
        forwarded.insert(BETA_HEADER, betas.join(",").parse().expect("the names are ASCII"));
    }
    forwarded
}
