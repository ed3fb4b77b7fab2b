//! The process that waits beside a bridge, and removes what that bridge leaves if it is killed.

use std::collections::HashMap;
use std::io::Read;
use std::time::Duration;

use anyhow::Result;
use tokio::time::sleep;

use super::client::Client;
use super::pull::Claims;
use super::sweep::{OWNER_LABEL, sweep_owner};

/// Its stdin ends when the bridge does, and without a word if the bridge did not clean up.
pub async fn janitor(owner: &str) -> Result<()> {
    if std::io::stdin().read(&mut [0])? > 0 {
        return Ok(());
    }
    let client = Client::connect().await?;
    let claims = Claims::new(client.clone(), HashMap::from([(OWNER_LABEL.to_owned(), owner.to_owned())]));
    let interrupted_pulls = claims.interrupted_pulls().await;
    // More than once, since the engine may still be working on a create that the bridge had sent.
    for pause_ms in [0, 200, 500, 1000, 3000] {
        sleep(Duration::from_millis(pause_ms)).await;
        let _ = sweep_owner(&client, owner).await;
        let _ = claims.remove_after_crash(&interrupted_pulls).await;
    }
    Ok(())
}
