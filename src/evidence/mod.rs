//! What a trial leaves behind: the patch, the trajectory, the artifacts and the output directory.
//! Knows nothing about Docker or HTTP.

mod artifacts;
mod atif;
mod bundle;
mod call;
mod cut;
mod facts;
mod ledger;
mod lines;
mod store;
mod trajectory;
mod viewer;

pub use artifacts::{Report, assemble};
pub use bundle::Files;
pub use call::*;
pub use facts::*;
pub use ledger::*;
pub use store::*;
pub use trajectory::*;
