//! Drives the real binary through its pipes, on a real engine. Only the model is scripted.
#![allow(clippy::unwrap_used, reason = "helpers are tests too")]

#[macro_use]
mod support;

mod batches;
mod clock;
mod commands;
mod continuing;
mod engine;
mod evidence;
mod exec;
mod fixtures;
mod formats;
mod graded;
mod guard;
mod hostile;
mod logs;
mod output_dir;
mod overcommit;
mod providers;
mod pull;
mod registry;
mod relay;
mod report;
mod repository;
mod soak;
mod submissions;
mod tasks;
mod wire;
