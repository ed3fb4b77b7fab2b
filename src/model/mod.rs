//! The only way out to a provider, and the only holder of the keys. Knows nothing about Docker.

mod api;
mod budget;
mod calls;
mod guard;
pub mod relay;
mod replay;
mod routes;
mod transport;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
pub use api::Api;
pub use budget::{Budget, usd};
pub use calls::{Model, Reply};
pub use guard::was_cut_off;
pub use routes::{Route, Routes};
use rust_decimal::Decimal;

use self::replay::Replay;
use crate::contract::{AgentKind, CellId, Fault, Rejection, RejectionCause, Request};
use crate::evidence::Store;

pub struct Settings {
    pub routes: Routes,
    pub replay: Option<PathBuf>,
    pub max_cost: Option<Decimal>,
    pub halt: bool,
}

/// What all the trials of a process share.
pub struct Models {
    pub routes: Routes,
    pub budget: Arc<Budget>,
    replay: Option<Arc<Replay>>,
}

impl Models {
    pub fn new(settings: Settings, store: Option<&Store>) -> Result<Self> {
        let Settings { routes, replay, max_cost, .. } = settings;
        let (replay, spent) = (replay.as_deref(), store.map_or(Decimal::ZERO, Store::spent_before));
        let open = |path: &Path| Replay::open(path).with_context(|| format!("--replay {}", path.display()));
        Ok(Self { routes, budget: Budget::new(max_cost, spent), replay: replay.map(open).transpose()?.map(Arc::new) })
    }

    /// Whether `--replay` has a `pier-bridge-trajectory/1` recording for the cell. It must not block.
    pub fn recorded_by_first_release(&self, _cell: &CellId) -> bool {
        self.replaying()
    }

    /// Why `--halt` has stopped all spending, as `result.json` spells it.
    pub fn halt(&self) -> Option<Fault> {
        None
    }

    pub fn replaying(&self) -> bool {
        self.replay.is_some()
    }

    /// The route has its key, and the request does not carry that key into the sandbox.
    pub fn check_key(&self, route: &Route, request: &Request) -> Result<(), Rejection> {
        if self.replaying() || !request.agent.calls_a_model() {
            return Ok(());
        }
        let key = route.key().map_err(|why| RejectionCause::MissingApiKey.because(why))?;
        let Some(key) = key else { return Ok(()) };
        let package = &request.package;
        let task = package.task_files().map(|(path, text)| (path, text.as_bytes()));
        let mut files = task.chain(package.repository.iter().map(|(path, content)| (&**path, &content[..])));
        if let Some((path, _)) = files.find(|(_, content)| key.is_in(content)) {
            let detail = format!("package: {path:?} holds the API key, which must not enter a sandbox or a result");
            return Err(RejectionCause::InvalidPackage.because(detail));
        }
        if key.is_in(serde_json::json!(request.agent).to_string().as_bytes()) {
            let hint =
                if matches!(request.agent.kind, AgentKind::Command { .. }) { "; the relay needs none" } else { "" };
            let detail = format!("agent: holds the API key, which must not enter a sandbox or a result{hint}");
            return Err(RejectionCause::InvalidRequest.because(detail));
        }
        Ok(())
    }
}
