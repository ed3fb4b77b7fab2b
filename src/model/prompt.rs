//! What a built-in agent asks, and how that is written in the route's API.

use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value, json};

use super::api::Api;
use super::convert;
use super::estimate::PromptPart;
use super::outgoing::{Body, Release};
use super::route::Route;
use crate::chat::{Content, Message, Reasoning, Role, Tool, ToolCall, ToolChoice};

/// What Messages puts around a message's blocks.
const TURN_BYTES: usize = r#"{"role":"assistant","content":[]}"#.len();

#[derive(Default)]
pub struct Prompt<'a> {
    pub messages: Vec<&'a Encoded>,
    pub tools: &'a [Tool],
    pub tool_choice: ToolChoice,
    pub temperature: Option<f64>,
    pub reasoning_effort: Option<&'a str>,
    /// Later calls will repeat this one's messages, so caching them pays.
    pub is_one_of_many: bool,
}

/// A message in the route's API. It is serialized once, since every call sends it again.
pub struct Encoded {
    api: Api,
    role: Role,
    /// In Chat the whole message, and in Messages its blocks.
    pieces: Vec<Piece>,
}

#[derive(Serialize)]
#[serde(transparent)]
struct Piece {
    json: Box<RawValue>,
    #[serde(skip)]
    part: PromptPart,
    #[serde(skip)]
    is_thinking: bool,
}

impl Piece {
    fn new(value: &impl Serialize, is_thinking: bool) -> Self {
        let json = to_raw_value(value).expect("JSON serializes");
        Self { part: PromptPart::of(json.get().as_bytes()), json, is_thinking }
    }
}

impl Encoded {
    pub(super) fn new(api: Api, message: &Message, release: Release) -> Self {
        let message = acceptable(message, release);
        let pieces = match api {
            Api::Messages => {
                convert::blocks(&message).iter().map(|block| Piece::new(block, convert::is_thinking(block))).collect()
            }
            Api::Chat | Api::Responses => vec![Piece::new(&message, false)],
        };
        Self { api, role: message.role, pieces }
    }

    /// Its bytes as an item of a request's list.
    pub fn size(&self) -> usize {
        let pieces: usize = self.pieces.iter().map(|piece| piece.json.get().len() + 1).sum();
        if self.api == Api::Messages { pieces + TURN_BYTES } else { pieces }
    }

    /// Anthropic signs a thinking block with all that came before it, and refuses it once any of that is gone.
    pub fn forget_thinking(&mut self) {
        self.pieces.retain(|piece| !piece.is_thinking);
    }
}

/// Providers refuse a history with a malformed message, which would turn the model's mistake into their error.
fn acceptable(message: &Message, release: Release) -> Message {
    let mut content = message.content.clone();
    if message.tool_calls.is_empty() && content.text().is_empty() {
        content = Content::Text(message.text().into_owned());
    }
    let mut reasoning = message.reasoning.clone();
    // The details hold the same text again.
    if reasoning.details.as_ref().is_some_and(|details| *details != json!([])) || release == Release::First {
        reasoning = Reasoning { details: reasoning.details, ..Reasoning::default() };
    }
    Message {
        role: message.role,
        tool_call_id: message.tool_call_id.clone(),
        content,
        reasoning,
        refusal: None,
        tool_calls: message.tool_calls.iter().map(acceptable_call).collect(),
    }
}

fn acceptable_call(call: &ToolCall) -> ToolCall {
    let mut call = call.clone();
    let is_name_byte = |byte: u8| byte.is_ascii_alphanumeric() || b"_-".contains(&byte);
    if !(1..=64).contains(&call.name.len()) || !call.name.bytes().all(is_name_byte) {
        call.name = "invalid_name".into();
    }
    if serde_json::from_str::<Map<String, Value>>(&call.arguments).is_err() {
        call.arguments = "{}".into();
    }
    call
}

#[derive(Serialize)]
pub(super) struct Members<'a> {
    messages: Vec<Item<'a>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    system: Vec<&'a Piece>,
    tools: Piece,
    #[serde(flatten)]
    options: Value,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Item<'a> {
    Chat(&'a Piece),
    Turn { role: Role, content: Vec<&'a Piece> },
}

impl Prompt<'_> {
    pub(super) fn body(&self, route: &Route, max_output_tokens: u32) -> Body<Members<'_>> {
        let api = route.kind.api();
        let mut members = if api == Api::Messages { self.in_messages() } else { self.in_chat(route) };
        if let Some(temperature) = self.temperature {
            members.options["temperature"] = temperature.into();
        }
        if self.is_one_of_many && route.needs_cache_control() {
            members.options["cache_control"] = json!({"type": "ephemeral"});
        }
        let parts = self.pieces().chain([&members.tools]).map(|piece| piece.part).collect();
        Body { api, members, parts, max_output_tokens }
    }

    fn pieces(&self) -> impl Iterator<Item = &Piece> {
        self.messages.iter().flat_map(|message| &message.pieces)
    }

    fn in_chat(&self, route: &Route) -> Members<'_> {
        let mut options = json!({});
        match self.tool_choice {
            ToolChoice::Auto => {}
            ToolChoice::Required => options["tool_choice"] = "required".into(),
            // llama.cpp ignores a choice by name. With one tool, `required` says the same.
            ToolChoice::Named(_) if !route.kind.is_router() && self.tools.len() == 1 => {
                options["tool_choice"] = "required".into();
            }
            ToolChoice::Named(name) => options["tool_choice"] = json!({"type": "function", "function": {"name": name}}),
        }
        match self.reasoning_effort {
            Some(effort) if route.kind.is_router() => options["reasoning"] = json!({"effort": effort}),
            Some(effort) => options["reasoning_effort"] = effort.into(),
            None => {}
        }
        let messages = self.pieces().map(Item::Chat).collect();
        Members { messages, system: Vec::new(), tools: Piece::new(&self.tools, false), options }
    }

    fn in_messages(&self) -> Members<'_> {
        let mut options = self.reasoning_effort.map_or(json!({}), thinking_options);
        match self.tool_choice {
            ToolChoice::Auto => {}
            ToolChoice::Required => options["tool_choice"] = json!({"type": "any"}),
            ToolChoice::Named(name) => options["tool_choice"] = json!({"type": "tool", "name": name}),
        }
        let describe =
            |tool: &Tool| json!({"name": tool.name, "description": tool.description, "input_schema": tool.parameters});
        let tools: Vec<_> = self.tools.iter().map(describe).collect();
        let blocks = self.messages.iter().flat_map(|message| message.pieces.iter().map(|piece| (message.role, piece)));
        let Turns { system, turns } = Turns::of(blocks);
        let messages = turns.into_iter().map(|(role, content)| Item::Turn { role, content }).collect();
        Members { messages, system, tools: Piece::new(&tools, false), options }
    }
}

/// How Messages asks for a reasoning effort.
pub(super) fn thinking_options(effort: &str) -> Value {
    if effort == "none" {
        return json!({"thinking": {"type": "disabled"}});
    }
    let effort = if effort == "minimal" { "low" } else { effort };
    // Unless a summary is asked for, the reasoning comes back blank.
    json!({"thinking": {"type": "adaptive", "display": "summarized"}, "output_config": {"effort": effort}})
}

/// A conversation in Messages: the system's blocks stand apart, and the user and the assistant take turns.
pub(super) struct Turns<B> {
    pub system: Vec<B>,
    pub turns: Vec<(Role, Vec<B>)>,
}

impl<B> Turns<B> {
    pub fn of(blocks: impl Iterator<Item = (Role, B)>) -> Self {
        let mut system = Vec::new();
        let mut turns: Vec<(Role, Vec<B>)> = Vec::new();
        for (role, block) in blocks {
            if matches!(role, Role::System | Role::Developer) && turns.is_empty() {
                system.push(block);
                continue;
            }
            let speaker = if role == Role::Assistant { Role::Assistant } else { Role::User };
            match turns.last_mut() {
                Some((last, content)) if *last == speaker => content.push(block),
                _ => turns.push((speaker, vec![block])),
            }
        }
        Self { system, turns }
    }
}

impl Route {
    pub fn encode(&self, message: &Message) -> Encoded {
        Encoded::new(self.kind.api(), message, Release::Current)
    }

    pub fn request_bytes(&self, prompt: &Prompt, max_output_tokens: u32) -> usize {
        prompt.body(self, max_output_tokens).pinned(self, Release::Current).len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sent(route: &Route, messages: &[Encoded], effort: Option<&str>) -> Value {
        let tools =
            [Tool { name: "run", description: "Runs.".into(), parameters: json!({"type": "object"}), strict: true }];
        let prompt = Prompt {
            messages: messages.iter().collect(),
            tools: &tools,
            tool_choice: ToolChoice::Named("run"),
            reasoning_effort: effort,
            is_one_of_many: true,
            ..Prompt::default()
        };
        serde_json::from_slice(&prompt.body(route, 9).pinned(route, Release::Current)).unwrap()
    }

    #[test]
    fn each_kind_spells_the_options_its_own_way() {
        let cases = [
            (
                "openrouter",
                json!({"reasoning": {"effort": "low"}, "tool_choice": {"type": "function", "function": {"name": "run"}}}),
            ),
            (
                "openai",
                json!({"reasoning_effort": "low", "tool_choice": "required", "provider": null, "cache_control": null}),
            ),
            (
                "anthropic",
                json!({
                    "output_config": {"effort": "low"}, "tool_choice": {"type": "tool", "name": "run"},
                    "cache_control": {"type": "ephemeral"}, "provider": null,
                    "tools": [{"name": "run", "description": "Runs.", "input_schema": {"type": "object"}}],
                }),
            ),
        ];
        for (kind, expected) in cases {
            let body = sent(&Route::priced(kind), &[], Some("low"));
            assert_eq!((&body["model"], &body["max_tokens"]), (&json!("m"), &json!(9)));
            for (name, value) in expected.as_object().unwrap() {
                assert_eq!(body[name], *value, "{kind}: {name}");
            }
        }
    }

    #[test]
    fn a_messages_reply_goes_back_in_its_order_with_its_mended_calls() {
        let route = Route::priced("anthropic");
        let thinking = json!({"type": "thinking", "thinking": "Hm.", "signature": "s"});
        let sealed = json!({"type": "redacted_thinking", "data": "x"});
        let call = |id, input| json!({"type": "tool_use", "id": id, "name": "run", "input": input});
        let blank = json!({"type": "text", "text": "\n"});
        let content = json!([thinking, blank, call("a", json!({"x": 1})), sealed, call("a", json!("{"))]);
        let mut reply = convert::reply_message(Api::Messages, &content);
        reply.tool_calls[1].id = "b".into();
        let replies = [Message::tool_reply("a", "1"), Message::tool_reply("b", "2")];
        let messages = [&Message::system("S"), &Message::user("U"), &reply, &replies[0], &replies[1]];
        let mut encoded = messages.map(|message| route.encode(message));

        let body = sent(&route, &encoded, None);
        let calls = [call("a", json!({"x": 1})), call("b", json!({}))];
        let result = |id, text| json!({"type": "tool_result", "tool_use_id": id, "content": text});
        assert_eq!(body["system"], json!([{"type": "text", "text": "S"}]));
        assert_eq!(
            body["messages"],
            json!([
                {"role": "user", "content": [{"type": "text", "text": "U"}]},
                {"role": "assistant", "content": [thinking, calls[0], sealed, calls[1]]},
                {"role": "user", "content": [result("a", "1"), result("b", "2")]},
            ])
        );
        encoded[2].forget_thinking();
        assert_eq!(sent(&route, &encoded, None)["messages"][1]["content"], json!(calls));
    }

    #[test]
    fn a_chat_reply_goes_back_with_one_form_of_its_reasoning() {
        let route = Route::priced("openai");
        let cases = [
            (json!({"reasoning": "a", "reasoning_details": [1]}), json!({"content": "", "reasoning_details": [1]})),
            (json!({"reasoning": "a"}), json!({"content": "", "reasoning": "a"})),
            (json!({"reasoning_content": "a", "refusal": "No."}), json!({"content": "No.", "reasoning_content": "a"})),
        ];
        for (said, mut expected) in cases {
            let reply = convert::reply_message(Api::Chat, &json!([{"message": said}]));
            expected["role"] = "assistant".into();
            assert_eq!(sent(&route, &[route.encode(&reply)], None)["messages"][0], expected);
        }
    }
}
