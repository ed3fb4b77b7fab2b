//! `exchange`: what makes a request Assay's.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::cell::CellId;
use super::digest::Ref;
use super::rejection::{Rejection, require};
use super::strict::object;

/// Binds a trial to a place in an Assay study.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Exchange {
    #[serde(deserialize_with = "object")]
    coordinate: Coordinate,
    #[serde(deserialize_with = "object")]
    binding: Binding,
    trial_name: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Coordinate {
    subject_id: String,
    arm_id: String,
    worker_repeat: u64,
    realization_ref: Ref,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Binding {
    #[serde(default = "default_runtime_id")]
    #[schemars(extend("const" = "pier"))]
    runtime_id: String,
    runtime_version: String,
    image_digest: Ref,
    configuration_ref: Ref,
    package_digest: Ref,
}

fn default_runtime_id() -> String {
    "pier".into()
}

impl Exchange {
    pub fn image_digest(&self) -> &Ref {
        &self.binding.image_digest
    }

    pub(super) fn validate(&self, cell: &CellId, package_digest: &Ref) -> Result<(), Rejection> {
        let Self { coordinate, binding, trial_name } = self;
        let spelled = format!("{}:{}:w{}", coordinate.subject_id, coordinate.arm_id, coordinate.worker_repeat);
        require(spelled == cell.as_str(), "exchange.coordinate", &spelled, format_args!("the cell_id, {cell}"))?;
        require(binding.runtime_id == "pier", "exchange.binding.runtime_id", &binding.runtime_id, "pier")?;
        require(!binding.runtime_version.is_empty(), "exchange.binding.runtime_version", "empty", "a version")?;
        let bound_digest = &binding.package_digest;
        require(bound_digest == package_digest, "exchange.binding.package_digest", bound_digest, package_digest)?;
        require(*trial_name == cell.trial_name(), "exchange.trial_name", trial_name, cell.trial_name())
    }
}
