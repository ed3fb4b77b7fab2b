//! What the `repository` agent tells the model, but for the tools' replies.

use crate::chat::{Content, Message, Role, ToolCall};
use crate::contract::{PrefixCall, PrefixMessage, PrefixRole, RepositoryOptions, Request, TreeRules};
use crate::frames::Places;

pub const REMINDER: &str = "Your message had no tool call. Call a tool to go on, or submit_output if the task is done. \
    Another message without a tool call submits the working copy as it is.";

pub fn dropped_turns(count: usize) -> String {
    format!(
        "[To make room, your first {count} turn(s) were dropped here, with their tool calls and replies. What they did \
         to files still holds. Read again what you need.]"
    )
}

/// The messages that every call starts with.
pub fn opening(request: &Request, options: &RepositoryOptions) -> Vec<Message> {
    let task = request.agent.task_text(&request.package);
    let mut messages = vec![Message::system(system_prompt(request, options)), Message::user(task)];
    messages.extend(options.dialogue.message_prefix.iter().map(prefix_message));
    messages
}

pub fn system_prompt(request: &Request, options: &RepositoryOptions) -> String {
    if let Some(own) = &options.system_prompt {
        return own.clone();
    }
    let Places { working_copy, package, scratch, in_place } = request.places();
    let original = if in_place || request.rules.edits_workspace {
        String::new()
    } else {
        format!(" {package} is a read-only copy of the original and never changes.")
    };
    let submitted = match request.rules.tree {
        TreeRules::Git => "all that is left in the working copy is submitted, unless git ignores it",
        TreeRules::Strict | TreeRules::StrictWithPackageIgnores => {
            "all that is left in the working copy is submitted, and it may hold no new binary file, symlink or \
             hard link"
        }
    };
    // There the file tools reach only the working copy.
    let how = if request.rules.edits_workspace { ", through run_command" } else { "" };
    format!(
        "You are a software engineer working on a repository in a sandbox that has no network. Your working copy is \
         {working_copy}: commands start there, and paths are relative to it.{original} Keep temporary files in \
         {scratch}{how}, since {submitted}. Call a tool in every reply. When the task is done, call submit_output."
    )
}

fn prefix_message(message: &PrefixMessage) -> Message {
    let role = match message.role {
        PrefixRole::User => Role::User,
        PrefixRole::Assistant => Role::Assistant,
        PrefixRole::Tool => Role::Tool,
    };
    let call =
        |PrefixCall::Function { id, function }: &PrefixCall| ToolCall::new(id, &function.name, &function.arguments);
    Message {
        role,
        content: message.content.clone().map_or(Content::None, Content::Text),
        tool_call_id: message.tool_call_id.clone(),
        tool_calls: message.tool_calls.iter().map(call).collect(),
        ..Message::default()
    }
}
