//! One exchange with the model, for the two agents that the bridge itself prompts.

use std::collections::HashSet;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::chat::{Message, Tool};
use crate::contract::{GaveUp, Rules, Stop};
use crate::evidence::Event;
use crate::model::{Model, Prompt, Turn};

/// Records the model's message, and stops the agent if the token cap cut that off.
pub async fn ask(model: &Model, prompt: &Prompt<'_>, rules: Rules) -> Result<Turn, Stop> {
    let mut turn = model.ask(prompt).await?;
    mend_ids(&mut turn.message, turn.number, rules.forgives);
    model.record().message(turn.message.clone(), Some(turn.call));
    if turn.is_cut_off {
        model.record().event(Event::OUTPUT_CUT_OFF, Value::Null);
        return Err(GaveUp::OutputTokenLimit.into());
    }
    Ok(turn)
}

/// How a message without a tool call ends a trial.
pub fn without_a_call(message: &Message) -> Stop {
    if message.text().trim().is_empty() { GaveUp::EmptyReply.into() } else { GaveUp::NoToolCall.into() }
}

/// Strict providers refuse a history with an odd id. An id that repeats across turns stays: a provider that wrote it
/// takes it back, and may have signed its reasoning with it.
fn mend_ids(message: &mut Message, turn: u32, mends_odd_ones: bool) {
    let mut taken = HashSet::new();
    for (index, call) in message.tool_calls.iter_mut().enumerate() {
        let is_odd = !is_plain_id(&call.id) || taken.contains(&call.id);
        if call.id.is_empty() || (is_odd && mends_odd_ones) {
            call.id = format!("call_{}_{index}", turn - 1);
            while taken.contains(&call.id) {
                call.id.push('_');
            }
        }
        taken.insert(call.id.clone());
    }
}

fn is_plain_id(id: &str) -> bool {
    // Kimi's are like `functions.read_file:0`, and it needs them back in that form.
    let (rest, marks) = id.strip_prefix("functions.").map_or((id, "_-"), |rest| (rest, "_-:"));
    rest.chars().all(|character| character.is_ascii_alphanumeric() || marks.contains(character))
}

/// The error is the model's mistake, in words for the model.
pub fn parse_arguments<T: DeserializeOwned>(arguments: &str) -> Result<T, String> {
    if !arguments.trim_start().starts_with('{') {
        return Err("the arguments must be a JSON object".into());
    }
    serde_json::from_str(arguments).map_err(|error| format!("invalid arguments: {error}"))
}

/// A strict function: every parameter is required, and there are no others.
pub fn function(name: &'static str, description: &str, parameters: Value) -> Tool {
    let required: Vec<_> = parameters.as_object().into_iter().flat_map(|parameters| parameters.keys()).collect();
    let schema =
        json!({"type": "object", "properties": parameters, "required": required, "additionalProperties": false});
    Tool { name, description: description.into(), parameters: schema, strict: true }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::chat::ToolCall;

    #[test]
    fn ids_are_mended_only_where_a_provider_would_refuse_them() {
        let cases: [(&[&str], bool, &[&str]); 6] = [
            (&["toolu_01-A", "functions.read_file:0"], true, &["toolu_01-A", "functions.read_file:0"]),
            (&["a", "a", "a b", "é", "a.b"], true, &["a", "call_2_1", "call_2_2", "call_2_3", "call_2_4"]),
            (&["call_2_1", ""], true, &["call_2_1", "call_2_1_"]),
            (&["", "call_2_0"], true, &["call_2_0", "call_2_1"]),
            (&["a", "a", "a b"], false, &["a", "a", "a b"]),
            (&["a", ""], false, &["a", "call_2_1"]),
        ];
        for (ids, mends_odd_ones, expected) in cases {
            let tool_calls = ids.iter().map(|id| ToolCall::new(*id, "f", "{}")).collect();
            let mut message = Message { tool_calls, ..Message::default() };
            mend_ids(&mut message, 3, mends_odd_ones);
            assert_eq!(message.tool_calls.iter().map(|call| &call.id).collect::<Vec<_>>(), expected);
        }
    }
}
