//! Keeps long computations off the one async thread, where they would delay every other trial.

use tokio_util::sync::CancellationToken;

/// Dropping the future cancels the token, which tells `work` to give up.
pub async fn off_thread<T: Send + 'static>(work: impl FnOnce(&CancellationToken) -> T + Send + 'static) -> T {
    let give_up = CancellationToken::new();
    let _when_dropped = give_up.clone().drop_guard();
    let done = tokio::task::spawn_blocking(move || work(&give_up)).await;
    done.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}
