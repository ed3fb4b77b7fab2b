//! One run of a command agent, which has a log directory of its own.

use crate::frames::LOGS;

/// The directory's name.
pub struct Session(pub String);

impl Session {
    pub fn now() -> Self {
        let time = jiff::Timestamp::now().strftime("%Y-%m-%d_%H-%M-%S");
        Self(format!("{time}-{:06x}", fastrand::u32(..1 << 24)))
    }

    /// For replayed results, which hold no clock reading or random name.
    pub fn fixed() -> Self {
        Self("1970-01-01_00-00-00-000000".into())
    }

    pub(super) fn directory(&self) -> String {
        format!("{LOGS}/exec/{}", self.0)
    }
}
