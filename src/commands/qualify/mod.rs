//! `pier-bridge qualify`: real probes of every promise, each from both sides, so that a broken probe cannot pass.

mod requests;
mod sandbox;

use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Result;
use serde_json::json;

use super::failed::Failed;
use crate::contract::Identity;
use crate::sandbox::{Engine, Image};
use crate::serve::{CLEAN_UP_TIME, write_line};

pub async fn run(engine: Arc<Engine>, image: Arc<Image>) -> Result<ExitCode> {
    let probed = sandbox::probe(&engine, &image).await;
    engine.close(CLEAN_UP_TIME).await;
    let effective = probed.map_err(|error| error.context(Failed))?;
    write_line(&json!({
        "schema_version": "assay-pier-qualification/0.1.0",
        "bridge": Identity::with_image(image.id.clone()),
        "measured": {
            "docker_version": engine.version,
            "network_none_verified": true,
            "uid": effective.uid,
            "gid": effective.gid,
        },
        "qualified_at": jiff::Timestamp::now().strftime("%Y-%m-%dT%H:%M:%SZ").to_string(),
        "outcome": "succeeded",
    }))?;
    Ok(ExitCode::SUCCESS)
}
