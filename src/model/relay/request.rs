//! Keeps of an agent's request only what is known not to change the route or to make the provider reach the web.

use serde_json::{Map, Value, json};

use crate::model::api::{Api, is_listed};

const TOKEN_CAPS: [&str; 3] = ["max_tokens", "max_completion_tokens", "max_output_tokens"];
/// The kinds of content, in any of the three APIs, that carry only what the agent itself sent.
const INERT_CONTENT: &str = "text input_text output_text refusal summary_text reasoning_text thinking \
    redacted_thinking reasoning compaction message tool_use tool_result function_call function_call_output \
    custom_tool_call custom_tool_call_output local_shell_call local_shell_call_output apply_patch_call \
    apply_patch_call_output image image_url input_image document input_audio tool_reference additional_tools \
    tool_search_call tool_search_output agent_message encrypted_content configuration_update context_compaction";
/// Members whose value is the model's or a tool's own data, where any key or URL is only text.
const OPAQUE: &str = "input arguments action operation reasoning_details";

/// More names than this tell a reader nothing.
pub const MAX_REMOVALS: usize = 100;

/// The fields beside the conversation that go on to the provider.
fn forwarded_fields(api: Api) -> &'static str {
    match api {
        Api::Chat => {
            "cache_control frequency_penalty logit_bias logprobs min_p presence_penalty prompt_cache_key reasoning \
             reasoning_effort repetition_penalty response_format seed stop temperature tool_choice tools top_a top_k \
             top_logprobs top_p"
        }
        Api::Messages => {
            "system cache_control output_config stop_sequences temperature thinking tool_choice tools top_k top_p"
        }
        Api::Responses => "instructions include prompt_cache_key reasoning temperature text tool_choice tools top_p",
    }
}

/// The types of tool that the agent runs itself. Versioned ones are named up to their date.
fn client_tools(api: Api) -> &'static str {
    match api {
        Api::Chat => "function custom",
        Api::Messages => "custom bash text_editor",
        Api::Responses => "function custom namespace local_shell apply_patch",
    }
}

pub struct Cleaned {
    pub api: Api,
    pub body: Value,
    pub max_output_tokens: u32,
    pub stream: bool,
    pub removed: Removed,
}

/// What was taken out, for the trajectory.
#[derive(Default)]
pub struct Removed(pub Vec<String>);

impl Removed {
    fn note(&mut self, what: &str, name: &str) {
        if self.0.len() < MAX_REMOVALS {
            self.0.push(format!("{what} {name:.64}"));
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum BadBody {
    #[error("the request is not a JSON object: {0}")]
    NoObject(#[from] serde_json::Error),
    #[error("`{0}` must be a list of objects that is not empty")]
    NoHistory(&'static str),
}

pub fn clean(api: Api, bytes: &[u8], max_output_tokens: u32) -> Result<Cleaned, BadBody> {
    let mut fields: Map<String, Value> = serde_json::from_slice(bytes)?;
    let stream = fields.get("stream").is_some_and(|stream| *stream == true);
    let asked_caps = TOKEN_CAPS.iter().filter_map(|name| u32::try_from(fields.get(*name)?.as_u64()?).ok());
    let max_output_tokens = asked_caps.filter(|cap| *cap > 0).fold(max_output_tokens, u32::min);
    // The bridge sets these itself, so nothing is lost with them.
    fields.retain(|name, _| !TOKEN_CAPS.contains(&name.as_str()) && !is_listed("model stream stream_options", name));

    let mut cleaned = Cleaned { api, body: fields.into(), max_output_tokens, stream, removed: Removed::default() };
    cleaned.remove_fields(|name| name != api.history() && !is_listed(forwarded_fields(api), name));
    let Cleaned { body, removed, .. } = &mut cleaned;
    clean_history(api, body, removed)?;
    if let Some(system) = body.get_mut("system") {
        clean_parts(system, removed);
    }
    clean_tools(body, client_tools(api), removed);
    if !lists_tools(body) {
        remove_field(body, "tools");
    }
    clean_tool_choice(body, api.history(), removed);
    // A thinking budget has to stay under the token cap, which may now be lower than the agent thought.
    if let Some(budget) = body.pointer_mut("/thinking/budget_tokens")
        && budget.as_u64().is_some_and(|budget| budget >= max_output_tokens.into())
    {
        *budget = (max_output_tokens - 1).into();
    }
    Ok(cleaned)
}

impl Cleaned {
    /// Null fields go too.
    pub fn remove_fields(&mut self, is_unwanted: impl Fn(&str) -> bool) {
        let Some(fields) = self.body.as_object_mut() else { return };
        fields.retain(|name, value| {
            if is_unwanted(name) {
                self.removed.note("field", name);
                return false;
            }
            !value.is_null()
        });
    }
}

fn clean_history(api: Api, body: &mut Value, removed: &mut Removed) -> Result<(), BadBody> {
    if let (Api::Responses, Some(text)) = (api, body["input"].as_str()) {
        body["input"] = json!([{"role": "user", "content": text}]);
    }
    let history = match body.get_mut(api.history()) {
        Some(Value::Array(items)) if !items.is_empty() && items.iter().all(Value::is_object) => items,
        _ => return Err(BadBody::NoHistory(api.history())),
    };
    for item in history.extract_if(.., |item| !is_inert(item)) {
        removed.note("item", kind(&item));
    }
    for item in history {
        // Codex offers its tools in an item of the conversation.
        clean_tools(item, client_tools(api), removed);
        clean_content(item, removed);
    }
    Ok(())
}

fn remove_field(body: &mut Value, name: &str) {
    if let Some(fields) = body.as_object_mut() {
        fields.shift_remove(name);
    }
}

fn kind(part: &Value) -> &str {
    part["type"].as_str().unwrap_or("untyped")
}

fn is_inert(item: &Value) -> bool {
    // A message needs no type. Without a role either, it could be a reference to something stored at the provider.
    if item["type"].is_null() { item["role"].is_string() } else { is_listed(INERT_CONTENT, kind(item)) }
}

/// Cleans the lists of parts in a message or a tool's result, and drops the attachments that sit beside them.
fn clean_content(item: &mut Value, removed: &mut Removed) {
    let Some(members) = item.as_object_mut() else { return };
    members.retain(|name, value| {
        if name == "content" || name == "output" {
            clean_parts(value, removed);
            return true;
        }
        let is_data = is_listed(OPAQUE, name) || is_listed("tool_calls tools", name);
        let kept = is_data || !points_outside(name, value);
        if !kept {
            removed.note("member", name);
        }
        kept
    });
}

fn clean_parts(content: &mut Value, removed: &mut Removed) {
    if content.is_object() && content["type"].is_string() {
        *content = json!([content.take()]);
    }
    for part in content.as_array_mut().into_iter().flatten().filter(|part| part.is_object()) {
        let members = part.as_object().into_iter().flatten();
        let mut attachments =
            members.filter(|(name, _)| !is_listed(OPAQUE, name) && !is_listed("content annotations citations", name));
        let reaches_out = attachments.any(|(name, value)| name == "tools" || points_outside(name, value));
        if (is_listed(INERT_CONTENT, kind(part)) || toggles_own_tool(part)) && !reaches_out {
            clean_content(part, removed);
        } else {
            removed.note("content", kind(part));
            let text_kind = if kind(part).starts_with("input_") { "input_text" } else { "text" };
            *part = json!({"type": text_kind, "text": "[removed: the sandbox has no network]"});
        }
    }
}

/// Messages can add or remove a tool in mid-conversation, and that can be a server's tool too.
fn toggles_own_tool(part: &Value) -> bool {
    let tool = &part["tool"];
    let is_own = match kind(tool) {
        "tool_definition" => is_listed("untyped custom", kind(&tool["definition"])),
        other => other == "tool_reference",
    };
    is_own && is_listed("tool_addition tool_removal", kind(part))
}

/// Whether a member names something for the provider to fetch. Inline `data:` URLs do not.
fn points_outside(name: &str, value: &Value) -> bool {
    match value {
        Value::String(text) => {
            name == "file_id" || ((name.ends_with("url") || name == "file_data") && !text.starts_with("data:"))
        }
        Value::Array(items) => items.iter().any(|item| points_outside(name, item)),
        Value::Object(members) => members.iter().any(|(name, value)| points_outside(name, value)),
        _ => false,
    }
}

fn clean_tools(holder: &mut Value, client_tools: &str, removed: &mut Removed) {
    let Some(listed) = holder.get_mut("tools") else { return };
    let Some(tools) = listed.as_array_mut() else {
        *listed = json!([]);
        return;
    };
    tools.retain_mut(|tool| {
        // Anthropic's own tools have no type; its built-in ones end in a date.
        let family = if tool["type"].is_null() { "custom" } else { kind(tool) };
        let family = family.trim_end_matches(|last: char| last.is_ascii_digit()).trim_end_matches('_');
        let runs_in_sandbox =
            is_listed(client_tools, family) || (family == "tool_search" && tool["execution"] == "client");
        let is_group = family == "namespace";
        if !runs_in_sandbox {
            removed.note("tool", kind(tool));
        }
        clean_tools(tool, client_tools, removed);
        runs_in_sandbox && tool.is_object() && (!is_group || lists_tools(tool))
    });
}

fn lists_tools(holder: &Value) -> bool {
    !holder["tools"][0].is_null()
}

/// A choice can name a server tool that is in no list.
fn clean_tool_choice(body: &mut Value, history: &str, removed: &mut Removed) {
    let choice = &body["tool_choice"];
    let name = choice.as_str().unwrap_or(kind(choice));
    let is_known = is_listed("auto none required any tool function custom", name);
    let has_tools = lists_tools(body) || body[history].as_array().is_some_and(|items| items.iter().any(lists_tools));
    if choice.is_null() || (is_known && has_tools) {
        return;
    }
    removed.note("tool_choice", name);
    remove_field(body, "tool_choice");
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cleaned(api: Api, request: &Value) -> Cleaned {
        clean(api, request.to_string().as_bytes(), 100).expect("the request is well formed")
    }

    #[test]
    fn tools_inside_the_conversation_lose_only_those_of_the_server() {
        let own = json!({"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "exec"}]});
        let search = json!({"type": "tool_search", "execution": "client"});
        let request = |kind, tools| json!({"input": [{"type": kind, "role": "developer", "tools": tools}], "tool_choice": "auto"});
        for kind in ["additional_tools", "tool_search_output"] {
            let offered = json!([own, {"type": "web_search"}, search, {"type": "tool_search"}]);
            let Cleaned { body, removed, .. } = cleaned(Api::Responses, &request(kind, offered));
            assert_eq!(body, request(kind, json!([own, search])));
            assert_eq!(removed.0, ["tool web_search", "tool tool_search"]);
        }
    }

    #[test]
    fn only_the_agents_own_tools_can_be_added_in_mid_conversation() {
        let is_kept = |tool: Value| {
            let request =
                json!({"messages": [{"role": "system", "content": [{"type": "tool_addition", "tool": tool}]}]});
            cleaned(Api::Messages, &request).body == request
        };
        assert!(is_kept(json!({"type": "tool_reference", "name": "Edit"})));
        assert!(is_kept(json!({"type": "tool_definition", "definition": {"name": "Edit"}})));
        assert!(!is_kept(json!({"type": "tool_definition", "definition": {"type": "web_search_20250305"}})));
        assert!(!is_kept(json!({"type": "mcp_toolset_reference", "server_name": "remote"})));
    }
}
