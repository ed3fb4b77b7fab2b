//! The requests whose sandboxes are probed.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use serde_json::{Value, json};

use crate::contract::{Line, Request, package_digest, parse_line};

pub fn with_package() -> Result<Arc<Request>> {
    request(&[("instruction.md", "Probe."), ("workspace/file", "content")], json!({}))
}

pub fn in_place() -> Result<Arc<Request>> {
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
