//! A request as it leaves: an agent's body with the model, the token cap and the provider's pin.

use bytes::Bytes;
use reqwest::header::HeaderMap;
use serde::Serialize;
use serde_json::{Value, json};

use super::api::Api;
use super::estimate::{PromptPart, Size};
use super::price::CacheLife;
use super::route::Route;
use crate::contract::Ref;

/// Whose rules a trial's calls follow.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Release {
    Current,
    /// For the replay of what it recorded, which has to ask the same and end the same.
    First,
}

pub struct Outgoing {
    pub api: Api,
    pub bytes: Bytes,
    pub digest: Ref,
    /// Beside those of the route's kind.
    pub headers: HeaderMap,
    pub size: Size,
    pub cache_life: CacheLife,
    pub max_output_tokens: u32,
}

/// What an agent asks. It has no member of the pin: the built-in agents write none, and the relay forwards none.
pub struct Body<M> {
    pub api: Api,
    pub members: M,
    pub parts: Vec<PromptPart>,
    pub max_output_tokens: u32,
}

impl<M: Serialize> Body<M> {
    pub fn pinned(&self, route: &Route, release: Release) -> Vec<u8> {
        #[derive(Serialize)]
        struct Pinned<'a, M> {
            #[serde(flatten)]
            members: &'a M,
            #[serde(flatten)]
            model_and_cap: Value,
            #[serde(flatten)]
            pin: Value,
        }

        let model_and_cap = json!({"model": route.model, route.token_cap_field(self.api): self.max_output_tokens});
        let mut pin = route.kind.pin(&route.provider, route.max_prompt_price, route.max_completion_price);
        if let (Release::First, Some(Value::Array(plugins))) = (release, pin.get_mut("plugins")) {
            plugins.truncate(1);
        }
        serde_json::to_vec(&Pinned { members: &self.members, model_and_cap, pin }).expect("a body is an object")
    }

    pub fn into_outgoing(self, route: &Route, release: Release) -> Outgoing {
        let bytes = self.pinned(route, release);
        // Inside a string the quotes would be escaped, so this finds only a key.
        let names_a_life = memchr::memmem::find(&bytes, b"\"ttl\":").is_some();
        Outgoing {
            api: self.api,
            digest: Ref::of(&bytes),
            headers: HeaderMap::new(),
            size: Size { bytes: bytes.len(), parts: self.parts },
            cache_life: if names_a_life { CacheLife::Long } else { CacheLife::Usual },
            max_output_tokens: self.max_output_tokens,
            bytes: bytes.into(),
        }
    }
}
