//! The ways in which a sandbox can fail to answer, and end.

use crate::contract::CandidateCause::MemoryLimit;
use crate::contract::{Fault, OurFailure, Stop};

/// From a sandbox that still answers. The error says why its files or programs do not allow what was asked.
pub type OrRefusal<T> = Result<T, String>;

/// Why a sandbox no longer answers.
#[derive(Clone, Debug, PartialEq)]
pub enum Loss {
    NeverStarted(String),
    OutOfMemory,
    Broken(String),
}

impl Loss {
    /// For a loss before any agent has run.
    pub fn into_start_failure(self) -> OurFailure {
        OurFailure::ContainerStart(match self {
            Self::NeverStarted(why) | Self::Broken(why) => why,
            Self::OutOfMemory => "the working copy does not fit into limits.memory_mb".into(),
        })
    }
}

impl From<Loss> for Stop {
    fn from(loss: Loss) -> Self {
        match loss {
            Loss::NeverStarted(why) => OurFailure::ContainerStart(why).into(),
            Loss::OutOfMemory => MemoryLimit.because("the sandbox ran out of limits.memory_mb and the kernel ended it"),
            Loss::Broken(why) => Fault::SandboxFailure.because(why),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Removal {
    /// The engine has said that nothing is left, or nothing was made.
    Confirmed,
    /// The tries go on in the background.
    Unconfirmed(String),
    /// A cancel did not wait for it.
    NotAwaited,
}

impl Removal {
    /// Of two things that both have to go.
    pub fn and(self, other: Self) -> Self {
        if self == Self::Confirmed { other } else { self }
    }
}
