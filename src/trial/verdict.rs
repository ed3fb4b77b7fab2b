//! The one mapping from what happened to an outcome.

use std::any::Any;

use super::Story;
use crate::contract::CandidateCause::{
    AggregateArtifactLimit, MemoryLimit, NonzeroExit, OversizedArtifact, StorageExhausted,
};
use crate::contract::{Agent, AgentKind, Fault, Limits, MIB, ModelFailure, OurFailure, Request, Stop};
use crate::frames::Vitals;
use crate::sandbox::Loss;
use crate::tree::Capture;

/// `None` is a candidate.
pub(super) fn judge(story: &Story, request: &Request) -> Option<Stop> {
    let stop = story.interruption.clone().or_else(|| judge_agent(story, &request.agent));
    let is_scored = matches!(stop, None | Some(Stop::Model(_)));
    let distrust =
        story.removal.clone().and_then(Result::err).map(|why| format!("the sandbox's removal is not confirmed: {why}"));
    let distrust = distrust.or_else(|| killed_below_its_limit(story, &request.limits));
    distrust.filter(|_| is_scored).map(|why| Fault::SandboxFailure.because(why)).or(stop)
}

/// The kernel's counter also rises when the whole machine runs out of memory, and agents are its first choice then.
fn killed_below_its_limit(story: &Story, limits: &Limits) -> Option<String> {
    let peak = story.end.as_ref()?.as_ref().ok()?.0.peak_memory_bytes?;
    (story.oom_kills > 0 && peak < u64::from(limits.memory_mb) * MIB / 10 * 9)
        .then(|| "the kernel killed a process below limits.memory_mb; the engine's machine is short of memory".into())
}

fn judge_agent(story: &Story, agent: &Agent) -> Option<Stop> {
    let untold_oom = (story.oom_kills > story.notes.oom_kills_known)
        .then(|| MemoryLimit.because("the kernel killed a process at limits.memory_mb"));
    match (story.act.as_ref()?, &story.end) {
        // An agent can also give up on a stalled provider and exit with 0.
        (Ok(()), _) if story.late_fault.is_some() => story.late_fault.clone(),
        (Ok(()), None) => Some(Stop::Ours(OurFailure::Cancelled)),
        (Ok(()), Some(Err(loss))) => Some(loss.clone().into()),
        (Ok(()), Some(Ok((vitals, capture)))) => judge_submission(capture, untold_oom, vitals),
        (Err(Stop::Model(ModelFailure::Deadline)), _) if matches!(agent.kind, AgentKind::Completion { .. }) => {
            Some(OurFailure::Deadline.into())
        }
        // Running out of time, or exiting with an error, is also what an agent does when the engine or the provider
        // has let it down.
        (
            Err(stop @ (Stop::Model(ModelFailure::Deadline) | Stop::Model(ModelFailure::Offence(NonzeroExit, _)))),
            end,
        ) => Some(match (end, &story.late_fault) {
            (Some(Err(loss @ (Loss::Broken(_) | Loss::OutOfMemory))), _) => loss.clone().into(),
            (_, Some(fault)) => fault.clone(),
            _ => untold_oom.filter(|_| *stop != Stop::Model(ModelFailure::Deadline)).unwrap_or_else(|| stop.clone()),
        }),
        (Err(stop), _) => Some(stop.clone()),
    }
}

/// Tree, scope, memory, storage; but a full disk outranks the size of what filled it.
fn judge_submission(capture: &Capture, untold_oom: Option<Stop>, vitals: &Vitals) -> Option<Stop> {
    let mounts = [("/submission", vitals.submission_free_bytes), ("/scratch", vitals.scratch_free_bytes)];
    let full = mounts.into_iter().find(|(_, free)| *free < MIB);
    let full = full.map(|(mount, _)| StorageExhausted.because(format!("{mount} has under 1 MiB free")));
    match &capture.offence {
        Some(Stop::Model(ModelFailure::Offence(OversizedArtifact | AggregateArtifactLimit, _)))
            if vitals.submission_free_bytes < MIB =>
        {
            full
        }
        offence => offence.clone().or(untold_oom).or(full),
    }
}

pub(super) fn panicked(panic: &(dyn Any + Send)) -> Stop {
    let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    Stop::Ours(OurFailure::Exception("panic", format!("a bug in pier-bridge: {}", message.unwrap_or("no message"))))
}
