//! What the bridge and the guest say to each other on the attach stream: a length, then postcard.

#[macro_use]
mod question;

mod codec;
pub mod cut;
mod files;
mod grading;
mod messages;
mod places;
mod processes;
mod system;
mod time;
mod tree;

pub use codec::{Decoder, encode};
pub use cut::Excerpt;
pub use files::*;
pub use grading::*;
pub use messages::*;
pub use places::*;
pub use processes::*;
pub use question::Question;
pub use system::*;
pub use time::*;
pub use tree::*;
