//! Drives the real binary through its pipes, on a real engine. Only the model is scripted.
#![allow(clippy::unwrap_used, reason = "helpers are tests too")]

#[macro_use]
mod support;

mod batches;
mod commands;
mod engine;
mod evidence;
mod exec;
mod fixtures;
mod guard;
mod hostile;
mod logs;
mod output_dir;
mod relay;
mod repository;
mod soak;
mod wire;
