//! The `repository` agent: the loop runs here, and its tools in the sandbox.
//!
//! A continued trial goes through the same loop. The model's earlier answers come again, their tool calls run again
//! with the clock stopped, and the conversation gets the replies that they had then.

use std::collections::VecDeque;

use serde_json::{Value, json};

use super::actor::{Actor, Notes};
use super::conversation::{Conversation, pinned_bytes};
use super::reply::FullReply;
use super::tools::{Action, Intent, SubmitArguments, ToolSet};
use super::{prompt, turn};
use crate::chat::{Message, Tool, ToolCall, ToolChoice};
use crate::contract::RejectionCause::PackageTooLarge;
use crate::contract::{GaveUp, Rejection, RepositoryOptions, Request, Stop, ToolChoiceOption};
use crate::evidence::{Event, Record, ToolReply};
use crate::model::{Encoded, Prompt, Route, Turn};

struct Loop<'a> {
    actor: &'a Actor<'a>,
    tools: ToolSet<'a>,
    definitions: Vec<Tool>,
    notes: &'a mut Notes,
    conversation: Conversation<'a>,
    follow_ups: &'a [String],
    earlier_replies: VecDeque<ToolReply>,
    warning: Warning,
    oom_kills_mentioned: u64,
}

/// What the model was told in its latest turn. If it then does the same again, it submits.
#[derive(Clone, Copy, PartialEq)]
enum Warning {
    None,
    NoToolCall,
    Unreturnable,
}

enum Flow {
    GoOn,
    Done,
}

pub async fn run(actor: &Actor<'_>, options: &RepositoryOptions, notes: &mut Notes) -> Result<(), Stop> {
    let Actor { request, model, clock, .. } = *actor;
    let earlier = model.record().take_earlier_progress();
    clock.charge(earlier.time_used);
    let opening = if earlier.opening.is_empty() { prompt::opening(request, options) } else { earlier.opening };
    let tools = ToolSet { options, forgives: request.rules.forgives };
    let mut agent = Loop {
        actor,
        tools,
        definitions: tools.definitions(),
        notes,
        conversation: Conversation::new(opening, options, tools.forgives, model),
        follow_ups: &options.dialogue.follow_ups,
        earlier_replies: earlier.replies,
        warning: Warning::None,
        oom_kills_mentioned: 0,
    };
    loop {
        let turn = agent.ask().await?;
        model.record().time_used(clock.used());
        let flow = if turn.message.tool_calls.is_empty() {
            agent.hear_out(&turn.message)?
        } else {
            agent.use_tools(&turn).await?
        };
        if let Flow::Done = flow {
            return Ok(());
        }
        model.record().time_used(clock.used());
    }
}

impl Loop<'_> {
    async fn ask(&mut self) -> Result<Turn, Stop> {
        let Actor { request, model, clock, .. } = *self.actor;
        loop {
            let _stopped = model.is_catching_up().then(|| clock.hold());
            let prompt = prompt(request, self.tools.options, self.conversation.messages(), &self.definitions);
            match turn::ask(model, &prompt, request.rules).await {
                Err(stop) if stop == GaveUp::ConversationLimit.into() && self.conversation.shorten() => {}
                asked => return asked,
            }
        }
    }

    /// For a message without a tool call.
    fn hear_out(&mut self, message: &Message) -> Result<Flow, Stop> {
        let words = message.content.text();
        if !self.tools.forgives || words.trim().is_empty() {
            return Err(turn::without_a_call(message));
        }
        if self.warning != Warning::NoToolCall {
            self.warning = Warning::NoToolCall;
            self.conversation.add_words(message, Some(prompt::REMINDER))?;
            return Ok(Flow::GoOn);
        }
        self.submit(SubmitArguments::from_iter([("summary".into(), json!(words))]));
        if self.follow_ups.is_empty() {
            return Ok(Flow::Done);
        }
        self.conversation.add_words(message, None)?;
        self.follow_up();
        Ok(Flow::GoOn)
    }

    async fn use_tools(&mut self, turn: &Turn) -> Result<Flow, Stop> {
        let Actor { request, model, .. } = *self.actor;
        let calls = &turn.message.tool_calls;
        let limit = self.tools.options.max_tool_output_bytes;
        let mut unseen = UnseenReplies { record: model.record(), calls, replies: Vec::new(), limit };
        let insists = self.warning == Warning::Unreturnable && calls.len() == 1;
        let is_final = insists || turn.number >= request.agent.calls.max_turns;
        let mut has_submitted = false;
        self.warning = Warning::None;

        for (index, call) in calls.iter().enumerate() {
            log::debug!("{}: {} {:.200}", request.cell, call.name, call.arguments);
            let earlier = self.earlier_replies.pop_front().map(FullReply::recorded);
            let reply = match (self.tools.parse(call, index + 1 == calls.len()), earlier) {
                (Ok(Intent::Act(action)), Some(earlier)) => self.act_again(action, earlier).await?,
                (Ok(Intent::Act(action)), None) => self.act(action).await?,
                (Ok(Intent::Submit(submission)), earlier) => match self.refuse(earlier, is_final).await? {
                    Some(refusal) => refusal,
                    None => {
                        self.submit(submission);
                        if self.follow_ups.is_empty() {
                            return Ok(Flow::Done);
                        }
                        has_submitted = true;
                        FullReply::plain("exit=0\nsubmission recorded")
                    }
                },
                (Err(mistake), earlier) => earlier.unwrap_or_else(|| FullReply::error(mistake)),
            };
            unseen.replies.push(reply);
        }

        self.conversation.add_replies(&turn.message, &std::mem::take(&mut unseen.replies))?;
        // The model only learns of an OOM kill if it gets to read the reply.
        self.notes.oom_kills_known = self.oom_kills_mentioned;
        if has_submitted {
            self.follow_up();
        }
        Ok(Flow::GoOn)
    }

    async fn act(&mut self, action: Action) -> Result<FullReply, Stop> {
        let sandbox = self.actor.sandbox;
        let mut reply = self.tools.run(action, sandbox).await?;
        let kills = sandbox.oom_kills().saturating_sub(self.oom_kills_mentioned);
        if kills > 0 {
            reply.mention(&format!(
                "out of memory: the kernel's OOM killer ended {kills} process(es) at the memory limit"
            ));
            self.oom_kills_mentioned += kills;
        }
        Ok(reply)
    }

    /// Brings the sandbox to where the earlier attempt had it.
    async fn act_again(&mut self, action: Action, earlier: FullReply) -> Result<FullReply, Stop> {
        if !action.left_a_trace(&earlier) {
            return Ok(earlier);
        }
        let _stopped = self.actor.clock.hold();
        let again = self.act(action).await?;
        if again.status() != earlier.status() {
            let detail = json!({"before": earlier.status(), "now": again.status()});
            self.actor.model.record().event(Event::REBUILD_DIVERGED, detail);
        }
        Ok(earlier)
    }

    /// The reply to a submission that could not be returned, unless the model will not or cannot mend it any more.
    async fn refuse(&mut self, earlier: Option<FullReply>, is_final: bool) -> Result<Option<FullReply>, Stop> {
        let refusal = match earlier {
            Some(earlier) => earlier.is_error().then_some(earlier),
            None if self.tools.forgives && !is_final => self.check_working_copy().await?,
            None => None,
        };
        if refusal.is_some() {
            self.warning = Warning::Unreturnable;
        }
        Ok(refusal)
    }

    async fn check_working_copy(&self) -> Result<Option<FullReply>, Stop> {
        let Actor { working_copy, sandbox, clock, .. } = *self.actor;
        let _stopped = clock.hold();
        let Some(why) = working_copy.check(sandbox).await? else { return Ok(None) };
        let advice = "Then submit again. Submitting it unchanged fails the task.";
        Ok(Some(FullReply::long_error(&format!(
            "not submitted, since the working copy cannot be returned: {why}. {advice}"
        ))))
    }

    fn submit(&mut self, submission: SubmitArguments) {
        self.notes.summary = submission["summary"].as_str().map(str::to_owned);
        self.actor.model.record().event(Event::SUBMITTED, submission.into());
    }

    fn follow_up(&mut self) {
        let Some(text) = self.follow_ups.split_off_first() else { return };
        self.warning = Warning::None;
        self.actor.model.record().event(Event::FOLLOW_UP, Value::Null);
        self.conversation.add_follow_up(text);
    }
}

/// A turn's replies so far. If the trial ends before the model gets them, they are recorded all the same.
struct UnseenReplies<'a> {
    record: &'a Record,
    calls: &'a [ToolCall],
    replies: Vec<FullReply>,
    limit: usize,
}

impl Drop for UnseenReplies<'_> {
    fn drop(&mut self) {
        for (call, reply) in self.calls.iter().zip(&self.replies) {
            self.record.tool_reply(&call.id, reply.render(self.limit));
        }
    }
}

fn prompt<'a>(
    request: &'a Request,
    options: &RepositoryOptions,
    messages: Vec<&'a Encoded>,
    tools: &'a [Tool],
) -> Prompt<'a> {
    let tool_choice = match options.dialogue.tool_choice {
        Some(ToolChoiceOption::Required) => ToolChoice::Required,
        Some(ToolChoiceOption::Auto) | None => ToolChoice::Auto,
    };
    let reasoning_effort = request.agent.reasoning_effort.as_deref();
    Prompt { messages, tools, tool_choice, temperature: options.temperature, reasoning_effort, is_one_of_many: true }
}

pub fn definitions(request: &Request, options: &RepositoryOptions) -> Vec<Tool> {
    ToolSet { options, forgives: request.rules.forgives }.definitions()
}

pub fn first_request_bytes(request: &Request, options: &RepositoryOptions, route: &Route) -> usize {
    let opening: Vec<_> = prompt::opening(request, options).iter().map(|message| route.encode(message)).collect();
    let tools = definitions(request, options);
    let prompt = prompt(request, options, opening.iter().collect(), &tools);
    route.request_bytes(&prompt, request.agent.calls.max_output_tokens)
}

pub fn check(request: &Request, options: &RepositoryOptions, route: &Route) -> Result<(), Rejection> {
    let bytes = pinned_bytes(&prompt::opening(request, options), options, route);
    let limit = options.max_conversation_bytes;
    if bytes <= limit {
        return Ok(());
    }
    Err(PackageTooLarge.because(format!(
        "package: the system prompt and the user's messages have {bytes} bytes, and agent.max_conversation_bytes is \
         {limit}; raise that"
    )))
}
