//! What all the trials of a process share.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};

use super::slots::Slots;
use crate::contract::Ref;
use crate::evidence::Store;
use crate::model::{self, Models};
use crate::sandbox::{LazyEngine, Tools};

pub struct Settings {
    pub models: model::Settings,
    pub image: Option<String>,
    pub tools: Option<PathBuf>,
    pub jobs: usize,
    pub output_dir: Option<PathBuf>,
}

pub struct Bridge {
    pub models: Models,
    pub slots: Slots,
    pub store: Option<Arc<Store>>,
    pub(super) engine: LazyEngine,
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
        let store = settings.output_dir.map(open).transpose()?;
        Ok(Arc::new(Self {
            models: Models::new(settings.models, store.as_deref())?,
            slots: Slots::new(settings.jobs),
            store,
            tools_digest: tools.as_ref().map(|tools| tools.digest.clone()),
            engine: LazyEngine::new(tools),
            image: settings.image,
        }))
    }

    pub async fn close(&self, patience: Duration) {
        if let Some(store) = &self.store {
            store.summarize().await;
        }
        self.engine.close(patience).await;
    }
}
