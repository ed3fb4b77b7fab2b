//! `BridgeIdentity`: what a study pins.

use std::sync::LazyLock;

use schemars::JsonSchema;
use serde::Serialize;

use super::digest::Ref;
use super::package::package_digest;

/// What `pier-bridge identity` prints.
#[derive(Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "BridgeIdentity")]
pub struct Identity {
    pier_revision: &'static str,
    mini_swe_agent_revision: &'static str,
    lock_digest: Ref,
    bridge_image_digest: Ref,
}

static LOCK_DIGEST: LazyLock<Ref> = LazyLock::new(|| {
    package_digest([
        ("Cargo.lock", &include_bytes!("../../Cargo.lock")[..]),
        ("uv-compat/requirements.lock", &include_bytes!("../../uv-compat/requirements.lock")[..]),
    ])
});

impl Identity {
    pub fn with_image(image: Ref) -> Self {
        Self {
            pier_revision: "0.3.1",
            // Released as 2.4.6.
            mini_swe_agent_revision: "a83fcae82d2a08f0ee0c688f9d137b3566c097f8",
            lock_digest: LOCK_DIGEST.clone(),
            bridge_image_digest: image,
        }
    }
}
