//! What differs between kinds of provider: how a call is signed, pinned and priced.

use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::api::Api;
use super::key::Key;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ProviderKind {
    #[default]
    OpenRouter,
    /// OpenAI's own API, or a server that speaks as it does.
    OpenAi,
    /// Anthropic's own API.
    Anthropic,
}

/// An account can turn these on for all its calls, and each changes what the model reads or what it said.
const ACCOUNT_PLUGINS: [&str; 4] = ["context-compression", "web", "response-healing", "file-parser"];

impl ProviderKind {
    /// The API of the built-in agents.
    pub fn api(self) -> Api {
        match self {
            Self::OpenRouter | Self::OpenAi => Api::Chat,
            Self::Anthropic => Api::Messages,
        }
    }

    pub fn default_key_variable(self) -> Option<&'static str> {
        match self {
            Self::OpenRouter => Some("OPENROUTER_API_KEY"),
            Self::Anthropic => Some("ANTHROPIC_API_KEY"),
            // Often a local server, which must not be sent a key that is meant for another.
            Self::OpenAi => None,
        }
    }

    pub fn headers(self, key: Option<&Key>) -> HeaderMap {
        let mut headers = HeaderMap::new();
        match self {
            Self::OpenRouter => {
                // Otherwise an old answer can be served without a word.
                headers.insert("x-openrouter-cache", HeaderValue::from_static("false"));
                // The metadata names the provider, and the plugins that ran.
                headers.insert("x-openrouter-metadata", HeaderValue::from_static("enabled"));
            }
            Self::Anthropic => {
                headers.insert("anthropic-version", HeaderValue::from_static("2023-06-01"));
            }
            Self::OpenAi => {}
        }
        match (self, key) {
            (Self::Anthropic, Some(key)) => headers.insert("x-api-key", key.header("")),
            (Self::OpenRouter | Self::OpenAi, Some(key)) => headers.insert(AUTHORIZATION, key.header("Bearer ")),
            (_, None) => None,
        };
        headers
    }

    /// The members of a request that hold a router to one provider and its prices. The other kinds need none.
    pub fn pin(self, provider: &str, max_prompt_price: Option<f64>, max_completion_price: Option<f64>) -> Value {
        if self != Self::OpenRouter {
            return json!({});
        }
        json!({
            "provider": {
                "only": [provider],
                "order": [provider],
                "allow_fallbacks": false,
                "require_parameters": true,
                "data_collection": "deny",
                "zdr": true,
                "max_price": {"prompt": max_prompt_price, "completion": max_completion_price, "request": 0},
            },
            "plugins": ACCOUNT_PLUGINS.map(|id| json!({"id": id, "enabled": false})),
        })
    }

    /// A router states each call's cost and provider, and names the model as it was asked for.
    /// The others state only tokens, and name the model as they please.
    pub fn is_router(self) -> bool {
        self == Self::OpenRouter
    }

    /// What a cache read costs at most, as a share of the prompt price.
    pub fn cache_read_share(self) -> Decimal {
        match self {
            Self::Anthropic => Decimal::new(1, 1),
            // Discounts differ from model to model, and some servers give none.
            Self::OpenRouter | Self::OpenAi => Decimal::ONE,
        }
    }
}
