//! What can be known to fail before a trial starts.

use super::admitted::{Trial, Vetted};
use crate::agent;
use crate::contract::RejectionCause::{ImageMismatch, UnsupportedLimits};
use crate::contract::{AgentKind, Limits, MIB, Rejection, Request};
use crate::model::Routes;
use crate::sandbox::Engine;
use crate::tree::check_bound_package;

/// All that can be judged without an engine, a key or a network.
pub fn check_for_a_live_run(routes: &Routes, request: &Request) -> Result<Vetted, Rejection> {
    let vetted = check(routes, request)?;
    check_first_call(request, &vetted)?;
    Ok(vetted)
}

/// The part of that which also holds for a stored or replayed cell, which spends nothing.
pub fn check(routes: &Routes, request: &Request) -> Result<Vetted, Rejection> {
    let route = routes.find(&request.route)?;
    for (field, limits) in request.all_limits() {
        check_engine_can_set(field, limits, &request.agent.kind)?;
    }
    check_repository_fits(request)?;
    let first_request_bytes = agent::check(request, &route)?;
    check_bound_package(request)?;
    Ok(Vetted { route, first_request_bytes })
}

pub(super) fn check_first_call(request: &Request, vetted: &Vetted) -> Result<(), Rejection> {
    if !request.agent.calls_a_model() {
        return Ok(());
    }
    vetted.route.check_first_call(request, vetted.first_request_bytes.unwrap_or(0))
}

fn check_engine_can_set(field: &str, limits: &Limits, agent: &AgentKind) -> Result<(), Rejection> {
    if limits.cpu < 0.01 {
        return Err(
            UnsupportedLimits.because(format!("{field}.cpu: is {}, and Docker needs at least 0.01", limits.cpu))
        );
    }
    // Beside the guest: a shell, and one program that it starts.
    let least_pids = if matches!(agent, AgentKind::Completion { .. }) { 1 } else { 3 };
    if limits.pids < least_pids {
        let detail = format!("{field}.pids: is {}, and this agent needs at least {least_pids}", limits.pids);
        return Err(UnsupportedLimits.because(detail));
    }
    Ok(())
}

fn check_repository_fits(request: &Request) -> Result<(), Rejection> {
    // With under 1 MiB free, a disk counts as full.
    let needed_mb = request.package.bytes_on_tmpfs().div_ceil(MIB) + 1;
    if needed_mb <= request.limits.submission_mb().into() {
        return Ok(());
    }
    Err(UnsupportedLimits.because(format!(
        "limits.storage_mb: is {}, half of which is /submission, and the repository needs {needed_mb} MiB there; \
         raise it to at least {}",
        request.limits.storage_mb,
        2 * needed_mb
    )))
}

/// A trial that has no image fails by itself.
pub(super) fn check_bound_image(trial: &Trial) -> Result<(), Rejection> {
    let Ok(runtime) = &trial.runtime else { return Ok(()) };
    if let Some(exchange) = &trial.request.exchange {
        let (bound, in_use) = (exchange.image_digest(), &runtime.image.id);
        if bound != in_use {
            let detail =
                format!("exchange.binding.image_digest: is {bound}, but the image in use is {in_use}; see --image");
            return Err(ImageMismatch.because(detail));
        }
    }
    Ok(())
}

pub(super) fn check_engine_has_room(request: &Request, engine: &Engine) -> Result<(), Rejection> {
    request.all_limits().try_for_each(|(field, limits)| check_engine_has(field, limits, engine))
}

fn check_engine_has(field: &str, limits: &Limits, engine: &Engine) -> Result<(), Rejection> {
    if limits.cpu > engine.cpus.into() {
        let detail = format!("{field}.cpu: is {}, and the engine has {}", limits.cpu, engine.cpus);
        return Err(UnsupportedLimits.because(detail));
    }
    if limits.memory_mb > engine.memory_mb {
        let detail = format!("{field}.memory_mb: is {}, and the engine has {}", limits.memory_mb, engine.memory_mb);
        return Err(UnsupportedLimits.because(detail));
    }
    Ok(())
}
