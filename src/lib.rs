//! The bridge's parts, for its two binaries and its tests. Callers use the wire, not this crate.
//! `docs/architecture.md` is the map.

#[path = "guest/frames/mod.rs"]
pub mod frames;

#[cfg(feature = "host")]
mod agent;
#[cfg(feature = "host")]
mod chat;
#[cfg(feature = "host")]
mod clock;
#[cfg(feature = "host")]
pub mod commands;
#[cfg(feature = "host")]
pub mod contract;
#[cfg(feature = "host")]
mod evidence;
#[cfg(feature = "host")]
mod model;
#[cfg(feature = "host")]
mod off_thread;
#[cfg(feature = "host")]
mod sandbox;
#[cfg(feature = "host")]
mod serve;
#[cfg(feature = "host")]
mod tree;
#[cfg(feature = "host")]
mod trial;
