//! The one function that decides whose doing a trial's end was.
//!
//! After it, only the size of a candidate's artifacts can still fail it, which `evidence::assemble` finds out.

use crate::contract::CandidateCause::{
    AggregateArtifactLimit, MemoryLimit, NonzeroExit, OversizedArtifact, StorageExhausted,
};
use crate::contract::{AgentKind, Fault, ModelFailure, OurFailure, Request, Stop};
use crate::frames::Vitals;
use crate::sandbox::{Loss, MemoryAlarm, Removal};

pub struct AgentRun {
    /// `Ok` if the agent submitted.
    pub ending: Result<(), Stop>,
    pub final_state: FinalState,
    /// The kernel killed a process for memory, and the agent had no chance to deal with that.
    pub has_untold_oom_kill: bool,
    pub asked_the_model: bool,
}

/// The sandbox, once the agent had ended.
pub enum FinalState {
    Read {
        vitals: Vitals,
        offence: Option<Stop>,
    },
    Lost(Loss),
    /// A cancel left no time to look.
    Cancelled,
}

/// What came to light after the agent's work had been read.
pub struct Aftermath {
    /// The failure of a call that the agent was still waiting for.
    pub late_fault: Option<Stop>,
    pub grading_failure: Option<OurFailure>,
    pub removal: Removal,
    /// Under `--overcommit`, a process of the agent's or the verifier's was killed.
    pub memory_alarm_rang: bool,
}

impl Aftermath {
    pub const UNEVENTFUL: Self =
        Self { late_fault: None, grading_failure: None, removal: Removal::Confirmed, memory_alarm_rang: false };
}

/// What the request says that bears on a verdict.
#[derive(Clone, Copy)]
pub struct Terms {
    agent: Agent,
    /// False under Assay's strict rules; see `Rules`.
    forgives: bool,
    in_place: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Agent {
    /// Only the provider can use up its time.
    SingleCall,
    /// It can fail by itself, before it has asked a model anything.
    Installed,
    Other,
}

impl Terms {
    pub fn of(request: &Request) -> Self {
        let agent = match request.agent.kind {
            AgentKind::Completion { .. } => Agent::SingleCall,
            AgentKind::Command { .. } => Agent::Installed,
            _ => Agent::Other,
        };
        let in_place = request.environment.in_place();
        Self { agent, forgives: request.rules.forgives, in_place }
    }
}

/// `Ok` is a candidate.
pub fn decide(run: &AgentRun, aftermath: &Aftermath, terms: &Terms) -> Result<(), Stop> {
    if aftermath.memory_alarm_rang {
        return Err(Fault::SandboxFailure.because(MemoryAlarm::WHY));
    }
    let verdict = match &run.ending {
        Ok(()) => judge_submission(run, aftermath, terms),
        Err(Stop::Model(failure)) => Err(judge_failure(failure, run, aftermath, terms)),
        Err(ours) => Err(ours.clone()),
    };
    if let Err(Stop::Ours(_)) = verdict {
        return verdict;
    }
    // Assay wants a confirmed removal. Anyone else keeps the verdict, which a model could void by leaving many files.
    if let Removal::Unconfirmed(why) = &aftermath.removal
        && !terms.forgives
    {
        return Err(Fault::SandboxFailure.because(format!("the sandbox's removal is not confirmed: {why}")));
    }
    if let Some(failure) = &aftermath.grading_failure {
        return Err(failure.clone().into());
    }
    verdict
}

/// In the order tree, scope, memory, storage.
fn judge_submission(run: &AgentRun, aftermath: &Aftermath, terms: &Terms) -> Result<(), Stop> {
    // An agent can give up on a stalled provider, and exit with 0.
    if let Some(fault) = &aftermath.late_fault {
        return Err(fault.clone());
    }
    let (vitals, offence) = match &run.final_state {
        FinalState::Read { vitals, offence } => (vitals, offence),
        FinalState::Lost(loss) => return Err(loss.clone().into()),
        FinalState::Cancelled => return Err(OurFailure::Cancelled.into()),
    };
    let full_disk = if terms.forgives { None } else { full_disk(vitals) };
    if let Some(offence) = offence {
        let is_about_size =
            matches!(offence, Stop::Model(ModelFailure::Offence(OversizedArtifact | AggregateArtifactLimit, _)));
        // A full disk outranks the size of what filled it.
        return match full_disk {
            Some(full_disk) if is_about_size && vitals.working_copy_is_full => Err(full_disk),
            _ => Err(offence.clone()),
        };
    }
    if run.has_untold_oom_kill {
        return Err(oom_kill());
    }
    full_disk.map_or(Ok(()), Err)
}

fn judge_failure(failure: &ModelFailure, run: &AgentRun, aftermath: &Aftermath, terms: &Terms) -> Stop {
    let exit_detail = match failure {
        ModelFailure::Deadline if terms.agent == Agent::SingleCall => return OurFailure::Deadline.into(),
        ModelFailure::Deadline => None,
        ModelFailure::Offence(NonzeroExit, detail) => Some(detail),
        ModelFailure::Offence(..) | ModelFailure::GaveUp(_) => return failure.clone().into(),
    };
    // Running out of time, or exiting with an error, is also what an agent does when it has been let down.
    if let FinalState::Lost(loss) = &run.final_state {
        return loss.clone().into();
    }
    if let Some(fault) = &aftermath.late_fault {
        return fault.clone();
    }
    let Some(exit_detail) = exit_detail else { return failure.clone().into() };
    if run.has_untold_oom_kill {
        return oom_kill();
    }
    if terms.in_place && matches!(&run.final_state, FinalState::Read { vitals, .. } if vitals.working_copy_is_full) {
        return StorageExhausted.because("the agent was ended for going over limits.storage_mb");
    }
    if terms.agent == Agent::Installed && terms.forgives && !run.asked_the_model {
        let why = format!("{exit_detail} before any model call; see its log, and whether the --image has it installed");
        return OurFailure::ContainerStart(why).into();
    }
    failure.clone().into()
}

fn oom_kill() -> Stop {
    MemoryLimit.because("the kernel killed a process at limits.memory_mb")
}

fn full_disk(vitals: &Vitals) -> Option<Stop> {
    let mounts = [("/submission", vitals.working_copy_is_full), ("/scratch", vitals.scratch_is_full)];
    let (mount, _) = mounts.into_iter().find(|(_, is_full)| *is_full)?;
    Some(StorageExhausted.because(format!("{mount} has under 1 MiB free")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::contract::CandidateCause::BinaryPayload;
    use crate::contract::GaveUp;

    struct Case {
        run: AgentRun,
        aftermath: Aftermath,
        terms: Terms,
    }

    type Change = fn(&mut Case);

    fn vitals(case: &mut Case) -> &mut Vitals {
        let FinalState::Read { vitals, .. } = &mut case.run.final_state else { panic!("the sandbox was not read") };
        vitals
    }

    fn offend(case: &mut Case, stop: Stop) {
        case.run.final_state = FinalState::Read { vitals: Vitals::default(), offence: Some(stop) };
    }

    const GIVES_UP: Change = |case| case.run.ending = Err(GaveUp::TurnLimit.into());
    const TIMES_OUT: Change = |case| case.run.ending = Err(ModelFailure::Deadline.into());
    const EXITS_1: Change = |case| case.run.ending = Err(NonzeroExit.because("status 1"));
    const PROVIDER_FAILS: Change = |case| case.run.ending = Err(Fault::ProviderError.because(""));
    const BINARY: Change = |case| offend(case, BinaryPayload.because(""));
    const OVERSIZED: Change = |case| offend(case, OversizedArtifact.because(""));
    const DISK_FULL: Change = |case| vitals(case).working_copy_is_full = true;
    const SCRATCH_FULL: Change = |case| vitals(case).scratch_is_full = true;
    const UNTOLD_OOM: Change = |case| case.run.has_untold_oom_kill = true;
    const SANDBOX_OOM: Change = |case| case.run.final_state = FinalState::Lost(Loss::OutOfMemory);
    const SANDBOX_BROKE: Change = |case| case.run.final_state = FinalState::Lost(Loss::Broken(String::new()));
    const CANCELLED: Change = |case| case.run.final_state = FinalState::Cancelled;
    const NO_CALL: Change = |case| case.run.asked_the_model = false;
    const LATE_FAULT: Change = |case| case.aftermath.late_fault = Some(Fault::TransportFailure.because(""));
    const NOT_REMOVED: Change = |case| case.aftermath.removal = Removal::Unconfirmed(String::new());
    const REMOVAL_NOT_AWAITED: Change = |case| case.aftermath.removal = Removal::NotAwaited;
    const BAD_VERIFIER: Change =
        |case| case.aftermath.grading_failure = Some(OurFailure::Fault(Fault::VerifierFailure, String::new()));
    const MEMORY_ALARM: Change = |case| case.aftermath.memory_alarm_rang = true;
    const STRICT: Change = |case| case.terms.forgives = false;
    const IN_PLACE: Change = |case| case.terms.in_place = true;
    const SINGLE_CALL: Change = |case| case.terms.agent = Agent::SingleCall;
    const INSTALLED: Change = |case| case.terms.agent = Agent::Installed;

    #[test]
    fn each_course_has_its_verdict() {
        let table: &[(&[Change], &str)] = &[
            (&[], "candidate"),
            (&[DISK_FULL], "candidate"),
            (&[REMOVAL_NOT_AWAITED], "candidate"),
            (&[NOT_REMOVED], "candidate"),
            (&[INSTALLED, NO_CALL], "candidate"),
            (&[STRICT, DISK_FULL], "scored storage_exhausted"),
            (&[STRICT, SCRATCH_FULL], "scored storage_exhausted"),
            (&[STRICT, OVERSIZED, DISK_FULL], "scored storage_exhausted"),
            (&[STRICT, OVERSIZED, SCRATCH_FULL], "scored oversized_artifact"),
            (&[STRICT, BINARY, DISK_FULL, UNTOLD_OOM], "scored binary_payload"),
            (&[STRICT, DISK_FULL, UNTOLD_OOM], "scored memory_limit"),
            (&[SANDBOX_OOM], "scored memory_limit"),
            (&[GIVES_UP], "scored turn_limit"),
            (&[GIVES_UP, SANDBOX_BROKE], "scored turn_limit"),
            (&[TIMES_OUT, UNTOLD_OOM], "scored agent_deadline"),
            (&[TIMES_OUT, CANCELLED], "scored agent_deadline"),
            (&[INSTALLED, EXITS_1], "scored nonzero_exit"),
            (&[INSTALLED, EXITS_1, UNTOLD_OOM], "scored memory_limit"),
            (&[INSTALLED, EXITS_1, IN_PLACE, DISK_FULL], "scored storage_exhausted"),
            (&[INSTALLED, EXITS_1, NO_CALL, STRICT], "scored nonzero_exit"),
            (&[INSTALLED, EXITS_1, NO_CALL], "unscored container_start"),
            (&[INSTALLED, EXITS_1, LATE_FAULT], "unscored transport_failure"),
            (&[SINGLE_CALL, TIMES_OUT], "unscored harness_deadline"),
            (&[TIMES_OUT, LATE_FAULT], "unscored transport_failure"),
            (&[TIMES_OUT, SANDBOX_BROKE], "unscored sandbox_failure"),
            (&[LATE_FAULT], "unscored transport_failure"),
            (&[SANDBOX_BROKE], "unscored sandbox_failure"),
            (&[MEMORY_ALARM], "unscored sandbox_failure"),
            (&[GIVES_UP, MEMORY_ALARM], "unscored sandbox_failure"),
            (&[CANCELLED], "unscored cancelled"),
            (&[STRICT, NOT_REMOVED], "unscored sandbox_failure"),
            (&[STRICT, GIVES_UP, NOT_REMOVED], "unscored sandbox_failure"),
            (&[PROVIDER_FAILS, NOT_REMOVED], "unscored provider_error"),
            (&[BAD_VERIFIER], "unscored verifier_failure"),
            (&[GIVES_UP, BAD_VERIFIER], "unscored verifier_failure"),
        ];
        for (row, (changes, expected)) in table.iter().enumerate() {
            let final_state = FinalState::Read { vitals: Vitals::default(), offence: None };
            let mut case = Case {
                run: AgentRun { ending: Ok(()), final_state, has_untold_oom_kill: false, asked_the_model: true },
                aftermath: Aftermath::UNEVENTFUL,
                terms: Terms { agent: Agent::Other, forgives: true, in_place: false },
            };
            for change in *changes {
                change(&mut case);
            }
            let verdict = match decide(&case.run, &case.aftermath, &case.terms) {
                Ok(()) => "candidate".into(),
                Err(stop) => {
                    let scored = if matches!(stop, Stop::Model(_)) { "scored" } else { "unscored" };
                    let cause = stop.clone().into_outcome().failure().expect("a failure").0;
                    format!("{scored} {}", crate::evidence::reason(&stop).unwrap_or(cause))
                }
            };
            assert_eq!(verdict, *expected, "row {row}");
        }
    }
}
