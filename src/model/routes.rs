//! The routes that the operator knows. A request can only name one of them.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;

use super::route::Route;
use crate::contract::{Refused, Rejection, RejectionCause, RouteName};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    route: Vec<Route>,
}

/// The operator's own come first.
pub struct Routes(Vec<Arc<Route>>);

impl Routes {
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let built_in = Self::parse(include_str!("routes.toml"))?;
        let Some(path) = path else { return Ok(built_in) };
        let read = || Self::parse(&std::fs::read_to_string(path)?);
        let Self(mut routes) = read().with_context(|| format!("--routes {}", path.display()))?;
        for route in built_in.0 {
            let is_replaced = routes.iter().any(|own| own.is(&route.name()));
            if !is_replaced {
                routes.push(route);
            }
        }
        Ok(Self(routes))
    }

    fn parse(text: &str) -> Result<Self> {
        // Only the message: the parser's own report quotes the line, which can hold a proxy's password.
        let File { route: routes } = toml::from_str(text).map_err(|error| {
            let line = error.span().map_or(1, |span| text[..span.start].matches('\n').count() + 1);
            anyhow!("line {line}: {}", error.message())
        })?;
        ensure!(!routes.is_empty(), "it has no [[route]] table");
        for (index, route) in routes.iter().enumerate() {
            route.validate().with_context(|| format!("route {} ({})", index + 1, route.model))?;
            let repeated = routes[..index].iter().any(|earlier| earlier.is(&route.name()));
            ensure!(!repeated, "route {} repeats the endpoint, model and provider of an earlier one", index + 1);
        }
        Ok(Self(routes.into_iter().map(Arc::new).collect()))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Route>> {
        self.0.iter()
    }

    /// A rejection quotes the request, which can hold a key by mistake.
    pub fn without_keys(&self, mut refused: Refused) -> Refused {
        for key in self.iter().filter_map(|route| route.key().ok().flatten()) {
            refused.cell_id = refused.cell_id.map(|cell_id| key.redact(cell_id));
            refused.rejection.detail = key.redact(refused.rejection.detail);
        }
        refused
    }

    pub fn find(&self, name: &RouteName) -> Result<Arc<Route>, Rejection> {
        self.iter().find(|route| route.is(name)).cloned().ok_or_else(|| {
            let RouteName { endpoint, model, provider } = name;
            RejectionCause::UnknownRoute.because(format!(
                "model_route: {model} via {provider} at {endpoint} is not known; add it with --routes, or use one of: {self}"
            ))
        })
    }
}

impl fmt::Display for Routes {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let describe = |route: &Arc<Route>| {
            let note = if route.is(&RouteName::default()) { " (retired)" } else { "" };
            format!("{} via {}{note}", route.model, route.provider)
        };
        let mut endpoints = Vec::new();
        for group in self.0.chunk_by(|one, next| one.endpoint == next.endpoint) {
            let routes: Vec<_> = group.iter().map(describe).collect();
            endpoints.push(format!("{} at {}", routes.join(", "), group[0].endpoint));
        }
        formatter.write_str(&endpoints.join("; "))
    }
}
