//! A conversation with a model, in the form of Chat Completions. The agents, the relay and the evidence share it.
//!
//! Models and installed agents are sloppy, so any JSON object reads as a message: a member of the wrong type is absent.

use std::borrow::Cow;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Message {
    #[serde(deserialize_with = "or_default")]
    pub role: Role,
    /// The call that a tool's reply answers.
    #[serde(deserialize_with = "or_default", skip_serializing_if = "Option::is_none")]
    pub tool_call_id: Option<String>,
    pub content: Content,
    #[serde(flatten)]
    pub reasoning: Reasoning,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "Option::is_none")]
    pub refusal: Option<String>,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<ToolCall>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    System,
    Developer,
    #[default]
    User,
    Assistant,
    Tool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(untagged, from = "Value")]
pub enum Content {
    #[default]
    None,
    Text(String),
    /// Text, images and the like, as their sender wrote them.
    Parts(Vec<Value>),
}

/// What the model thought, in each form that servers use. Some answer 400 unless theirs comes back unchanged.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Reasoning {
    /// OpenRouter's, with signatures.
    #[serde(rename = "reasoning_details", skip_serializing_if = "Option::is_none")]
    pub details: Option<Value>,
    /// OpenRouter's, Ollama's and vLLM's.
    #[serde(rename = "reasoning", deserialize_with = "or_default", skip_serializing_if = "Option::is_none")]
    pub plain: Option<String>,
    /// DeepSeek's and llama.cpp's.
    #[serde(rename = "reasoning_content", deserialize_with = "or_default", skip_serializing_if = "Option::is_none")]
    pub content: Option<String>,
    /// All the blocks of a Messages reply that has thinking among them, since their order is signed too.
    #[serde(rename = "content_blocks", deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    pub blocks: Vec<Value>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Value")]
pub struct ToolCall {
    /// As the model wrote it, so it can be empty or repeated.
    pub id: String,
    pub name: String,
    /// As the model wrote them, so they need not be JSON.
    pub arguments: String,
    /// Gemini's own API signs its reasoning here.
    pub extra_content: Option<Value>,
}

/// A function that the model may call.
#[derive(Clone, Debug)]
pub struct Tool {
    pub name: &'static str,
    pub description: String,
    /// A JSON Schema.
    pub parameters: Value,
    /// The provider holds the model to the schema, in which every parameter must then be required.
    pub strict: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ToolChoice {
    #[default]
    Auto,
    Required,
    Named(&'static str),
}

impl Message {
    pub fn new(role: Role, text: impl Into<String>) -> Self {
        Self { role, content: Content::Text(text.into()), ..Self::default() }
    }

    pub fn system(text: impl Into<String>) -> Self {
        Self::new(Role::System, text)
    }

    pub fn user(text: impl Into<String>) -> Self {
        Self::new(Role::User, text)
    }

    pub fn tool_reply(call_id: impl Into<String>, text: impl Into<String>) -> Self {
        Self { tool_call_id: Some(call_id.into()), ..Self::new(Role::Tool, text) }
    }

    /// What was said: the content, else the refusal.
    pub fn text(&self) -> Cow<'_, str> {
        let content = self.content.text();
        match &self.refusal {
            Some(refusal) if content.trim().is_empty() => refusal.into(),
            _ => content,
        }
    }
}

impl Content {
    /// A part that is not text shows as its type in brackets.
    pub fn text(&self) -> Cow<'_, str> {
        match self {
            Self::None => "".into(),
            Self::Text(text) => text.into(),
            Self::Parts(parts) => parts.iter().map(text_of_part).collect::<Vec<_>>().join("\n").into(),
        }
    }
}

fn text_of_part(part: &Value) -> Cow<'_, str> {
    match part["text"].as_str().or(part["refusal"].as_str()).or(part.as_str()) {
        Some(text) => text.into(),
        None => format!("[{}]", part["type"].as_str().unwrap_or("content")).into(),
    }
}

impl From<Value> for Content {
    fn from(content: Value) -> Self {
        match content {
            Value::String(text) => Self::Text(text),
            Value::Array(parts) => Self::Parts(parts),
            _ => Self::None,
        }
    }
}

impl Reasoning {
    /// The readable part, whichever form holds it.
    pub fn text(&self) -> Option<String> {
        let mut whole_texts = [&self.plain, &self.content].into_iter().flatten();
        if let Some(text) = whole_texts.find(|text| !text.is_empty()) {
            return Some(text.clone());
        }
        let details = self.details.as_ref().and_then(Value::as_array).into_iter().flatten();
        let detailed = details.filter_map(|detail| detail["text"].as_str().or(detail["summary"].as_str()));
        let thought = self.blocks.iter().filter_map(|block| block["thinking"].as_str());
        let pieces: Vec<_> = detailed.chain(thought).filter(|piece| !piece.is_empty()).collect();
        (!pieces.is_empty()).then(|| pieces.join("\n"))
    }
}

impl ToolCall {
    pub fn new(id: impl Into<String>, name: impl Into<String>, arguments: impl Into<String>) -> Self {
        Self { id: id.into(), name: name.into(), arguments: arguments.into(), extra_content: None }
    }
}

impl From<Value> for ToolCall {
    fn from(call: Value) -> Self {
        // A call of a free-form tool has `custom` and `input` in place of `function` and `arguments`.
        let function = call.get("function").unwrap_or(&call["custom"]);
        let arguments = match function.get("arguments").unwrap_or(&function["input"]) {
            Value::String(text) => text.clone(),
            Value::Null => String::new(),
            other => other.to_string(),
        };
        Self {
            id: call["id"].as_str().unwrap_or_default().into(),
            name: function["name"].as_str().unwrap_or_default().into(),
            arguments,
            extra_content: call.get("extra_content").cloned(),
        }
    }
}

impl Serialize for ToolCall {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Written<'a> {
            id: &'a str,
            r#type: &'a str,
            function: Function<'a>,
            #[serde(skip_serializing_if = "Option::is_none")]
            extra_content: &'a Option<Value>,
        }
        #[derive(Serialize)]
        struct Function<'a> {
            name: &'a str,
            arguments: &'a str,
        }

        let Self { id, name, arguments, extra_content } = self;
        Written { id, r#type: "function", function: Function { name, arguments }, extra_content }.serialize(serializer)
    }
}

impl Serialize for Tool {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { name, description, parameters, strict } = self;
        let function =
            serde_json::json!({"name": name, "description": description, "strict": strict, "parameters": parameters});
        serde_json::json!({"type": "function", "function": function}).serialize(serializer)
    }
}

/// Reads a member that a sloppy sender may have given the wrong type.
pub fn or_default<'de, D: Deserializer<'de>, T: DeserializeOwned + Default>(deserializer: D) -> Result<T, D::Error> {
    Ok(serde_json::from_value(Value::deserialize(deserializer)?).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(message: Value) -> Message {
        serde_json::from_value(message).unwrap()
    }

    #[test]
    fn every_form_of_reasoning_is_read_and_written_back() {
        let forms = [
            ("reasoning", json!("Hm.")),
            ("reasoning_content", json!("Hm.")),
            ("reasoning_details", json!([{"type": "reasoning.text", "text": "Hm.", "signature": "s"}])),
            ("reasoning_details", json!([{"type": "reasoning.summary", "summary": "Hm."}, {"data": "x"}])),
            ("content_blocks", json!([{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Hi."}])),
        ];
        for (key, value) in forms {
            let written = json!({"role": "assistant", "content": null, key: value});
            let message = read(written.clone());
            assert_eq!(message.reasoning.text().as_deref(), Some("Hm."), "{key}");
            assert_eq!(json!(message), written);
        }
    }

    #[test]
    fn a_sloppy_message_is_read() {
        let calls = json!([
            {"id": 7, "function": {"name": "a", "arguments": {"x": 1}}},
            {"id": "b", "function": {"arguments": null}},
            {"id": "c", "custom": {"name": "patch", "input": "text"}},
        ]);
        let message = read(json!({"role": 1, "content": 2, "refusal": "No.", "reasoning": {}, "tool_calls": calls}));
        let expected =
            [ToolCall::new("", "a", r#"{"x":1}"#), ToolCall::new("b", "", ""), ToolCall::new("c", "patch", "text")];
        assert_eq!(message.tool_calls, expected);
        assert_eq!(message.text(), "No.");
        assert_eq!(read(json!({"content": [{"text": "a"}, {"type": "image_url"}]})).text(), "a\n[image_url]");
    }
}
