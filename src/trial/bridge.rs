//! What all the trials of a process share.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};

use super::pulls::PullQueue;
use super::slots::Slots;
use crate::contract::Ref;
use crate::evidence::Store;
use crate::model::{self, Models};
use crate::sandbox::{LazyEngine, Pins, Tools};

pub struct Settings {
    pub models: model::ModelSettings,
    pub image: Option<String>,
    pub pull: bool,
    pub tools: Option<PathBuf>,
    pub jobs: usize,
    /// How many times the engine's memory all trials together may declare.
    pub overcommit: f64,
    pub output_dir: Option<PathBuf>,
}

pub struct Bridge {
    pub models: Models,
    pub slots: Slots,
    pub store: Option<Arc<Store>>,
    /// Whether a trial can wait for a sandbox while those of later lines run.
    pub reorders: bool,
    pub(super) engine: LazyEngine,
    pub(super) pulls: Arc<PullQueue>,
    /// For requests that name none.
    pub(super) image: Option<String>,
    pub(super) tools_digest: Option<Ref>,
}

impl Bridge {
    /// It blocks, so it comes before any trial.
    pub fn new(settings: Settings) -> Result<Arc<Self>> {
        let pack = |path: PathBuf| Tools::pack(&path).with_context(|| format!("--tools {}", path.display()));
        let tools = settings.tools.map(pack).transpose()?;
        let open = |path: PathBuf| Store::open(&path).with_context(|| format!("--output-dir {}", path.display()));
        let store = settings.output_dir.clone().map(open).transpose()?;
        let pins = settings.pull.then(|| Pins::open(settings.output_dir.as_deref()));
        let pins = pins.transpose().context("the list of images in --output-dir")?;
        Ok(Arc::new(Self {
            models: Models::new(settings.models, store.as_deref())?,
            slots: Slots::new(settings.jobs, settings.overcommit),
            store,
            tools_digest: tools.as_ref().map(|tools| tools.digest.clone()),
            reorders: settings.pull || settings.overcommit > 1.0,
            engine: LazyEngine::new(tools, pins.map(Arc::new)),
            pulls: PullQueue::new(settings.jobs),
            image: settings.image,
        }))
    }

    /// For the status line. `None` while nothing is being pulled.
    pub fn pull_status(&self) -> Option<String> {
        self.engine.connected()?.pull_status()
    }

    pub async fn close(&self, patience: Duration) {
        if let Some(store) = &self.store {
            store.summarize().await;
        }
        self.engine.close(patience).await;
    }
}
