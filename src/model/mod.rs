//! The only way out to a provider, and the only holder of the keys. Knows nothing about Docker.
//!
//! An agent's call becomes an `outgoing` request through `prompt` or the `relay`. `calls` takes it through the trial's
//! `account`, the `transport` and the `guard`, which reads the `response` and its `errors`.

mod account;
mod api;
mod budget;
mod calls;
mod circuit;
mod convert;
mod errors;
mod estimate;
mod guard;
mod key;
mod kind;
mod known_keys;
mod mend;
mod models;
mod money;
mod outgoing;
mod price;
mod prompt;
mod recording;
pub mod relay;
mod replay;
mod resend;
mod response;
mod route;
mod routes;
mod transport;

pub use account::Refusal;
pub use calls::{Model, Turn};
pub use models::{ModelSettings, Models};
pub use prompt::{Encoded, Prompt};
pub use route::Route;
pub use routes::Routes;
