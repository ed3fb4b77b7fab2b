//! `pier-bridge qualify`: real probes of every promise, each from both sides, so that a broken probe cannot pass.

mod sandbox;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use serde_json::{Value, json};

use super::Failed;
use crate::contract::{Identity, Line, Request, package_digest, parse_line};
use crate::sandbox::{Engine, Image};
use crate::serve::write_line;

pub async fn run(engine: Arc<Engine>, image: Arc<Image>) -> Result<ExitCode> {
    let probed = sandbox::probe(&engine, &image).await;
    engine.close(Duration::from_secs(20)).await;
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

fn conclude(probe: &str, holds: bool, seen: impl std::fmt::Debug, remedy: &str) -> Result<()> {
    if !holds {
        bail!("the {probe} probe saw {seen:?}; {remedy}");
    }
    log::debug!("{probe}: ok, saw {seen:?}");
    Ok(())
}

fn request_with_package() -> Result<Arc<Request>> {
    request(&[("instruction.md", "Probe."), ("workspace/file", "content")], json!({}))
}

fn request_in_place() -> Result<Arc<Request>> {
    request(&[("instruction.md", "Probe.")], json!({"repository": "image", "workdir": "/", "user": "0:0"}))
}

fn request(files: &[(&str, &str)], environment: Value) -> Result<Arc<Request>> {
    let line = json!({
        "cell_id": "qualify:probe:w0",
        "package_digest": package_digest(files.iter().map(|(path, text)| (*path, text.as_bytes()))),
        "package": Value::from_iter(files.iter().copied()),
        "environment": environment,
        "agent": {"kind": "repository"},
        "limits": {"cpu": 0.5, "memory_mb": 64, "pids": 32, "timeout_s": 60, "storage_mb": 16},
    });
    match parse_line(line.to_string().as_bytes()) {
        Line::Request(request) => Ok(request.into()),
        _ => Err(anyhow!("the probe's own request is invalid")),
    }
}
