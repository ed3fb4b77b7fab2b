//! `TrialRequest` as it is written, and `Request` once it has been checked.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::RejectionCause::{InvalidRequest, UnsupportedNetworkPolicy};
use super::package::{Content, WirePackage};
use super::strict::{object, optional_object};
use super::{Agent, AgentOptions, CellId, Package, Ref, Rejection};

pub const SCHEMA_VERSION: &str = "assay-pier-trial/0.4.0";
pub const MIB: u64 = 1 << 20;
const LAN_POLICY: &str = "egress-lan-host-port";
const NETWORK_POLICIES: [&str; 3] = ["egress-openrouter-only", "toolchain-only", LAN_POLICY];

/// One line of input.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TrialRequest {
    #[serde(default = "default_schema_version")]
    #[schemars(extend("const" = SCHEMA_VERSION))]
    schema_version: String,
    pub cell_id: CellId,
    package_digest: Ref,
    #[serde(default, deserialize_with = "object")]
    model_route: RouteName,
    #[serde(deserialize_with = "object")]
    limits: Limits,
    #[serde(default)]
    #[schemars(extend("const" = false))]
    verify: bool,
    #[serde(default = "default_network_policy")]
    #[schemars(extend("enum" = NETWORK_POLICIES))]
    network_policy: String,
    egress_host: Option<String>,
    egress_port: Option<u16>,
    #[serde(default, deserialize_with = "optional_object")]
    exchange: Option<Exchange>,
    #[schemars(with = "BTreeMap<String, Content>")]
    package: WirePackage,
    #[serde(default, deserialize_with = "object")]
    agent: AgentOptions,
}

fn default_schema_version() -> String {
    SCHEMA_VERSION.into()
}

fn default_network_policy() -> String {
    NETWORK_POLICIES[0].into()
}

pub struct Request {
    pub cell: CellId,
    pub route: RouteName,
    pub limits: Limits,
    pub network_policy: String,
    /// Present exactly when the request is bound.
    pub exchange: Option<Exchange>,
    pub package: Package,
    pub agent: Agent,
}

impl TrialRequest {
    pub(super) fn validate(self) -> Result<Request, Rejection> {
        let policy = self.network_policy.as_str();
        require(self.schema_version == SCHEMA_VERSION, "schema_version", &self.schema_version, SCHEMA_VERSION)?;
        require(!self.verify, "verify", true, "false, since the bridge never grades")?;
        require(NETWORK_POLICIES.contains(&policy), "network_policy", policy, format!("one of {NETWORK_POLICIES:?}"))?;
        if policy == LAN_POLICY {
            let supported = &NETWORK_POLICIES[..2];
            let detail = format!("network_policy: the sandbox never has a network; use one of {supported:?}");
            return Err(UnsupportedNetworkPolicy.because(detail));
        }
        require(self.egress_host.is_none(), "egress_host", "set", "null under this network_policy")?;
        require(self.egress_port.is_none(), "egress_port", "set", "null under this network_policy")?;
        self.limits.validate()?;
        if let Some(exchange) = &self.exchange {
            exchange.validate(&self.cell_id, &self.package_digest)?;
        }
        Ok(Request {
            agent: self.agent.resolve()?,
            package: Package::unseal(self.package, &self.package_digest, self.exchange.is_some())?,
            cell: self.cell_id,
            route: self.model_route,
            limits: self.limits,
            network_policy: self.network_policy,
            exchange: self.exchange,
        })
    }
}

pub(super) fn require(
    holds: bool,
    field: &str,
    found: impl fmt::Display,
    wanted: impl fmt::Display,
) -> Result<(), Rejection> {
    if holds { Ok(()) } else { Err(InvalidRequest.because(format!("{field}: is {found}, but must be {wanted}"))) }
}

/// Names one of the operator's routes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RouteName {
    pub endpoint: String,
    pub model: String,
    pub provider: String,
}

impl Default for RouteName {
    fn default() -> Self {
        Self {
            endpoint: "https://openrouter.ai/api/v1".into(),
            model: "anthropic/claude-3-haiku".into(),
            provider: "amazon-bedrock".into(),
        }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Limits {
    #[schemars(extend("exclusiveMinimum" = 0, "maximum" = 8))]
    pub cpu: f64,
    #[schemars(range(min = 64, max = 8192))]
    pub memory_mb: u32,
    #[schemars(range(min = 1, max = 256))]
    pub pids: u32,
    #[schemars(extend("exclusiveMinimum" = 0, "maximum" = 1800))]
    pub timeout_s: f64,
    /// Must be below `memory_mb`, which it counts against.
    #[schemars(range(min = 16, max = 8192))]
    pub storage_mb: u32,
}

impl Limits {
    fn validate(&self) -> Result<(), Rejection> {
        let Self { cpu, memory_mb, pids, timeout_s, storage_mb } = *self;
        require(cpu > 0.0 && cpu <= 8.0, "limits.cpu", cpu, "above 0 and at most 8")?;
        require((64..=8192).contains(&memory_mb), "limits.memory_mb", memory_mb, "from 64 to 8192")?;
        require((1..=256).contains(&pids), "limits.pids", pids, "from 1 to 256")?;
        require(timeout_s > 0.0 && timeout_s <= 1800.0, "limits.timeout_s", timeout_s, "above 0 and at most 1800")?;
        let wanted = format_args!("at least 16 and below memory_mb ({memory_mb})");
        require((16..memory_mb).contains(&storage_mb), "limits.storage_mb", storage_mb, wanted)
    }

    pub fn timeout(&self) -> Duration {
        Duration::from_secs_f64(self.timeout_s)
    }

    pub fn scratch_mb(&self) -> u32 {
        self.storage_mb / 2
    }

    pub fn submission_mb(&self) -> u32 {
        self.storage_mb - self.scratch_mb()
    }
}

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

    fn validate(&self, cell: &CellId, package_digest: &Ref) -> Result<(), Rejection> {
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
