//! Reads the reward that a verifier wrote.

use serde_json::{Map, Value};

use crate::evidence::Rewards;

/// So that `reward.json` always finds room among the artifacts.
const MAX_REWARDS: usize = 200;
const MAX_NAME_BYTES: usize = 200;
/// What DeepSWE's verifiers write when they crash.
const CRASHED: f64 = -1.0;

/// Takes the contents of `reward.json` and `reward.txt`. The error says why they hold no reward.
pub fn read(json: Option<&[u8]>, text: Option<&[u8]>) -> Result<Rewards, String> {
    let mut others = match json {
        Some(json) => numbers_of(json)?,
        None => Map::new(),
    };
    let reward = match (others.shift_remove("reward"), text) {
        // The code under test can write the file that the verifier does not, and must gain nothing by that.
        (Some(reward), Some(text)) => lower(reward, number_of(text)?),
        (Some(reward), None) => reward,
        (None, Some(text)) => number_of(text)?,
        (None, None) if others.len() == 1 => others.values().next().cloned().unwrap_or_default(),
        (None, None) if json.is_some() => return Err("wrote a reward.json with no number named `reward`".into()),
        (None, None) => return Err("wrote no reward".into()),
    };
    if reward.as_f64() == Some(CRASHED) {
        return Err("wrote the reward -1, which means that it crashed".into());
    }
    let others = others.into_iter().filter(|(name, _)| name.len() <= MAX_NAME_BYTES).take(MAX_REWARDS);
    Ok(Rewards { reward, others: others.collect() })
}

fn lower(first: Value, second: Value) -> Value {
    if second.as_f64() < first.as_f64() { second } else { first }
}

fn numbers_of(json: &[u8]) -> Result<Map<String, Value>, String> {
    let members = serde_json::from_slice::<Map<String, Value>>(json);
    let mut members = members.map_err(|error| format!("wrote a reward.json that is not a JSON object ({error})"))?;
    members.retain(|_, value| value.is_number());
    Ok(members)
}

fn number_of(text: &[u8]) -> Result<Value, String> {
    let number = String::from_utf8_lossy(text).trim().parse().ok().and_then(serde_json::Number::from_f64);
    number.map(Value::Number).ok_or("wrote a reward.txt that is not a number".into())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_pair_of_files_gives_its_reward_or_none() {
        let table = [
            (None, Some("1\n"), Some(json!({"reward": 1.0}))),
            (None, Some(" 0.25\r\n"), Some(json!({"reward": 0.25}))),
            (Some(r#"{"f2p": 3, "note": "x", "reward": 0}"#), Some("1"), Some(json!({"reward": 0, "f2p": 3}))),
            (Some(r#"{"reward": 1}"#), Some("0"), Some(json!({"reward": 0.0}))),
            (Some(r#"{"reward": 1}"#), Some("-1"), None),
            (Some(r#"{"accuracy": 0.5}"#), None, Some(json!({"reward": 0.5, "accuracy": 0.5}))),
            (Some(r#"{"a": 1, "b": 0}"#), Some("1"), Some(json!({"reward": 1.0, "a": 1, "b": 0}))),
            (Some(r#"{"a": 1, "b": 0}"#), None, None),
            (Some(r#"{"reward": "1"}"#), None, None),
            (Some(r#"{"reward": -1}"#), None, None),
            (Some("{"), Some("1"), None),
            (None, Some("-1\n"), None),
            (None, Some("nan"), None),
            (None, Some(""), None),
            (None, None, None),
        ];
        for (json, text, expected) in table {
            let rewards = read(json.map(str::as_bytes), text.map(str::as_bytes));
            assert_eq!(rewards.ok().map(|rewards| json!(rewards)), expected, "{json:?} {text:?}");
        }
    }
}
