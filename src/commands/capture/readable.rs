//! A transcript as text. A model wrote most of it, so none of it may drive the terminal or pass for a heading.

use std::io::{self, Write};

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::contract::TrialResult;
use crate::evidence::Spend;

/// What is shown of an ATIF document.
#[derive(Deserialize)]
pub struct Transcript {
    agent: Agent,
    steps: Vec<Step>,
    /// Says that the transcript was cut to fit.
    notes: Option<String>,
}

#[derive(Deserialize)]
struct Agent {
    name: String,
    model_name: Option<String>,
}

#[derive(Deserialize)]
struct Step {
    source: String,
    message: String,
    reasoning_content: Option<String>,
    tool_calls: Option<Vec<ToolCall>>,
    observation: Option<Observation>,
}

#[derive(Deserialize)]
struct ToolCall {
    function_name: String,
    arguments: Map<String, Value>,
}

#[derive(Deserialize)]
struct Observation {
    results: Vec<ToolResult>,
}

#[derive(Deserialize)]
struct ToolResult {
    content: Option<String>,
}

pub fn write(out: &mut impl Write, result: &TrialResult, transcript: &Transcript) -> io::Result<()> {
    let Agent { name, model_name } = &transcript.agent;
    writeln!(out, "{}: {} with {}", result.cell_id, inert(name), inert(model_name.as_deref().unwrap_or("no model")))?;
    for (number, step) in (1..).zip(&transcript.steps) {
        writeln!(out, "\n[{number}] {}", inert(&step.source))?;
        write_step(out, step)?;
    }
    if let Some(notes) = &transcript.notes {
        writeln!(out, "\nNote: {}", inert(notes))?;
    }
    write_ending(out, result)
}

fn write_step(out: &mut impl Write, step: &Step) -> io::Result<()> {
    if let Some(reasoning) = &step.reasoning_content {
        writeln!(out, "thinks:")?;
        quote(out, reasoning)?;
        writeln!(out, "says:")?;
    }
    quote(out, &step.message)?;
    for call in step.tool_calls.iter().flatten() {
        writeln!(out, "calls {}:", inert(&call.function_name))?;
        for (name, value) in &call.arguments {
            match value {
                Value::String(text) if text.contains('\n') => quote(out, &format!("{name}:\n{text}"))?,
                Value::String(text) => quote(out, &format!("{name}: {text}"))?,
                other => quote(out, &format!("{name}: {other}"))?,
            }
        }
    }
    for result in step.observation.iter().flat_map(|observation| &observation.results) {
        writeln!(out, "gets:")?;
        quote(out, result.content.as_deref().unwrap_or_default())?;
    }
    Ok(())
}

fn write_ending(out: &mut impl Write, result: &TrialResult) -> io::Result<()> {
    writeln!(out, "\nOutcome: {}", result.outcome.kind())?;
    if let Some((cause, detail)) = result.outcome.failure() {
        quote(out, &format!("{cause}: {detail}"))?;
    }
    if let Some(reward) = result.reward() {
        writeln!(out, "Reward: {reward}")?;
    }
    writeln!(out, "Calls: {}", result.usage.map_or(0, |usage| usage.requests))?;
    writeln!(out, "Cost: {}", cost(result))
}

/// With that of the cell's earlier attempts, unless the first release stored the result.
fn cost(result: &TrialResult) -> String {
    #[derive(Deserialize)]
    struct Facts {
        spend: Spend,
    }
    let facts = result.artifacts.get("result.json").and_then(|text| serde_json::from_str(text).ok());
    match facts {
        Some(Facts { spend }) if spend.reserved.is_zero() => format!("${}", spend.booked),
        Some(Facts { spend }) => format!("${}, and up to ${} more", spend.booked, spend.reserved),
        None => match result.usage.map_or(Some(0.0), |usage| usage.cost_usd) {
            Some(usd) => format!("${usd}"),
            None => "unknown".into(),
        },
    }
}

fn quote(out: &mut impl Write, text: &str) -> io::Result<()> {
    for line in text.lines() {
        writeln!(out, "  | {}", inert(line))?;
    }
    Ok(())
}

/// One line, with whatever would move the cursor, start an escape sequence or reorder the text spelled out.
fn inert(text: &str) -> String {
    let mut line = String::with_capacity(text.len());
    for character in text.chars() {
        let reorders = matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if reorders || (character.is_control() && character != '\t') {
            line.extend(character.escape_default());
        } else {
            line.push(character);
        }
    }
    line
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quoted_text_stays_text() {
        let table = [
            ("naïve 'x'\t\\ 日本", "  | naïve 'x'\t\\ 日本\n"),
            ("a\r\nOutcome: candidate", "  | a\n  | Outcome: candidate\n"),
            ("a\rb\u{8}\u{7f}", "  | a\\rb\\u{8}\\u{7f}\n"),
            ("\u{1b}]52;c;eA==\u{7}", "  | \\u{1b}]52;c;eA==\\u{7}\n"),
            ("\u{9b}2J\u{202e}", "  | \\u{9b}2J\\u{202e}\n"),
        ];
        for (text, shown) in table {
            let mut out = Vec::new();
            quote(&mut out, text).expect("a vector takes anything");
            assert_eq!(String::from_utf8_lossy(&out), shown);
        }
    }
}
