//! How the three APIs differ, and what the guard adds to every request.

use serde::Serialize;
use serde_json::{Value, json};

use super::routes::{Kind, Route, TokenLimitField};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Api {
    Chat,
    Messages,
    Responses,
}

/// Where things sit in an API's bodies. Lists of names are separated by spaces.
pub struct Shape {
    pub path: &'static str,
    /// JSON pointers into `usage`.
    pub prompt_tokens: &'static str,
    pub completion_tokens: &'static str,
    pub cached_tokens: &'static str,
    /// Counts that the API keeps apart from `prompt_tokens`, though they are part of the prompt.
    pub more_prompt_tokens: &'static [&'static str],
    /// The list that holds the model's answer.
    pub answer: &'static str,
    pub top_keys: &'static str,
    pub usage_keys: &'static str,
    /// The conversation, in a request.
    pub history: &'static str,
    /// The other request fields that the relay forwards.
    pub forwarded: &'static str,
    /// Tool types that the agent runs itself. Versioned ones are named up to their date.
    pub client_tools: &'static str,
}

const CHAT: Shape = Shape {
    path: "/chat/completions",
    prompt_tokens: "/prompt_tokens",
    completion_tokens: "/completion_tokens",
    cached_tokens: "/prompt_tokens_details/cached_tokens",
    more_prompt_tokens: &[],
    answer: "choices",
    top_keys: "id object created model provider choices usage system_fingerprint service_tier error \
        openrouter_metadata alignment safeguard_results",
    usage_keys: "prompt_tokens completion_tokens total_tokens cost cost_details is_byok prompt_tokens_details \
        completion_tokens_details server_tool_use_details deferred_tools_details server_tool_use",
    history: "messages",
    forwarded: "cache_control frequency_penalty logit_bias logprobs min_p presence_penalty prompt_cache_key reasoning \
        reasoning_effort repetition_penalty response_format seed stop temperature tool_choice tools top_a top_k \
        top_logprobs top_p",
    client_tools: "function custom",
};

const MESSAGES: Shape = Shape {
    path: "/messages",
    prompt_tokens: "/input_tokens",
    completion_tokens: "/output_tokens",
    cached_tokens: "/cache_read_input_tokens",
    more_prompt_tokens: &["/cache_read_input_tokens", "/cache_creation_input_tokens"],
    answer: "content",
    top_keys: "id type role model provider content usage stop_reason stop_sequence stop_details container \
        context_management input_transformations openrouter_metadata safeguard_results",
    usage_keys: "input_tokens output_tokens output_tokens_details cache_creation cache_creation_input_tokens \
        cache_read_input_tokens inference_geo server_tool_use service_tier speed iterations cost cost_details is_byok \
        deferred_tools_details",
    history: "messages",
    forwarded: "system cache_control output_config stop_sequences temperature thinking tool_choice tools top_k top_p",
    client_tools: "custom bash text_editor",
};

const RESPONSES: Shape = Shape {
    path: "/responses",
    prompt_tokens: "/input_tokens",
    completion_tokens: "/output_tokens",
    cached_tokens: "/input_tokens_details/cached_tokens",
    more_prompt_tokens: &[],
    answer: "output",
    top_keys: "id object created_at completed_at model status output output_text usage error error_type \
        incomplete_details instructions metadata frequency_penalty presence_penalty temperature top_p top_logprobs \
        parallel_tool_calls tool_choice tools background max_output_tokens max_tool_calls previous_response_id prompt \
        prompt_cache_key prompt_cache_options reasoning safety_identifier service_tier store text truncation user \
        access_programs alignment input_transformations openrouter_metadata safeguard_results",
    usage_keys: "input_tokens input_tokens_details output_tokens output_tokens_details total_tokens cost cost_details \
        is_byok deferred_tools_details server_tool_use_details",
    history: "input",
    forwarded: "instructions include prompt_cache_key reasoning temperature text tool_choice tools top_p",
    client_tools: "function custom namespace local_shell apply_patch",
};

/// No body has a member of the pin: the agents write none, and the relay forwards none.
#[derive(Serialize)]
struct Pinned<B> {
    #[serde(flatten)]
    body: B,
    #[serde(flatten)]
    pin: Value,
}

pub fn is_listed(list: &str, name: &str) -> bool {
    list.split(' ').any(|listed| listed == name)
}

impl Api {
    pub const ALL: [Self; 3] = [Self::Chat, Self::Messages, Self::Responses];

    pub(super) fn shape(self) -> &'static Shape {
        match self {
            Self::Chat => &CHAT,
            Self::Messages => &MESSAGES,
            Self::Responses => &RESPONSES,
        }
    }

    /// The display name of the provider that served a response.
    pub(super) fn provider(self, response: &Value) -> Option<&str> {
        match self {
            Self::Chat | Self::Messages => response["provider"].as_str(),
            Self::Responses => {
                let endpoints = response.pointer("/openrouter_metadata/endpoints/available")?.as_array()?;
                endpoints.iter().find(|endpoint| endpoint["selected"] == true)?["provider"].as_str()
            }
        }
    }

    /// The bytes to send: `body` with the model, the token cap and the provider pin.
    pub fn pinned(self, body: impl Serialize, route: &Route, max_output_tokens: u32) -> Vec<u8> {
        let cap_field = match (self, route.token_limit_field) {
            (Self::Chat, TokenLimitField::MaxCompletionTokens) => "max_completion_tokens",
            (Self::Chat | Self::Messages, _) => "max_tokens",
            (Self::Responses, _) => "max_output_tokens",
        };
        let mut pin = json!({"model": route.model, cap_field: max_output_tokens});
        if route.kind == Kind::OpenRouter {
            pin["provider"] = json!({
                "only": [route.provider],
                "order": [route.provider],
                "allow_fallbacks": false,
                "require_parameters": true,
                "data_collection": "deny",
                "zdr": true,
                "max_price": {"prompt": route.max_prompt_price, "completion": route.max_completion_price, "request": 0},
            });
            // Otherwise a long prompt can be cut without a word.
            pin["plugins"] = json!([{"id": "context-compression", "enabled": false}]);
        }
        serde_json::to_vec(&Pinned { body, pin }).expect("a body is an object")
    }
}
