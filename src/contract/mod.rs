//! The wire: what a request may say and what a result says. Pure: no runtime, no Docker, no HTTP.

mod agent;
mod cell;
mod digest;
mod environment;
mod exchange;
mod identity;
mod limits;
mod line;
mod package;
mod path;
mod rejection;
mod request;
mod result;
mod rules;
mod stop;
mod strict;
mod verifier;

pub use agent::*;
pub use cell::*;
pub use digest::*;
pub use environment::*;
pub use exchange::*;
pub use identity::*;
pub use limits::*;
pub use line::*;
pub use package::*;
pub use path::*;
pub use rejection::*;
pub use request::*;
pub use result::*;
pub use rules::*;
pub use stop::*;
pub use verifier::*;
