//! What a trial runs on, and where that is to be had.

use std::sync::Arc;

use crate::contract::OurFailure;
use crate::sandbox::{Engine, Image, Located};

pub struct Runtime {
    pub engine: Arc<Engine>,
    pub image: Arc<Image>,
    /// Only for a separate verifier that names one.
    pub verifier_image: Option<Arc<Image>>,
}

/// A `Runtime` whose images may still have to be pulled.
#[derive(Clone)]
pub struct Whereabouts {
    pub engine: Arc<Engine>,
    pub image: Located,
    pub verifier_image: Option<Located>,
}

impl Whereabouts {
    pub fn to_borrow(&self) -> Vec<String> {
        let mut names = Vec::new();
        for located in std::iter::once(&self.image).chain(&self.verifier_image) {
            if let Located::ToBorrow(name) = located {
                names.push(name.clone());
            }
        }
        names
    }

    /// As far as it is known without a pull.
    pub fn known_runtime(&self) -> Result<Runtime, OurFailure> {
        self.runtime(|name| self.engine.outline(name))
    }

    pub fn runtime(&self, borrowed: impl Fn(&str) -> Option<Arc<Image>>) -> Result<Runtime, OurFailure> {
        let image = |located: &Located| match located {
            Located::Present(image) => Ok(image.clone()),
            Located::ToBorrow(name) => {
                borrowed(name).ok_or_else(|| OurFailure::ContainerStart(format!("{name} has not been pulled")))
            }
        };
        let verifier_image = self.verifier_image.as_ref().map(image).transpose()?;
        Ok(Runtime { engine: self.engine.clone(), image: image(&self.image)?, verifier_image })
    }
}
