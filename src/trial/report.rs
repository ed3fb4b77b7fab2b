//! Gathers what the phases returned into the `Report` that a result is made of.

use super::admitted::Trial;
use super::configuration::configuration;
use super::pipeline::{Course, Work};
use super::verdict::FinalState;
use crate::agent;
use crate::contract::{AgentKind, Effective, ModelFailure, OurFailure, SafePath, Stop};
use crate::evidence::{Divergence, Facts, Report};
use crate::sandbox::Removal;

pub fn of_no_start(trial: &Trial, failure: OurFailure, removal: &Removal) -> Report {
    let effective = Effective { teardown_completed: *removal == Removal::Confirmed, ..Effective::default() };
    Report { effective, ..blank(trial, Some(failure.into())) }
}

pub fn of_course(trial: &Trial, course: Course) -> Report {
    let Course { verdict, work, effective, model } = course;
    let mut report = blank(trial, verdict.err());
    report.effective = effective;
    report.trajectory = std::mem::take(&mut *model.record().trajectory());
    report.facts.spend = model.spend().normalize();
    report.facts.first_divergence = model.first_divergence().map(|call| Divergence { call });
    if let Some(work) = work {
        add_work(&mut report, trial, work);
    }
    report
}

fn blank(trial: &Trial, stop: Option<Stop>) -> Report {
    let models = &trial.bridge.models;
    let agent_name = agent::name(&trial.request).to_owned();
    let facts = Facts {
        agent: agent_name.clone(),
        replayed: models.replaying(),
        graded: trial.request.verifier.is_some(),
        halt: models.halt(),
        ..Facts::default()
    };
    Report { stop, agent_name, configuration: configuration(trial), facts, ..Report::default() }
}

fn add_work(report: &mut Report, trial: &Trial, work: Work) {
    let Work { run, notes, session, logs, oom_kills, capture, grading, timings } = work;
    report.trajectory.timed_out = run.ending == Err(ModelFailure::Deadline.into());
    report.facts.oom_kills = oom_kills;
    report.facts.agent_exit_status = notes.exit_status;
    // A replayed result is the same every time.
    if !report.facts.replayed {
        report.facts.timings = Some(timings);
        if let FinalState::Read { vitals, .. } = &run.final_state {
            report.facts.peak_memory_bytes = vitals.peak_memory_bytes;
        }
    }
    if let AgentKind::Command { argv } = &trial.request.agent.kind {
        report.logs = session.files(logs, &report.agent_name, argv, &notes);
        report.session = Some(session.0.clone());
    }
    if let Some(output) = notes.oracle_output {
        report.logs.insert(SafePath::new("oracle.txt").expect("a constant"), output);
    }
    if let Some(capture) = capture {
        report.submission = Some(capture.submission);
        report.rejected = capture.rejected;
        report.facts.left_out = capture.left_out;
    }
    if let Some(grading) = grading {
        report.rewards = grading.rewards.ok();
        report.verifier_files = grading.files;
    }
    report.facts.summary = notes.summary;
    report.output = notes.output;
}
