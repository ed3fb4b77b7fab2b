//! The keys that OpenRouter's responses are known to have. Another may carry a charge or a change that we cannot see.

use serde_json::Value;

use super::api::{Api, is_listed};
use super::convert::items;

const CHOICE: &str = "index message finish_reason native_finish_reason logprobs error";
const MESSAGE: &str = "role content refusal reasoning reasoning_details tool_calls annotations images audio name model";
const TOOL_CALL: &str = "id type index function";

fn top_level(api: Api) -> &'static str {
    match api {
        Api::Chat => {
            "id object created model provider choices usage system_fingerprint service_tier error \
             openrouter_metadata alignment safeguard_results"
        }
        Api::Messages => {
            "id type role model provider content usage stop_reason stop_sequence stop_details container \
             context_management input_transformations openrouter_metadata safeguard_results"
        }
        Api::Responses => {
            "id object created_at completed_at model status output output_text usage error error_type \
             incomplete_details instructions metadata frequency_penalty presence_penalty temperature top_p \
             top_logprobs parallel_tool_calls tool_choice tools background max_output_tokens max_tool_calls \
             previous_response_id prompt prompt_cache_key prompt_cache_options reasoning safety_identifier \
             service_tier store text truncation user access_programs alignment input_transformations \
             openrouter_metadata safeguard_results"
        }
    }
}

fn usage(api: Api) -> &'static str {
    match api {
        Api::Chat => {
            "prompt_tokens completion_tokens total_tokens cost cost_details is_byok prompt_tokens_details \
             completion_tokens_details server_tool_use_details deferred_tools_details server_tool_use"
        }
        Api::Messages => {
            "input_tokens output_tokens output_tokens_details cache_creation cache_creation_input_tokens \
             cache_read_input_tokens inference_geo server_tool_use service_tier speed iterations cost cost_details \
             is_byok deferred_tools_details"
        }
        Api::Responses => {
            "input_tokens input_tokens_details output_tokens output_tokens_details total_tokens cost cost_details \
             is_byok deferred_tools_details server_tool_use_details"
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the response's {level} has the unknown key {key:?}; if it is harmless, add it to the route's extra_fields")]
pub struct UnknownKey {
    level: &'static str,
    key: String,
}

pub fn check(api: Api, response: &Value, extra_fields: &[String]) -> Result<(), UnknownKey> {
    let choice = &response["choices"][0];
    let mut levels = vec![
        ("top level", response, top_level(api)),
        ("usage", &response["usage"], usage(api)),
        ("choice", choice, CHOICE),
        ("message", &choice["message"], MESSAGE),
    ];
    levels.extend(items(&choice["message"]["tool_calls"]).map(|call| ("tool call", call, TOOL_CALL)));
    for (level, object, known) in levels {
        let Some(members) = object.as_object() else { continue };
        if let Some(key) = members.keys().find(|key| !is_listed(known, key) && !extra_fields.contains(key)) {
            return Err(UnknownKey { level, key: key.clone() });
        }
    }
    Ok(())
}
