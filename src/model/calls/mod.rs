//! One trial's model calls: limited, reserved, sent or replayed, judged, booked and recorded.
//!
//! `caller` has the `Model` that an agent calls. The answer comes from a `replayed` recording, from an `earlier`
//! attempt's journal, or `live`. All three judge it with what is `shared`.

mod caller;
mod earlier;
mod live;
mod replayed;
mod shared;

pub use caller::{Model, Turn};
pub(super) use shared::{Answered, Reply};
