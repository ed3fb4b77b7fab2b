//! What all the trials of a process share: the routes, the run's money and the recording.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rust_decimal::Decimal;
use serde_json::json;
use tokio::sync::OnceCell;

use super::account::{Funds, Refusal};
use super::circuit::Circuit;
use super::key::Key;
use super::replay::Replay;
use super::route::Route;
use super::routes::Routes;
use super::transport::HttpClient;
use crate::contract::RejectionCause::{InvalidPackage, InvalidRequest, MissingApiKey};
use crate::contract::{AgentKind, CellId, Fault, Rejection, Request};
use crate::evidence::{Spend, Store};

pub struct ModelSettings {
    pub routes: Routes,
    pub replay: Option<PathBuf>,
    pub max_cost: Option<Decimal>,
    pub halt: bool,
}

pub struct Models {
    pub routes: Routes,
    pub(super) funds: Arc<Funds>,
    pub(super) replay: Option<Arc<Replay>>,
    providers: Mutex<Vec<Arc<Provider>>>,
}

/// A route in use.
pub struct Provider {
    route: Arc<Route>,
    client: OnceCell<HttpClient>,
    pub circuit: Circuit,
}

impl Provider {
    pub async fn client(&self) -> Result<&HttpClient> {
        let connect = || async {
            let route = self.route.clone();
            tokio::task::spawn_blocking(move || HttpClient::new(&route)).await?
        };
        self.client.get_or_try_init(connect).await
    }
}

impl Models {
    pub fn new(settings: ModelSettings, store: Option<&Store>) -> Result<Self> {
        let open = |path: PathBuf| Replay::open(&path).with_context(|| format!("--replay {}", path.display()));
        let spent = store.map(|store| store.ledger().spend()).unwrap_or_default();
        let funds = Arc::new(Funds::new(settings.max_cost, spent, settings.halt));
        Ok(Self {
            routes: settings.routes,
            funds,
            replay: settings.replay.map(open).transpose()?.map(Arc::new),
            providers: Mutex::default(),
        })
    }

    /// Of the whole run, earlier runs in the output directory included.
    pub fn spend(&self) -> Spend {
        self.funds.budget.spend()
    }

    /// Why `--halt` has stopped all spending.
    pub fn halt(&self) -> Option<Fault> {
        self.funds.halt().map(|refusal| refusal.fault)
    }

    /// Why a trial's first call is sure not to be sent. Without its size, only a closed route tells.
    pub fn refusal_of_first_call(
        &self,
        route: &Arc<Route>,
        request: &Request,
        request_bytes: Option<usize>,
    ) -> Option<Refusal> {
        // A bound trial can end by its own cap first, which is scored.
        if self.replaying() || !request.rules.forgives {
            return None;
        }
        if let Some(why) = self.provider(route).circuit.why_closed() {
            return Some(Refusal { fault: Fault::RouteClosed, why: why.into() });
        }
        let worst_case = route.worst_case(request_bytes?, request.agent.calls.max_output_tokens);
        self.funds.early_refusal(worst_case)
    }

    pub fn replaying(&self) -> bool {
        self.replay.is_some()
    }

    /// Whether `--replay` has a `pier-bridge-trajectory/1` recording for the cell.
    pub fn recorded_by_first_release(&self, cell: &CellId) -> bool {
        self.replay.as_ref().is_some_and(|replay| replay.is_of_first_release(cell))
    }

    /// The route has its key, and the request does not carry that key into the sandbox.
    pub fn check_key(&self, route: &Route, request: &Request) -> Result<(), Rejection> {
        if self.replaying() || !request.agent.calls_a_model() {
            return Ok(());
        }
        match route.key().map_err(|why| MissingApiKey.because(why.to_string()))? {
            Some(key) => check_key_stays_out(&key, request),
            None => Ok(()),
        }
    }

    pub(super) fn provider(&self, route: &Arc<Route>) -> Arc<Provider> {
        let mut providers = self.providers.lock();
        if let Some(provider) = providers.iter().find(|provider| Arc::ptr_eq(&provider.route, route)) {
            return provider.clone();
        }
        let provider =
            Arc::new(Provider { route: route.clone(), client: OnceCell::new(), circuit: Circuit::default() });
        providers.push(provider.clone());
        provider
    }
}

fn check_key_stays_out(key: &Key, request: &Request) -> Result<(), Rejection> {
    const WHY: &str = "holds the API key, which must not enter a sandbox or a result";
    let Request { package, verifier, solution, environment, agent, .. } = request;
    if let Some((path, _)) = package.task_files().find(|(_, text)| key.is_in(text.as_bytes())) {
        return Err(InvalidPackage.because(format!("package: {path:?} {WHY}")));
    }
    let mut trees = vec![("package", &*package.repository), ("solution", solution)];
    let mut settings = vec![("agent", json!(agent)), ("environment", json!(environment))];
    if let Some(verifier) = verifier {
        trees.push(("verifier.files", &verifier.files));
        settings.push(("verifier", json!([verifier.user, verifier.env, verifier.collect, verifier.separate])));
    }
    for (field, tree) in trees {
        if let Some((path, _)) = tree.iter().find(|(_, entry)| key.is_in(&entry.content)) {
            return Err(InvalidPackage.because(format!("{field}: {:?} {WHY}", &**path)));
        }
    }
    for (field, setting) in settings {
        if key.is_in(setting.to_string().as_bytes()) {
            let hint = if matches!(agent.kind, AgentKind::Command { .. }) { "; the relay needs none" } else { "" };
            return Err(InvalidRequest.because(format!("{field}: {WHY}{hint}")));
        }
    }
    Ok(())
}
