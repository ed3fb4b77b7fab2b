//! A cell's name, and the trial name that follows from it.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// `<subject>:<arm>:w<repeat>`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(extend("pattern" = "^[A-Za-z0-9][A-Za-z0-9_.-]*:[A-Za-z0-9][A-Za-z0-9_.-]*:w[0-9]+$"))]
pub struct CellId(String);

impl CellId {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Subject, arm and the repeat's digits.
    pub fn parts(&self) -> (&str, &str, &str) {
        split(&self.0).expect("checked when it was made")
    }

    pub fn trial_name(&self) -> String {
        self.0.replace('-', "--").replace(':', "-")
    }
}

fn split(text: &str) -> Option<(&str, &str, &str)> {
    let is_name = |name: &str| {
        name.starts_with(|first: char| first.is_ascii_alphanumeric())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
    };
    let (subject, rest) = text.split_once(':')?;
    let (arm, repeat) = rest.split_once(":w")?;
    let is_number = !repeat.is_empty() && repeat.bytes().all(|byte| byte.is_ascii_digit());
    (is_name(subject) && is_name(arm) && is_number).then_some((subject, arm, repeat))
}

impl TryFrom<String> for CellId {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match split(&text) {
            Some(_) => Ok(Self(text)),
            None => Err(format!(
                "{text:?} is not <subject>:<arm>:w<repeat>, such as \"task:base:w0\", \
                 where subject and arm match [A-Za-z0-9][A-Za-z0-9_.-]*"
            )),
        }
    }
}

impl fmt::Display for CellId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}
