//! `TrialRequest` as it is written, and `Request` once it has been checked.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::agent::{Agent, AgentKind, AgentOptions};
use super::cell::CellId;
use super::digest::Ref;
use super::environment::Environment;
use super::exchange::Exchange;
use super::limits::Limits;
use super::package::{Package, Tree, WireEntry, WirePackage, unseal_files};
use super::rejection::RejectionCause::UnsupportedNetworkPolicy;
use super::rejection::{Rejection, require};
use super::rules::Rules;
use super::strict::{object, optional_object};
use super::verifier::{SeparateVerifier, Verifier, WireVerifier};
use crate::frames::{Places, WORKSPACE};

pub const SCHEMA_VERSION: &str = "assay-pier-trial/0.4.0";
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
    /// True exactly when there is a `verifier`.
    #[serde(default)]
    verify: bool,
    #[serde(default = "default_network_policy")]
    #[schemars(extend("enum" = NETWORK_POLICIES))]
    network_policy: String,
    egress_host: Option<String>,
    egress_port: Option<u16>,
    #[serde(default, deserialize_with = "optional_object")]
    exchange: Option<Exchange>,
    #[schemars(with = "BTreeMap<String, WireEntry>")]
    package: WirePackage,
    #[serde(default, deserialize_with = "object")]
    agent: AgentOptions,
    #[serde(default, deserialize_with = "optional_object")]
    environment: Option<Environment>,
    #[serde(default, deserialize_with = "optional_object")]
    verifier: Option<WireVerifier>,
    /// Only for the `oracle` agent. They become `/solution`, where `solve.sh` is run.
    #[schemars(with = "Option<BTreeMap<String, WireEntry>>")]
    solution: Option<WirePackage>,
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
    pub rules: Rules,
    pub package: Package,
    pub agent: Agent,
    pub environment: Environment,
    pub verifier: Option<Verifier>,
    /// Empty unless the agent is `oracle`.
    pub solution: Tree,
}

impl TrialRequest {
    pub(super) fn validate(self) -> Result<Request, Rejection> {
        require(self.schema_version == SCHEMA_VERSION, "schema_version", &self.schema_version, SCHEMA_VERSION)?;
        self.check_network()?;
        let rules = match &self.exchange {
            Some(exchange) => self.check_bound(exchange)?,
            None => self.check_unbound()?,
        };
        let request = Request {
            agent: self.agent.resolve()?,
            package: Package::unseal(self.package, &self.package_digest, self.exchange.is_some())?,
            verifier: self.verifier.map(WireVerifier::validate).transpose()?,
            solution: self.solution.map(|files| unseal_files("solution", files)).transpose()?.unwrap_or_default(),
            environment: self.environment.unwrap_or_default(),
            cell: self.cell_id,
            route: self.model_route,
            limits: self.limits,
            network_policy: self.network_policy,
            exchange: self.exchange,
            rules,
        };
        request.check_parts_agree()?;
        Ok(request)
    }

    fn check_network(&self) -> Result<(), Rejection> {
        let policy = self.network_policy.as_str();
        require(NETWORK_POLICIES.contains(&policy), "network_policy", policy, format!("one of {NETWORK_POLICIES:?}"))?;
        if policy == LAN_POLICY {
            let supported = &NETWORK_POLICIES[..2];
            let detail = format!("network_policy: the sandbox never has a network; use one of {supported:?}");
            return Err(UnsupportedNetworkPolicy.because(detail));
        }
        require(self.egress_host.is_none(), "egress_host", "set", "null under this network_policy")?;
        require(self.egress_port.is_none(), "egress_port", "set", "null under this network_policy")
    }

    fn check_bound(&self, exchange: &Exchange) -> Result<Rules, Rejection> {
        require(!self.verify, "verify", true, "false in a request with `exchange`, which Assay grades")?;
        let unbound_only = [
            ("environment", self.environment.is_some()),
            ("verifier", self.verifier.is_some()),
            ("solution", self.solution.is_some()),
        ];
        for (field, is_given) in unbound_only {
            require(!is_given, field, "set", "absent in a request with `exchange`")?;
        }
        self.limits.validate("limits", &Limits::MOST_BOUND, true)?;
        exchange.validate(&self.cell_id, &self.package_digest)?;
        Ok(Rules::BOUND)
    }

    fn check_unbound(&self) -> Result<Rules, Rejection> {
        let agrees = self.verify == self.verifier.is_some();
        require(agrees, "verify", self.verify, "true exactly when the request has a `verifier`")?;
        if let Some(environment) = &self.environment {
            environment.validate()?;
        }
        let in_place = self.environment.as_ref().is_some_and(Environment::in_place);
        self.limits.validate("limits", &Limits::MOST_UNBOUND, !in_place)?;
        Ok(Rules::UNBOUND)
    }
}

impl Request {
    fn check_parts_agree(&self) -> Result<(), Rejection> {
        let in_place = self.environment.in_place();
        let is_oracle = matches!(self.agent.kind, AgentKind::Oracle);
        if in_place {
            let has_no_files = self.package.repository.is_empty();
            require(has_no_files, "package", "a repository", "only the task, since environment.repository is image")?;
        }
        if self.verifier.is_some() || is_oracle {
            require(in_place, "environment.repository", "package", "image, for a verifier or the oracle")?;
        }
        if let AgentKind::Completion { .. } = self.agent.kind {
            let fits = !in_place && self.environment.workdir.is_none();
            require(fits, "agent.kind", "completion", "another, with environment.workdir or the image's repository")?;
        }
        if is_oracle {
            return require(self.solution.contains_key("solve.sh"), "solution", "without solve.sh", "the task's");
        }
        require(self.solution.is_empty(), "solution", "set", "absent unless the agent is oracle")
    }

    /// `none` for an agent that calls no model.
    pub fn model_name(&self) -> &str {
        if self.agent.calls_a_model() { &self.route.model } else { "none" }
    }

    pub fn separate_verifier(&self) -> Option<&SeparateVerifier> {
        self.verifier.as_ref()?.separate.as_ref()
    }

    /// The trial's limits and, if it has its own, the verifier's, each with the name of its field.
    pub fn all_limits(&self) -> impl Iterator<Item = (&'static str, &Limits)> {
        let verifiers = self.separate_verifier().and_then(|verifier| verifier.limits.as_ref());
        [("limits", &self.limits)].into_iter().chain(verifiers.map(|limits| ("verifier.separate.limits", limits)))
    }

    /// Admission has by now filled in the `workdir` of a repository in place.
    pub fn places(&self) -> Places {
        let in_assays_layout = self.rules.edits_workspace && matches!(self.agent.kind, AgentKind::Repository(_));
        let (usual_working_copy, scratch) =
            if in_assays_layout { (WORKSPACE, "/cache") } else { ("/submission/worktree", "/scratch") };
        let working_copy = self.environment.workdir.as_deref().unwrap_or(usual_working_copy);
        let in_place = self.environment.in_place();
        // An image can have a `/workspace` of its own, which the package must not hide.
        let workspace_is_taken = in_place || std::path::Path::new(working_copy).starts_with(WORKSPACE);
        let package = if workspace_is_taken { "/.package" } else { WORKSPACE };
        Places { working_copy: working_copy.into(), package: package.into(), scratch: scratch.into(), in_place }
    }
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
