//! The routes that the operator knows. A request can only name one of them.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, bail, ensure};
use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};
use url::{Host, Url};

use super::transport::Key;
use super::usd;
use crate::contract::{Refused, Rejection, RejectionCause, RouteName};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    route: Vec<Route>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Route {
    pub endpoint: String,
    pub model: String,
    pub provider: String,
    #[serde(default)]
    pub(super) kind: Kind,
    pub(super) provider_name: Option<String>,
    pub(super) max_prompt_price: Option<f64>,
    pub(super) max_completion_price: Option<f64>,
    api_key_env: Option<String>,
    #[serde(default)]
    pub(super) model_aliases: Vec<String>,
    #[serde(default)]
    pub(super) extra_fields: Vec<String>,
    #[serde(default)]
    pub(super) token_limit_field: TokenLimitField,
    #[serde(default)]
    pub forced_tool_choice: bool,
    /// It can hold a password, so it stays out of results.
    #[serde(skip_serializing)]
    pub(super) proxy: Option<String>,
    #[serde(skip)]
    pub(super) client: OnceLock<Result<reqwest::Client, String>>,
    /// Why no more calls go down this route.
    #[serde(skip)]
    pub(super) closed: OnceLock<String>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    #[default]
    OpenRouter,
    /// A plain OpenAI-compatible server, which has no providers and states no cost.
    OpenAi,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TokenLimitField {
    #[default]
    MaxTokens,
    MaxCompletionTokens,
}

pub struct Routes(Vec<Arc<Route>>);

impl Routes {
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let built_in = Self::parse(include_str!("routes.toml"))?;
        let Some(path) = path else { return Ok(built_in) };
        let read = || Self::parse(&std::fs::read_to_string(path)?);
        let Self(mut routes) = read().with_context(|| format!("--routes {}", path.display()))?;
        let kept: Vec<_> = built_in.0.into_iter().filter(|old| !routes.iter().any(|new| new.is(&old.name()))).collect();
        routes.extend(kept);
        Ok(Self(routes))
    }

    fn parse(text: &str) -> Result<Self> {
        // Only the message: the parser's own report quotes the line, which can hold a proxy's password.
        let File { route: routes } = toml::from_str(text).map_err(|error| {
            let line = error.span().map_or(1, |span| text[..span.start].matches('\n').count() + 1);
            anyhow::anyhow!("line {line}: {}", error.message())
        })?;
        ensure!(!routes.is_empty(), "it has no [[route]] table");
        for (index, route) in routes.iter().enumerate() {
            route.validate().with_context(|| format!("route {} ({})", index + 1, route.model))?;
            let repeated = routes[..index].iter().any(|earlier| earlier.is(&route.name()));
            ensure!(!repeated, "route {} repeats the endpoint, model and provider of an earlier one", index + 1);
        }
        Ok(Self(routes.into_iter().map(Arc::new).collect()))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Route>> {
        self.0.iter()
    }

    /// A rejection quotes the request, which can hold a key by mistake.
    pub fn without_keys(&self, Refused { cell_id, rejection }: Refused) -> Refused {
        let keys: Vec<_> = self.iter().filter_map(|route| route.key().ok().flatten()).collect();
        let redact = |text| keys.iter().fold(text, |text, key| key.redact(text, false));
        Refused { cell_id: cell_id.map(redact), rejection: rejection.cause.because(redact(rejection.detail)) }
    }

    pub fn find(&self, name: &RouteName) -> Result<Arc<Route>, Rejection> {
        self.iter().find(|route| route.is(name)).cloned().ok_or_else(|| {
            let RouteName { endpoint, model, provider } = name;
            RejectionCause::UnknownRoute.because(format!(
                "model_route: {model} via {provider} at {endpoint} is not known; add it with --routes, or use one of: {self}"
            ))
        })
    }
}

impl std::fmt::Display for Routes {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let note = |route: &Route| if route.is(&RouteName::default()) { " (retired)" } else { "" };
        let describe = |group: &[Arc<Route>]| {
            let routes: Vec<_> =
                group.iter().map(|route| format!("{} via {}{}", route.model, route.provider, note(route))).collect();
            format!("{} at {}", routes.join(", "), group[0].endpoint)
        };
        let groups: Vec<_> = self.0.chunk_by(|one, next| one.endpoint == next.endpoint).map(describe).collect();
        formatter.write_str(&groups.join("; "))
    }
}

impl Route {
    pub fn name(&self) -> RouteName {
        RouteName { endpoint: self.endpoint.clone(), model: self.model.clone(), provider: self.provider.clone() }
    }

    fn is(&self, name: &RouteName) -> bool {
        self.endpoint == name.endpoint && self.model == name.model && self.provider == name.provider
    }

    /// The most that a call can cost. A byte is at most one token, and a cache write costs up to twice the prompt price.
    pub fn worst_case(&self, request_bytes: usize, max_output_tokens: u32) -> Decimal {
        let price = |price: Option<f64>| price.and_then(usd).unwrap_or_default() / Decimal::from(1_000_000);
        let prompt = Decimal::from(2 * request_bytes) * price(self.max_prompt_price);
        (prompt + Decimal::from(max_output_tokens) * price(self.max_completion_price)).normalize()
    }

    /// llama.cpp ignores a choice by name. With one tool, `required` says the same.
    pub fn adapt_tool_choice(&self, body: &mut serde_json::Value) {
        let has_one_tool = body["tools"].as_array().is_some_and(|tools| tools.len() == 1);
        if self.kind == Kind::OpenAi && has_one_tool && body["tool_choice"]["type"] == "function" {
            body["tool_choice"] = "required".into();
        }
    }

    /// Claude's prompt cache is opt-in.
    pub fn needs_cache_control(&self) -> bool {
        self.kind == Kind::OpenRouter && self.model.starts_with("anthropic/")
    }

    fn key_variable(&self) -> Option<&str> {
        self.api_key_env.as_deref().or((self.kind == Kind::OpenRouter).then_some("OPENROUTER_API_KEY"))
    }

    pub(super) fn key(&self) -> Result<Option<Key>, String> {
        self.key_variable().map(Key::from_env).transpose()
    }

    fn validate(&self) -> Result<()> {
        let url = Url::parse(&self.endpoint).context("endpoint is not a URL")?;
        ensure!(matches!(url.scheme(), "http" | "https"), "endpoint must start with https:// or http://");
        ensure!(
            url.username().is_empty() && url.password().is_none() && url.query().is_none() && url.fragment().is_none(),
            "endpoint is published in results, so it must have no user, password, query or fragment"
        );
        let proxy = self.proxy.as_deref().map(Url::parse).transpose().context("proxy is not a URL")?;
        let is_http = |proxy: &Url| matches!(proxy.scheme(), "http" | "https");
        ensure!(proxy.iter().all(is_http), "proxy must start with http:// or https://");
        if let Some(variable) = self.key_variable() {
            let is_name =
                !variable.is_empty() && variable.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
            ensure!(is_name, "api_key_env must be the name of a variable, not the key itself");
            let stays_here = is_loopback(&url) && proxy.iter().all(is_loopback);
            ensure!(url.scheme() == "https" || stays_here, "a key travels over plain http only to loopback; use https");
        }
        let prices = [("max_prompt_price", self.max_prompt_price), ("max_completion_price", self.max_completion_price)];
        for (name, price) in prices {
            match (self.kind, price) {
                (Kind::OpenRouter, Some(0.0..=1e6)) | (Kind::OpenAi, None) => {}
                (Kind::OpenRouter, _) => bail!("{name} must be set, in USD per million tokens, from 0 to 1000000"),
                (Kind::OpenAi, Some(_)) => bail!("{name} has no meaning with kind = \"openai\", which states no cost"),
            }
        }
        let is_named = self.kind == Kind::OpenAi || self.provider_name.is_some();
        ensure!(is_named, "provider_name must be set to the name that responses carry, such as \"Amazon Bedrock\"");
        Ok(())
    }
}

fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    }
}
