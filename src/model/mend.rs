//! Reads a response in which the model wrote what no parser accepts, so that its cost is not lost with it.

use std::collections::BTreeMap;

use serde_json::Value;
use serde_json::value::RawValue;

/// Below this depth there is nothing that the guard reads.
const ENVELOPE_DEPTH: u32 = 8;

/// A byte that is not UTF-8 becomes the control character SUB. In a tool call's arguments that is invalid JSON, so
/// the call is refused as the model's mistake and not run on altered text.
pub fn decode(bytes: Vec<u8>) -> String {
    let error = match String::from_utf8(bytes) {
        Ok(text) => return text,
        Err(error) => error,
    };
    let mut text = String::new();
    for chunk in error.as_bytes().utf8_chunks() {
        text.push_str(chunk.valid());
        if !chunk.invalid().is_empty() {
            text.push_str("\\u001a");
        }
    }
    text
}

/// Null if it is not JSON. JSON allows any depth, any number and half of a surrogate pair, and `Value` does not.
pub fn parse(text: &str) -> Value {
    if let Ok(value) = serde_json::from_str(text) {
        return value;
    }
    let text = without_lone_surrogates(text);
    if let Ok(value) = serde_json::from_str(&text) {
        return value;
    }
    serde_json::from_str(&text).map(|raw| salvage(raw, 0)).unwrap_or_default()
}

/// Keeps as text a tool call's arguments, and whatever else `Value` cannot hold.
fn salvage(raw: &RawValue, depth: u32) -> Value {
    let text = raw.get();
    if !text.starts_with(['{', '[']) {
        return serde_json::from_str(text).unwrap_or_else(|_| text.into());
    }
    if depth == ENVELOPE_DEPTH {
        return text.into();
    }
    if let Ok(items) = serde_json::from_str::<Vec<&RawValue>>(text) {
        return items.into_iter().map(|item| salvage(item, depth + 1)).collect();
    }
    let members: BTreeMap<String, &RawValue> = serde_json::from_str(text).unwrap_or_default();
    let salvage_member = |(name, member): (String, &RawValue)| {
        let depth = if name == "arguments" || name == "input" { ENVELOPE_DEPTH } else { depth + 1 };
        (name, salvage(member, depth))
    };
    members.into_iter().map(salvage_member).collect()
}

fn without_lone_surrogates(text: &str) -> String {
    let code_unit = |text: &str| u16::from_str_radix(text.strip_prefix("\\u")?.get(..4)?, 16).ok();
    let mut mended = String::new();
    let mut rest = text;
    while let Some(backslash) = rest.find('\\') {
        mended.push_str(&rest[..backslash]);
        rest = &rest[backslash..];
        let kept = match (code_unit(rest), rest.get(6..).and_then(code_unit)) {
            (Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => 12,
            (Some(0xd800..0xe000), _) => {
                mended.push(char::REPLACEMENT_CHARACTER);
                rest = &rest[6..];
                continue;
            }
            _ if rest.starts_with("\\\\") => 2,
            _ => 1,
        };
        mended.push_str(&rest[..kept]);
        rest = &rest[kept..];
    }
    mended + rest
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_the_model_wrote_never_hides_the_rest() {
        let deep = format!(r#"{{"a":{}{}}}"#, "[".repeat(100_000), "]".repeat(100_000));
        let huge = format!(r#"{{"a":{}}}"#, "9".repeat(401));
        let cases = [
            (deep.as_bytes(), deep.as_str()),
            (huge.as_bytes(), huge.as_str()),
            (b"\"a\xff\xc3\"", "a\u{1a}\u{1a}"),
            (br#""\ud83d\ude00 \\ud83d \udc00""#, "\u{1f600} \\ud83d \u{fffd}"),
        ];
        for (written, read) in cases {
            let body = [br#"{"calls":[{"arguments":"#, written, br#"}],"cost":0.5}"#].concat();
            assert_eq!(parse(&decode(body)), json!({"calls": [{"arguments": read}], "cost": 0.5}));
        }
        assert_eq!(parse("<html>"), Value::Null);
    }
}
