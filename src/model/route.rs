//! One route, as its operator wrote it.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};
use url::{Host, Url};

use super::api::Api;
use super::estimate::Size;
use super::key::{Key, KeyError};
use super::kind::ProviderKind;
use super::money::usd;
use super::price::{CacheLife, Prices};
use crate::contract::RejectionCause::{InvalidRequest, UnknownRoute, UnsupportedLimits};
use crate::contract::{AgentKind, Rejection, Request, RouteName};

const DEFAULT_PATIENCE: Duration = Duration::from_secs(600);

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Route {
    pub endpoint: String,
    pub model: String,
    pub provider: String,
    #[serde(default)]
    pub(super) kind: ProviderKind,
    pub(super) provider_name: Option<String>,
    pub(super) max_prompt_price: Option<f64>,
    pub(super) max_completion_price: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cache_read_price: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cache_write_price: Option<f64>,
    api_key_env: Option<String>,
    #[serde(default)]
    pub(super) model_aliases: Vec<String>,
    #[serde(default)]
    pub(super) extra_fields: Vec<String>,
    token_limit_field: Option<TokenLimitField>,
    #[serde(default)]
    forced_tool_choice: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) unsupported_parameters: Vec<String>,
    /// It changes no verdict, so it stays out of results.
    #[serde(skip_serializing)]
    resend_for_s: Option<f64>,
    /// It can hold a password, so it stays out of results.
    #[serde(skip_serializing)]
    pub(super) proxy: Option<String>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum TokenLimitField {
    MaxTokens,
    MaxCompletionTokens,
}

impl Route {
    pub fn name(&self) -> RouteName {
        RouteName { endpoint: self.endpoint.clone(), model: self.model.clone(), provider: self.provider.clone() }
    }

    pub(super) fn is(&self, name: &RouteName) -> bool {
        self.endpoint == name.endpoint && self.model == name.model && self.provider == name.provider
    }

    /// Whether the `completion` agent may force its tool.
    pub fn forces_tool_choice(&self) -> bool {
        self.forced_tool_choice
    }

    /// The most that a trial's first call can cost.
    pub(super) fn worst_case(&self, request_bytes: usize, max_output_tokens: u32) -> Decimal {
        let prompt_tokens = Size { bytes: request_bytes, parts: Vec::new() }.most_tokens();
        self.prices().unwrap_or_default().worst_case(prompt_tokens, CacheLife::Usual, max_output_tokens)
    }

    /// Refuses a request whose first call could not be sent on this route. It is not for a cell that is stored or
    /// replayed, which sends nothing.
    pub fn check_first_call(&self, request: &Request, request_bytes: usize) -> Result<(), Rejection> {
        if self.prices().is_none() && self.key_variable().is_some() {
            return Err(UnknownRoute.because(format!(
                "model_route: the route to {} has a key but no prices, so no cap could hold; in --routes, set \
                 max_prompt_price and max_completion_price in USD per million tokens, or both to 0 if it is free",
                self.model
            )));
        }
        if matches!(&request.agent.kind, AgentKind::Repository(options) if options.temperature.is_some())
            && self.lacks("temperature")
        {
            let detail = format!("agent.temperature: {} via {} takes none; leave it out", self.model, self.provider);
            return Err(InvalidRequest.because(detail));
        }
        let limits = &request.agent.calls;
        let worst_case = self.worst_case(request_bytes, limits.max_output_tokens);
        if request.rules.forgives && Some(worst_case) > usd(limits.max_cost_usd) {
            return Err(UnsupportedLimits.because(format!(
                "agent.max_cost_usd: is {}, and the first call can cost ${worst_case}; raise it, or lower \
                 agent.max_output_tokens",
                limits.max_cost_usd
            )));
        }
        Ok(())
    }

    /// `None` if the route has none, and so no call on it has a known cost.
    pub(super) fn prices(&self) -> Option<Prices> {
        let prompt = usd(self.max_prompt_price?)?;
        Some(Prices {
            prompt,
            completion: usd(self.max_completion_price?)?,
            cache_read: self.cache_read_price.and_then(usd).unwrap_or(prompt * self.kind.cache_read_share()),
            cache_write: self.cache_write_price.and_then(usd).unwrap_or(prompt * Prices::CACHE_WRITE_SHARE),
        })
    }

    pub(super) fn token_cap_field(&self, api: Api) -> &'static str {
        match (api, self.token_limit_field) {
            (Api::Responses, _) => "max_output_tokens",
            (Api::Chat, Some(TokenLimitField::MaxCompletionTokens)) => "max_completion_tokens",
            // OpenAI's reasoning models refuse the old name. Other servers can ignore the new one, and then have no cap.
            (Api::Chat, None) if self.is_openais_own() => "max_completion_tokens",
            (Api::Chat | Api::Messages, _) => "max_tokens",
        }
    }

    fn is_openais_own(&self) -> bool {
        let is_gpt = self.model.strip_prefix("gpt-").or(self.model.strip_prefix('o'));
        let has_their_name = is_gpt.is_some_and(|version| version.starts_with(|first: char| first.is_ascii_digit()));
        self.kind == ProviderKind::OpenAi && (has_their_name || self.endpoint.starts_with("https://api.openai.com/"))
    }

    pub(super) fn lacks(&self, parameter: &str) -> bool {
        self.unsupported_parameters.iter().any(|name| name == parameter)
    }

    /// Claude's prompt cache is opt-in.
    pub(super) fn needs_cache_control(&self) -> bool {
        self.kind == ProviderKind::Anthropic || (self.kind.is_router() && self.model.starts_with("anthropic/"))
    }

    /// For how long a call that gives nothing is sent again.
    pub(super) fn patience(&self) -> Duration {
        self.resend_for_s.map_or(DEFAULT_PATIENCE, Duration::from_secs_f64)
    }

    pub(super) fn key(&self) -> Result<Option<Key>, KeyError> {
        self.key_variable().map(Key::from_env).transpose()
    }

    fn key_variable(&self) -> Option<&str> {
        self.api_key_env.as_deref().or(self.kind.default_key_variable())
    }

    pub(super) fn validate(&self) -> Result<()> {
        self.validate_addresses()?;
        self.validate_prices()?;
        ensure!(matches!(self.resend_for_s, None | Some(0.0..=86_400.0)), "resend_for_s must be from 0 to 86400");
        let is_named = !self.kind.is_router() || self.provider_name.is_some();
        ensure!(is_named, "provider_name must be set to the name that responses carry, such as \"Amazon Bedrock\"");
        Ok(())
    }

    fn validate_addresses(&self) -> Result<()> {
        let is_http = |url: &Url| matches!(url.scheme(), "http" | "https");
        let url = Url::parse(&self.endpoint).context("endpoint is not a URL")?;
        ensure!(is_http(&url), "endpoint must start with https:// or http://");
        ensure!(
            url.username().is_empty() && url.password().is_none() && url.query().is_none() && url.fragment().is_none(),
            "endpoint is published in results, so it must have no user, password, query or fragment"
        );
        let proxy = self.proxy.as_deref().map(Url::parse).transpose().context("proxy is not a URL")?;
        ensure!(proxy.iter().all(is_http), "proxy must start with http:// or https://");
        let Some(variable) = self.key_variable() else { return Ok(()) };
        let is_name = !variable.is_empty() && variable.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        ensure!(is_name, "api_key_env must be the name of a variable, not the key itself");
        let stays_here = is_loopback(&url) && proxy.iter().all(is_loopback);
        ensure!(url.scheme() == "https" || stays_here, "a key travels over plain http only to loopback; use https");
        Ok(())
    }

    fn validate_prices(&self) -> Result<()> {
        let main = [("max_prompt_price", self.max_prompt_price), ("max_completion_price", self.max_completion_price)];
        let cache = [("cache_read_price", self.cache_read_price), ("cache_write_price", self.cache_write_price)];
        let is_priced = self.kind.is_router() || main.iter().chain(&cache).any(|(_, price)| price.is_some());
        for (name, price) in main {
            let is_sound = !is_priced || matches!(price, Some(0.0..=1e6));
            ensure!(is_sound, "{name} must be set, in USD per million tokens, from 0 to 1000000");
        }
        for (name, price) in cache {
            match price {
                Some(_) if self.kind.is_router() => {
                    bail!("{name} has no meaning on OpenRouter, which states each cost")
                }
                None | Some(0.0..=1e6) => {}
                Some(_) => bail!("{name} must be in USD per million tokens, from 0 to 1000000"),
            }
        }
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

#[cfg(test)]
impl Route {
    /// A route to the model `m`, with these keys of TOML.
    pub(super) fn with(keys: &str) -> Self {
        toml::from_str(&format!("endpoint = 'http://127.0.0.1/v1'\nmodel = 'm'\nprovider = 'p'\n{keys}")).unwrap()
    }

    pub(super) fn priced(kind: &str) -> Self {
        Self::with(&format!("kind = '{kind}'\nprovider_name = 'P'\nmax_prompt_price = 2\nmax_completion_price = 10"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_key_is_named() {
        let cases = [
            ("provider_name = 'P'", "max_prompt_price must be set"),
            ("kind = 'openai'\nmax_prompt_price = 1", "max_completion_price must be set"),
            ("kind = 'anthropic'\ncache_read_price = 1", "max_prompt_price must be set"),
            ("kind = 'openai'\nmax_prompt_price = nan\nmax_completion_price = 1", "max_prompt_price must be set"),
            ("max_prompt_price = 1\nmax_completion_price = 1\ncache_read_price = 1", "cache_read_price has no meaning"),
            ("kind = 'openai'\nresend_for_s = -1", "resend_for_s must be"),
            ("kind = 'openai'\napi_key_env = 'sk-abc'", "not the key itself"),
        ];
        for (keys, complaint) in cases {
            let error = Route::with(keys).validate().unwrap_err().to_string();
            assert!(error.contains(complaint), "{keys}: {error}");
        }
    }

    #[test]
    fn only_openais_own_models_get_the_new_name_of_the_token_cap() {
        let cases = [
            ("gpt-6.1-sol", "max_completion_tokens"),
            ("o3", "max_completion_tokens"),
            ("gpt-oss-20b", "max_tokens"),
            ("olmo", "max_tokens"),
        ];
        for (model, field) in cases {
            let route = Route { model: model.into(), ..Route::priced("openai") };
            assert_eq!(route.token_cap_field(Api::Chat), field, "{model}");
        }
    }
}
