//! The `repository` agent's five tools.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::reply::{FullReply, Position};
use super::turn::{function, parse_arguments};
use crate::chat::{Tool, ToolCall};
use crate::contract::{RepositoryOptions, SubmitField};
use crate::frames::{self, Program, Ran, Target};
use crate::sandbox::{Loss, Sandbox};

pub type SubmitArguments = Map<String, Value>;

#[derive(Clone, Copy)]
pub struct ToolSet<'a> {
    pub options: &'a RepositoryOptions,
    /// As in `Rules`.
    pub forgives: bool,
}

pub enum Intent {
    Act(Action),
    Submit(SubmitArguments),
}

pub enum Action {
    Read(ReadFile),
    Write(WriteFile),
    Replace(ReplaceInFile),
    Run(RunCommand),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ReadFile {
    path: String,
    start_line: Option<u32>,
    end_line: Option<u64>,
    /// A parameter only where the rules forgive.
    #[serde(skip)]
    start_byte: Option<u64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WriteFile {
    path: String,
    content: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ReplaceInFile {
    path: String,
    old: String,
    new: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RunCommand {
    command: String,
}

impl ToolSet<'_> {
    pub fn definitions(self) -> Vec<Tool> {
        let text = json!({"type": "string"});
        let number = json!({"type": ["integer", "null"]});
        let file = if self.forgives { "a file" } else { "a file of the working copy" };
        let mut read = format!(
            "Read {file}. Lines count from 1 and both ends are included; null means no bound. A partial page ends with \
             the next start_line."
        );
        let mut read_parameters = json!({"path": text, "start_line": number, "end_line": number});
        if self.forgives {
            read += " start_byte is null, except to go on within a line that was cut.";
            read_parameters["start_byte"] = number;
        }
        let mut submit_parameters = json!({"summary": text});
        for (name, field) in &self.options.dialogue.submit_fields {
            submit_parameters[name] = json!(field);
        }
        vec![
            function("read_file", &read, read_parameters),
            function(
                "write_file",
                &format!("Create or overwrite {file}, and its parent directories."),
                json!({"path": text, "content": text}),
            ),
            function(
                "replace_in_file",
                "Replace `old`, which must occur exactly once in the file, with `new`.",
                json!({"path": text, "old": text, "new": text}),
            ),
            function(
                "run_command",
                "Run a command in a new shell in the working copy, with no input. Returns its exit status and output. \
                 Background jobs live on.",
                json!({"command": text}),
            ),
            function(
                "submit_output",
                "Submit the working copy and end the task. It must be the last call of its message.",
                submit_parameters,
            ),
        ]
    }

    /// The error is the model's mistake, in words for the model.
    pub fn parse(self, call: &ToolCall, is_last: bool) -> Result<Intent, String> {
        let arguments = &call.arguments;
        let action = match call.name.as_str() {
            "read_file" if self.forgives => Action::Read(parse_sloppy_read(arguments)?),
            "read_file" => Action::Read(parse_arguments(arguments)?),
            "write_file" => Action::Write(parse_arguments(arguments)?),
            "replace_in_file" => Action::Replace(parse_arguments(arguments)?),
            "run_command" => Action::Run(parse_arguments(arguments)?),
            "submit_output" if is_last => {
                return parse_submission(arguments, &self.options.dialogue.submit_fields).map(Intent::Submit);
            }
            "submit_output" => return Err("submit_output must be the last call of its message".into()),
            other => return Err(format!("there is no tool {other:?}")),
        };
        match action.mistake() {
            Some(mistake) => Err(mistake.into()),
            None => Ok(Intent::Act(action)),
        }
    }

    pub async fn run(self, action: Action, sandbox: &Sandbox) -> Result<FullReply, Loss> {
        let keep = self.options.max_tool_output_bytes;
        let target = |path| Target { path, anywhere: self.forgives };
        let reply = match action {
            Action::Read(ReadFile { path, start_line, end_line, start_byte }) => {
                let start_line = start_line.unwrap_or(1).into();
                let start_byte = start_byte.unwrap_or(0);
                let end_line = end_line.unwrap_or(u64::MAX);
                let page = sandbox.ask(frames::Read { target: target(path), start_line, start_byte, end_line, keep });
                let start = Position { line: start_line, byte: self.forgives.then_some(start_byte) };
                page.await?.map(|page| FullReply::exit(0).with_page(page, start))
            }
            Action::Write(WriteFile { path, content }) => {
                sandbox.ask(frames::Write { target: target(path), content }).await?.map(|()| FullReply::exit(0))
            }
            Action::Replace(ReplaceInFile { path, old, new }) => {
                let replace = frames::Replace { target: target(path), old, new, adapts_line_ends: self.forgives };
                sandbox.ask(replace).await?.map(|()| FullReply::exit(0))
            }
            Action::Run(RunCommand { command }) => {
                let timeout = Duration::from_secs_f64(self.options.command_timeout_s);
                let run = frames::Run::new(Program::Script(command), timeout, keep.div_ceil(2));
                sandbox.ask(run).await?.map(|ran| describe(&ran, timeout, self.forgives))
            }
        };
        Ok(reply.unwrap_or_else(FullReply::error))
    }
}

impl Action {
    fn mistake(&self) -> Option<&'static str> {
        let texts = match self {
            Self::Read(ReadFile { start_line: Some(0), .. }) => return Some("lines count from 1"),
            Self::Read(ReadFile { start_line, end_line: Some(end), .. }) if *end < start_line.unwrap_or(1).into() => {
                return Some("end_line is before start_line");
            }
            Self::Replace(ReplaceInFile { old, .. }) if old.is_empty() => return Some("`old` is empty"),
            Self::Read(ReadFile { path, .. }) => vec![path],
            Self::Write(WriteFile { path, content }) => vec![path, content],
            Self::Replace(ReplaceInFile { path, old, new }) => vec![path, old, new],
            Self::Run(RunCommand { command }) => vec![command],
        };
        texts.iter().any(|text| text.contains('\0')).then_some("the arguments must not contain a NUL")
    }

    /// Whether it may have changed the sandbox, given the reply that it got.
    pub fn left_a_trace(&self, reply: &FullReply) -> bool {
        match self {
            Self::Read(_) => false,
            Self::Write(_) | Self::Replace(_) => !reply.is_error(),
            Self::Run(_) => true,
        }
    }
}

/// Takes a number that is written as `"1"` or `1.0`, and a null that is written as `"null"`, `"None"` or `""`.
fn parse_sloppy_read(arguments: &str) -> Result<ReadFile, String> {
    let mut arguments: Map<String, Value> = parse_arguments(arguments)?;
    for name in ["start_line", "end_line", "start_byte"] {
        if let Some(value) = arguments.get_mut(name) {
            tidy_number(value);
        }
    }
    let invalid = |error| format!("invalid arguments: {error}");
    let start_byte =
        serde_json::from_value(arguments.shift_remove("start_byte").unwrap_or_default()).map_err(invalid)?;
    Ok(ReadFile { start_byte, ..serde_json::from_value(arguments.into()).map_err(invalid)? })
}

fn tidy_number(value: &mut Value) {
    let text = value.as_str().map_or_else(|| value.to_string(), |text| text.trim().to_owned());
    if ["", "null", "None"].contains(&text.as_str()) {
        *value = Value::Null;
    } else if let Ok(number) = text.strip_suffix(".0").unwrap_or(&text).parse::<u64>() {
        *value = number.into();
    }
}

fn parse_submission(arguments: &str, fields: &BTreeMap<String, SubmitField>) -> Result<SubmitArguments, String> {
    let submission: SubmitArguments = parse_arguments(arguments)?;
    let invalid = |what: String| Err(format!("invalid arguments: {what}"));
    if let Some(unknown) = submission.keys().find(|name| *name != "summary" && !fields.contains_key(*name)) {
        return invalid(format!("unknown field `{unknown}`"));
    }
    if !submission.get("summary").is_some_and(Value::is_string) {
        return invalid("`summary` must be a string".into());
    }
    for (name, field) in fields {
        if !submission.get(name).is_some_and(|value| field.allows(value)) {
            return invalid(format!("`{name}` must be given, and fit {}", json!(field)));
        }
    }
    Ok(submission)
}

fn describe(ran: &Ran, timeout: Duration, tells_of_the_disk: bool) -> FullReply {
    let timed_out =
        || FullReply::error(format!("the command timed out after {} s and was killed", timeout.as_secs_f64()));
    let mut reply = ran.exit.map_or_else(timed_out, FullReply::exit).with_output(&ran.output);
    if ran.evicted_jobs {
        reply.mention("background jobs had used up the process limit, and were killed");
    }
    if ran.disk_is_full && tells_of_the_disk {
        reply.mention("the disk is full, which can fail or kill a process; delete what you do not need");
    }
    reply
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sloppy_line_number_is_understood() {
        let cases = [
            (json!(3), Some(Some(3))),
            (json!(" 3"), Some(Some(3))),
            (json!(3.0), Some(Some(3))),
            (json!("null"), Some(None)),
            (json!(null), Some(None)),
            (json!(3.5), None),
            (json!("-1"), None),
            (json!("three"), None),
            (json!([3]), None),
        ];
        for (written, expected) in cases {
            let arguments = json!({"path": "a", "end_line": written, "start_byte": written}).to_string();
            let read = parse_sloppy_read(&arguments).ok();
            assert_eq!(read.map(|read| (read.end_line, read.start_byte)), expected.map(|it| (it, it)), "{written}");
        }
    }

    #[test]
    fn a_submission_has_exactly_its_fields() {
        let fields = serde_json::from_value(json!({"sure": {"type": ["boolean", "null"]}})).unwrap();
        let cases = [
            (json!({"summary": "", "sure": null}), true),
            (json!({"summary": ""}), false),
            (json!({"summary": "", "sure": "yes"}), false),
            (json!({"summary": 1, "sure": true}), false),
            (json!({"summary": "", "sure": true, "more": 1}), false),
        ];
        for (arguments, is_valid) in cases {
            assert_eq!(parse_submission(&arguments.to_string(), &fields).is_ok(), is_valid, "{arguments}");
        }
    }
}
