//! Rebuilds one conversation from requests that each repeat all of it.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use crate::chat::Message;

/// How often each message occurs.
pub type Occurrences = HashMap<u64, u32>;

#[derive(Default)]
pub struct History {
    recorded: Occurrences,
}

impl History {
    /// Keeps of a request's messages those that no earlier request or reply had, and counts them all.
    pub fn keep_new(&mut self, messages: &mut Vec<Message>) -> Occurrences {
        let mut asked = Occurrences::new();
        messages.retain(|message| {
            let key = key(message);
            let count = asked.entry(key).or_default();
            *count += 1;
            let recorded = self.recorded.entry(key).or_default();
            let is_new = *count > *recorded;
            *recorded = (*recorded).max(*count);
            is_new
        });
        asked
    }

    /// The agent's next request will bring the reply back.
    pub fn expect(&mut self, reply: &Message, asked: &Occurrences) {
        let key = key(reply);
        let recorded = self.recorded.entry(key).or_default();
        *recorded = (*recorded).max(asked.get(&key).unwrap_or(&0) + 1);
    }
}

/// Leaves out what agents change when they send a message back: cache marks, reasoning, the spacing of arguments.
fn key(message: &Message) -> u64 {
    let mut hasher = DefaultHasher::new();
    message.role.hash(&mut hasher);
    message.tool_call_id.hash(&mut hasher);
    for call in &message.tool_calls {
        call.id.hash(&mut hasher);
    }
    message.content.text().trim().hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::chat::ToolCall;
    use crate::model::api::Api;
    use crate::model::convert::{reply_message, request_messages};

    /// A reply that reasons, speaks and calls a tool, and what the next request adds for it and the tool's result.
    fn turn(api: Api) -> (Value, Vec<Value>) {
        match api {
            Api::Chat => {
                let calls = json!([{"id": "c", "function": {"name": "run", "arguments": "{\"x\":1}"}}]);
                let said = json!({"role": "assistant", "content": "On it.", "reasoning": "Hm.", "tool_calls": calls});
                let back = json!({"role": "assistant", "content": [{"type": "text", "text": "On it.\n"}], "tool_calls": calls});
                (
                    json!([{"message": said}]),
                    vec![back, json!({"role": "tool", "tool_call_id": "c", "content": "done"})],
                )
            }
            Api::Messages => {
                let said = json!([
                    {"type": "thinking", "thinking": "Hm.", "signature": "s"},
                    {"type": "text", "text": "On it."},
                    {"type": "tool_use", "id": "c", "name": "run", "input": {"x": 1}},
                ]);
                let result =
                    json!({"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": "done"}]});
                (
                    said.clone(),
                    vec![json!({"role": "assistant", "content": said}), json!({"role": "user", "content": [result]})],
                )
            }
            Api::Responses => {
                let said = vec![
                    json!({"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}),
                    json!({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "On it."}]}),
                    json!({"type": "function_call", "call_id": "c", "name": "run", "arguments": "{\"x\":1}"}),
                ];
                let result = json!({"type": "function_call_output", "call_id": "c", "output": "done"});
                (json!(said), [said, vec![result]].concat())
            }
        }
    }

    #[test]
    fn in_each_api_a_tool_call_and_its_result_are_kept_once_per_turn() {
        for api in Api::ALL {
            let mut history = History::default();
            let mut conversation = vec![json!({"role": "user", "content": "Go."})];
            for expected in [Message::user("Go."), Message::tool_reply("c", "done"), Message::tool_reply("c", "done")] {
                let mut messages = request_messages(api, &json!({api.history(): conversation}));
                let asked = history.keep_new(&mut messages);
                assert_eq!(messages, [expected], "{api:?}");

                let (said, sent_back) = turn(api);
                let reply = reply_message(api, &said);
                assert_eq!(reply.text(), "On it.");
                assert_eq!(reply.reasoning.text().as_deref(), Some("Hm."));
                assert_eq!(reply.tool_calls, [ToolCall::new("c", "run", "{\"x\":1}")]);
                history.expect(&reply, &asked);
                conversation.extend(sent_back);
            }
        }
    }
}
