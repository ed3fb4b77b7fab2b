//! Reads the conversations of Messages and Responses as chat messages, and writes a chat message as blocks.

use serde::Deserialize;
use serde_json::{Value, json};

use super::api::Api;
use crate::chat::{Content, Message, Role, ToolCall};

/// The conversation of a request.
pub fn request_messages(api: Api, request: &Value) -> Vec<Message> {
    let mut messages = Messages::default();
    match api {
        Api::Chat => return items(&request["messages"]).map(chat_message).collect(),
        Api::Messages => {
            messages.add_blocks(Role::System, &request["system"]);
            for message in items(&request["messages"]) {
                messages.add_blocks(role_of(message), &message["content"]);
            }
        }
        Api::Responses => {
            messages.add_blocks(Role::System, &request["instructions"]);
            for item in items(&request["input"]) {
                messages.add_item(item);
            }
        }
    }
    messages.0
}

/// The assistant's message, from the member of a response that `Api::reply` names.
pub fn reply_message(api: Api, reply: &Value) -> Message {
    let mut messages = Messages::default();
    match api {
        Api::Chat => return Message { role: Role::Assistant, ..chat_message(&reply[0]["message"]) },
        Api::Messages => {
            messages.add_blocks(Role::Assistant, reply);
            if items(reply).any(is_thinking) {
                messages.assistant().reasoning.blocks = items(reply).map(without_call).collect();
            }
        }
        Api::Responses => {
            for item in items(reply) {
                messages.add_item(item);
            }
        }
    }
    std::mem::take(messages.assistant())
}

/// A message's content in Messages. Its calls' arguments must be JSON objects.
pub fn blocks(message: &Message) -> Vec<Value> {
    if let Some(id) = &message.tool_call_id {
        return vec![json!({"type": "tool_result", "tool_use_id": id, "content": message.text()})];
    }
    let mut calls = message.tool_calls.iter().map(tool_use);
    let mut blocks = Vec::new();
    for block in &message.reasoning.blocks {
        blocks.extend(if block["type"] == "tool_use" { calls.next() } else { Some(block.clone()) });
    }
    if message.reasoning.blocks.is_empty() {
        match &message.content {
            Content::Parts(parts) => blocks.extend(parts.iter().map(part_as_block)),
            _ => blocks.push(json!({"type": "text", "text": message.text()})),
        }
    }
    blocks.extend(calls);
    // The API refuses these.
    blocks.retain(|block| block["text"].as_str().is_none_or(|text| !text.trim().is_empty()));
    blocks
}

pub fn is_thinking(block: &Value) -> bool {
    block["type"] == "thinking" || block["type"] == "redacted_thinking"
}

pub fn items(list: &Value) -> std::slice::Iter<'_, Value> {
    list.as_array().map_or(&[][..], Vec::as_slice).iter()
}

fn tool_use(call: &ToolCall) -> Value {
    let input = serde_json::from_str(&call.arguments).ok().filter(Value::is_object).unwrap_or_else(|| json!({}));
    json!({"type": "tool_use", "id": call.id, "name": call.name, "input": input})
}

fn part_as_block(part: &Value) -> Value {
    let inline = part["image_url"]["url"].as_str().and_then(|url| url.strip_prefix("data:")?.split_once(";base64,"));
    match inline {
        Some((kind, data)) => json!({"type": "image", "source": {"type": "base64", "media_type": kind, "data": data}}),
        None => json!({"type": "text", "text": text_of(&json!([part]))}),
    }
}

/// A call is in the message's `tool_calls`, where it can be mended. Its block only keeps its place.
fn without_call(block: &Value) -> Value {
    if block["type"] == "tool_use" { json!({"type": "tool_use"}) } else { block.clone() }
}

fn chat_message(message: &Value) -> Message {
    Message::deserialize(message).unwrap_or_default()
}

fn role_of(message: &Value) -> Role {
    Role::deserialize(&message["role"]).unwrap_or_default()
}

fn text_of(content: &Value) -> String {
    match content {
        Value::String(text) => text.clone(),
        other => Content::from(other.clone()).text().into_owned(),
    }
}

/// Arguments are an object in Messages and text in Responses, and text in both once they have been salvaged.
fn arguments_of(arguments: &Value) -> String {
    arguments.as_str().map_or_else(|| arguments.to_string(), str::to_owned)
}

#[derive(Default)]
struct Messages(Vec<Message>);

impl Messages {
    /// One Messages turn. Each block that is not the assistant's becomes a message, so that one that changes from
    /// call to call does not bring the others along.
    fn add_blocks(&mut self, role: Role, content: &Value) {
        if let Some(text) = content.as_str() {
            self.add_text(role, text);
        }
        for block in items(content) {
            match block["type"].as_str() {
                Some("tool_use") => self.add_call(&block["id"], &block["name"], arguments_of(&block["input"])),
                Some("tool_result") => self.add_result(&block["tool_use_id"], &block["content"]),
                Some("thinking" | "redacted_thinking") => self.add_reasoning(&block["thinking"]),
                _ => self.add_text(role, &text_of(&json!([block]))),
            }
        }
    }

    /// One Responses item.
    fn add_item(&mut self, item: &Value) {
        match item["type"].as_str().unwrap_or("message") {
            "message" => self.add_text(role_of(item), &text_of(&item["content"])),
            "reasoning" if item["content"][0].is_null() => self.add_reasoning(&item["summary"]),
            "reasoning" => self.add_reasoning(&item["content"]),
            "function_call" => self.add_call(&item["call_id"], &item["name"], arguments_of(&item["arguments"])),
            "agent_message" => self.add_text(Role::User, &text_of(&item["content"])),
            kind if kind.ends_with("_output") => self.add_result(&item["call_id"], &item["output"]),
            kind if kind.ends_with("_call") => {
                let name = item.get("name").unwrap_or(&item["type"]);
                let input = ["input", "action", "operation", "arguments"].into_iter().find_map(|key| item.get(key));
                self.add_call(&item["call_id"], name, json!({"input": input}).to_string());
            }
            // Tool lists, settings and encrypted summaries: nobody said them.
            _ => {}
        }
    }

    fn add_text(&mut self, role: Role, text: &str) {
        if role != Role::Assistant {
            self.0.push(Message::new(role, text));
        } else if let Content::Text(said) = &mut self.assistant().content {
            append(said, text);
        }
    }

    fn add_reasoning(&mut self, reasoning: &Value) {
        append(self.assistant().reasoning.plain.get_or_insert_default(), &text_of(reasoning));
    }

    fn add_call(&mut self, id: &Value, name: &Value, arguments: String) {
        self.assistant().tool_calls.push(ToolCall::new(text_of(id), text_of(name), arguments));
    }

    fn add_result(&mut self, id: &Value, content: &Value) {
        self.0.push(Message::tool_reply(text_of(id), text_of(content)));
    }

    /// The assistant message that is being put together.
    fn assistant(&mut self) -> &mut Message {
        if self.0.last().is_none_or(|last| last.role != Role::Assistant) {
            self.0.push(Message::new(Role::Assistant, ""));
        }
        self.0.last_mut().expect("there is one now")
    }
}

fn append(text: &mut String, more: &str) {
    if !text.is_empty() {
        text.push('\n');
    }
    text.push_str(more);
}
