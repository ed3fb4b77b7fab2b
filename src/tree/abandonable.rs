//! Work off the async thread that stops once nobody waits for it.

use tokio_util::sync::CancellationToken;

use crate::off_thread::off_thread;

/// Dropping the future cancels the token, which tells `work` to give up.
pub async fn abandonable<T: Send + 'static>(work: impl FnOnce(&CancellationToken) -> T + Send + 'static) -> T {
    let give_up = CancellationToken::new();
    let _when_dropped = give_up.clone().drop_guard();
    off_thread(move || work(&give_up)).await
}
