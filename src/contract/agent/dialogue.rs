//! The `repository` agent's options that shape its conversation.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::contract::rejection::{Rejection, require};

pub(super) const MAX_SUBMIT_FIELDS: usize = 32;
const MAX_FOLLOW_UPS: usize = 100;
const MAX_PREFIX_MESSAGES: usize = 1000;

/// A member that was not given is not written, so it changes no fingerprint.
#[derive(Default, Serialize)]
pub struct Dialogue {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_choice: Option<ToolChoiceOption>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub message_prefix: Vec<PrefixMessage>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub submit_fields: BTreeMap<String, SubmitField>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub follow_ups: Vec<String>,
}

/// Whether the provider is asked to make the model call a tool.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ToolChoiceOption {
    Auto,
    Required,
}

/// A message in the form of Chat Completions.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PrefixMessage {
    pub role: PrefixRole,
    pub content: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<PrefixCall>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_call_id: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum PrefixRole {
    User,
    Assistant,
    Tool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub enum PrefixCall {
    Function { id: String, function: PrefixFunction },
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PrefixFunction {
    pub name: String,
    /// A JSON object, as text.
    pub arguments: String,
}

/// The JSON Schema of one more parameter of `submit_output`.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SubmitField {
    r#type: FieldTypes,
    #[serde(skip_serializing_if = "Option::is_none")]
    r#enum: Option<Vec<Option<String>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    description: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "must be string, integer, number, boolean or null, or a list of those")]
enum FieldTypes {
    One(FieldType),
    Several(Vec<FieldType>),
}

#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum FieldType {
    String,
    Integer,
    Number,
    Boolean,
    Null,
}

impl Dialogue {
    pub(super) fn validate(&self) -> Result<(), Rejection> {
        let lengths = [
            ("agent.message_prefix", self.message_prefix.len(), MAX_PREFIX_MESSAGES),
            ("agent.submit_fields", self.submit_fields.len(), MAX_SUBMIT_FIELDS),
            ("agent.follow_ups", self.follow_ups.len(), MAX_FOLLOW_UPS),
        ];
        for (field, length, most) in lengths {
            require(length <= most, field, "too long", format_args!("at most {most} items"))?;
        }
        for (index, text) in self.follow_ups.iter().enumerate() {
            require(!text.trim().is_empty(), &format!("agent.follow_ups[{index}]"), "blank", "a message")?;
        }
        for (name, field) in &self.submit_fields {
            let is_name = is_identifier(name) && name != "summary";
            let wanted = "keyed by 1 to 64 letters, digits, `_` or `-`, and not by `summary`";
            require(is_name, "agent.submit_fields", format_args!("keyed by {name:?}"), wanted)?;
            let wanted = "a schema with a type, and with every value of its `enum` of that type";
            require(field.is_coherent(), &format!("agent.submit_fields.{name}"), "contradictory", wanted)?;
        }
        validate_prefix(&self.message_prefix)
    }
}

/// What every provider takes as the name of a tool or a parameter.
fn is_identifier(name: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_-".contains(&byte);
    (1..=64).contains(&name.len()) && name.bytes().all(is_plain)
}

/// Providers refuse a history in which calls and replies do not pair up, or that ends with the assistant's words.
fn validate_prefix(messages: &[PrefixMessage]) -> Result<(), Rejection> {
    let mut unanswered: &[PrefixCall] = &[];
    for (index, message) in messages.iter().enumerate() {
        let field = format!("agent.message_prefix[{index}]");
        let awaited = unanswered.split_off_first().map(|PrefixCall::Function { id, .. }| id);
        let is_reply = message.role == PrefixRole::Tool;
        let is_in_place = message.tool_call_id.as_ref() == awaited && is_reply == awaited.is_some();
        match awaited {
            Some(id) => require(is_in_place, &field, "something else", format_args!("the tool's reply to {id:?}"))?,
            None => require(is_in_place, &field, "a reply to no call", "the user's or the assistant's")?,
        }
        if message.tool_calls.is_empty() {
            require(message.content.is_some(), &field, "without content", "text or tool calls")?;
            continue;
        }
        require(message.role == PrefixRole::Assistant, &field, "another's with tool calls", "the assistant's")?;
        for PrefixCall::Function { id, function } in &message.tool_calls {
            let has_object = serde_json::from_str::<Value>(&function.arguments).is_ok_and(|value| value.is_object());
            let is_sound = is_identifier(id) && is_identifier(&function.name) && has_object;
            require(is_sound, &field, "a malformed call", "one with a plain id and name, and an object as arguments")?;
        }
        unanswered = &message.tool_calls;
    }
    let ends_well = unanswered.is_empty() && messages.last().is_none_or(|last| last.role != PrefixRole::Assistant);
    require(ends_well, "agent.message_prefix", "left open", "ended by a user's message, or by every call's reply")
}

impl SubmitField {
    pub fn allows(&self, value: &Value) -> bool {
        let is_listed =
            |choices: &Vec<Option<String>>| choices.iter().any(|choice| Value::from(choice.clone()) == *value);
        self.has_type_of(value) && self.r#enum.as_ref().is_none_or(is_listed)
    }

    fn types(&self) -> &[FieldType] {
        match &self.r#type {
            FieldTypes::One(one) => std::slice::from_ref(one),
            FieldTypes::Several(several) => several,
        }
    }

    fn has_type_of(&self, value: &Value) -> bool {
        self.types().iter().any(|kind| match kind {
            FieldType::String => value.is_string(),
            FieldType::Integer => value.as_f64().is_some_and(|number| number.fract() == 0.0),
            FieldType::Number => value.is_number(),
            FieldType::Boolean => value.is_boolean(),
            FieldType::Null => value.is_null(),
        })
    }

    fn is_coherent(&self) -> bool {
        let Some(choices) = &self.r#enum else { return !self.types().is_empty() };
        !choices.is_empty() && choices.iter().all(|choice| self.has_type_of(&choice.clone().into()))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_prefix_must_be_a_history_that_providers_take() {
        let call =
            |id, arguments| json!({"id": id, "type": "function", "function": {"name": "f", "arguments": arguments}});
        let asks = json!({"role": "assistant", "content": null, "tool_calls": [call("a", "{}"), call("b", "{}")]});
        let reply = |id| json!({"role": "tool", "tool_call_id": id, "content": ""});
        let says = |role| json!({"role": role, "content": "Hello."});
        let cases = [
            (json!([]), true),
            (json!([says("assistant"), says("user")]), true),
            (json!([asks, reply("a"), reply("b")]), true),
            (json!([says("assistant")]), false),
            (json!([asks, reply("a")]), false),
            (json!([asks, reply("a"), says("user")]), false),
            (json!([asks, reply("a"), reply("a")]), false),
            (json!([reply("a")]), false),
            (json!([says("tool")]), false),
            (json!([{"role": "user"}]), false),
            (json!([{"role": "assistant", "tool_calls": [call("a", "[]")]}, reply("a")]), false),
        ];
        for (prefix, is_valid) in cases {
            let messages: Vec<PrefixMessage> = serde_json::from_value(prefix.clone()).unwrap();
            assert_eq!(validate_prefix(&messages).is_ok(), is_valid, "{prefix}");
        }
    }

    #[test]
    fn a_submit_field_allows_what_its_schema_says() {
        let verdict = json!({"type": ["string", "null"], "enum": ["done", null]});
        let cases = [
            (&verdict, json!("done"), true),
            (&verdict, json!(null), true),
            (&verdict, json!("other"), false),
            (&verdict, json!(1), false),
            (&json!({"type": "integer"}), json!(2.0), true),
            (&json!({"type": "integer"}), json!(2.5), false),
            (&json!({"type": "string"}), json!(null), false),
        ];
        for (schema, value, is_allowed) in cases {
            let field: SubmitField = serde_json::from_value(schema.clone()).unwrap();
            assert_eq!(field.allows(&value), is_allowed, "{schema}: {value}");
        }
    }
}
