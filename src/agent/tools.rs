//! The `repository` agent's five tools.

use std::sync::LazyLock;
use std::time::Duration;

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::conversation::serialized;
use super::function;
use super::reply::Reply;
use super::turn::ToolCall;
use crate::contract::RepositoryOptions;
use crate::frames::{self, Program, Ran};
use crate::sandbox::{Loss, Sandbox};

pub static DEFINITIONS: LazyLock<Box<RawValue>> = LazyLock::new(|| serialized(&definitions()));

fn definitions() -> Value {
    let text = json!({"type": "string"});
    let line = json!({"type": ["integer", "null"]});
    json!([
        function(
            "read_file",
            "Read a file of the working copy. Lines count from 1 and both ends are included; null means no bound. \
             A partial page ends with the next start_line.",
            json!({"path": text, "start_line": line, "end_line": line}),
        ),
        function(
            "write_file",
            "Create or overwrite a file of the working copy, and its parent directories.",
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
            json!({"summary": text}),
        ),
    ])
}

pub enum Tool {
    InSandbox(Action),
    Submit { summary: String },
}

pub enum Action {
    Read(Read),
    Write(Write),
    Replace(Replace),
    Run(Run),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Read {
    path: String,
    start_line: Option<u32>,
    end_line: Option<u64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Write {
    path: String,
    content: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Replace {
    path: String,
    old: String,
    new: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Run {
    command: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Submit {
    summary: String,
}

impl Tool {
    /// The error is the model's mistake, in words for the model.
    pub fn parse(call: &ToolCall, is_last: bool) -> Result<Self, String> {
        let action = match call.name.as_str() {
            "read_file" => Action::Read(call.parse()?),
            "write_file" => Action::Write(call.parse()?),
            "replace_in_file" => Action::Replace(call.parse()?),
            "run_command" => Action::Run(call.parse()?),
            "submit_output" if is_last => return Ok(Self::Submit { summary: call.parse::<Submit>()?.summary }),
            "submit_output" => return Err("submit_output must be the last call of its message".into()),
            other => return Err(format!("there is no tool {other:?}")),
        };
        action.mistake().map_or(Ok(Self::InSandbox(action)), |mistake| Err(mistake.into()))
    }
}

impl Action {
    fn mistake(&self) -> Option<&'static str> {
        let texts = match self {
            Self::Read(Read { start_line: Some(0), .. }) => return Some("lines count from 1"),
            Self::Read(Read { start_line, end_line: Some(end), .. }) if *end < start_line.unwrap_or(1).into() => {
                return Some("end_line is before start_line");
            }
            Self::Replace(Replace { old, .. }) if old.is_empty() => return Some("`old` is empty"),
            Self::Read(Read { path, .. }) => vec![path],
            Self::Write(Write { path, content }) => vec![path, content],
            Self::Replace(Replace { path, old, new }) => vec![path, old, new],
            Self::Run(Run { command }) => vec![command],
        };
        texts.iter().any(|text| text.contains('\0')).then_some("the arguments must not contain a NUL")
    }

    pub async fn run(self, sandbox: &Sandbox, options: &RepositoryOptions) -> Result<Reply, Loss> {
        let keep = options.max_tool_output_bytes;
        let done = |()| Reply::exit(0);
        let reply = match self {
            Self::Read(Read { path, start_line, end_line }) => {
                let (start_line, end_line) = (start_line.unwrap_or(1).into(), end_line.unwrap_or(u64::MAX));
                let page = sandbox.ask(frames::Read { path, start_line, end_line, keep }).await?;
                page.map(|page| Reply::exit(0).with_page(&page, start_line))
            }
            Self::Write(Write { path, content }) => sandbox.ask(frames::Write { path, content }).await?.map(done),
            Self::Replace(Replace { path, old, new }) => {
                sandbox.ask(frames::Replace { path, old, new }).await?.map(done)
            }
            Self::Run(Run { command }) => {
                let timeout = Duration::from_secs_f64(options.command_timeout_s);
                let request = frames::Run::new(Program::Script(command), timeout, keep.div_ceil(2));
                sandbox.ask(request).await?.map(|ran| describe(&ran, timeout))
            }
        };
        Ok(reply.unwrap_or_else(Reply::error))
    }
}

fn describe(ran: &Ran, timeout: Duration) -> Reply {
    let timed_out = || Reply::error(format!("the command timed out after {} s and was killed", timeout.as_secs_f64()));
    let mut reply = ran.exit.map_or_else(timed_out, Reply::exit).with_output(&ran.output);
    if ran.evicted_jobs {
        reply.mention("background jobs had used up the process limit, and were killed");
    }
    reply
}
