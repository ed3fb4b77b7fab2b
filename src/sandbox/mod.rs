//! A trial's containers, from creation to confirmed removal. The only user of bollard. Knows nothing about models.
//!
//! `handle` is what a trial holds. Behind it, `lifecycle` owns a `container` that is made to a `plan`, and `link`
//! talks to the guest in it. `engine` has what all trials share, and `pull` brings images that it lacks.

mod alarm;
mod archive;
mod client;
mod container;
mod contents;
mod daemon;
mod engine;
mod handle;
mod image;
mod janitor;
mod lifecycle;
mod link;
mod logs;
mod loss;
mod observed;
mod plan;
mod pull;
mod spec;
mod sweep;
mod tools;
mod tunnel;
mod uploads;
mod volumes;

pub use alarm::MemoryAlarm;
pub use engine::{Engine, LazyEngine};
pub use handle::{Permits, Sandbox};
pub use image::Image;
pub use janitor::janitor;
pub use logs::{Logs, excerpt_to_bytes};
pub use loss::{Loss, Removal};
pub use plan::Plan;
pub use pull::{Loan, Located, Pins};
pub use sweep::JANITOR_COMMAND;
pub use tools::Tools;
pub use uploads::QueuedPackage;
