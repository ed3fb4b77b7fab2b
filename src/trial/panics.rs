//! A bug costs one trial, and hides nothing that was spent.

use std::any::Any;
use std::panic::AssertUnwindSafe;

use futures_util::FutureExt;

use crate::contract::{Artifacts, CellId, Effective, OurFailure, TrialResult};

pub async fn catch<T>(work: impl Future<Output = Result<T, OurFailure>>) -> Result<T, OurFailure> {
    AssertUnwindSafe(work).catch_unwind().await.unwrap_or_else(|panic| Err(describe(&*panic)))
}

/// The result of a trial of which nothing else is known.
pub fn crashed(cell_id: CellId, panic: &(dyn Any + Send)) -> TrialResult {
    let outcome = describe(panic).into_outcome();
    TrialResult { cell_id, outcome, usage: None, effective: Effective::default(), artifacts: Artifacts::new() }
}

fn describe(panic: &(dyn Any + Send)) -> OurFailure {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    let message = formatted.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
    OurFailure::Exception("panic", format!("a bug in pier-bridge: {message}"))
}

/// Lets a test of a debug build see all this work.
pub fn if_a_test_asks(cell: &CellId) {
    let is_asked = cfg!(debug_assertions) && std::env::var("PIER_BRIDGE_PANIC_IN").as_deref() == Ok(cell.as_str());
    assert!(!is_asked, "a test asked for it");
}
