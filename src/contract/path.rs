//! Relative paths that are safe to write to a disk, a tar and a patch.

use std::borrow::Borrow;
use std::fmt;
use std::ops::Deref;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A relative path with no backslash, control character, `.`, `..` or spelling of `.git`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct SafePath(String);

impl SafePath {
    /// The error completes the sentence "the path ...".
    pub fn new(path: impl Into<String>) -> Result<Self, &'static str> {
        let path = path.into();
        if path.len() > 4096 {
            return Err("is longer than 4,096 bytes");
        }
        if path.chars().any(|character| character == '\\' || character.is_control()) {
            return Err("has a backslash or a control character");
        }
        for segment in path.split('/') {
            match segment {
                "" | "." | ".." => return Err("has an empty, `.` or `..` segment"),
                _ if segment.len() > 255 => return Err("has a segment longer than 255 bytes"),
                _ if names_git_directory(segment) => return Err("has a segment that git takes for `.git`"),
                _ => {}
            }
        }
        Ok(Self(path))
    }

    pub fn from_bytes(path: &[u8]) -> Option<Self> {
        Self::new(str::from_utf8(path).ok()?).ok()
    }

    /// `a` and `a/b`, for `a/b/c`.
    pub fn directories(&self) -> impl Iterator<Item = &str> {
        self.match_indices('/').map(|(end, _)| &self.0[..end])
    }

    pub fn base_name(&self) -> &str {
        self.rsplit('/').next().unwrap_or_default()
    }
}

/// Git also refuses the spellings that NTFS resolves to `.git`.
pub fn names_git_directory(segment: &str) -> bool {
    let stem = segment.split(':').next().unwrap_or_default().trim_end_matches(['.', ' ']);
    stem.eq_ignore_ascii_case(".git") || stem.eq_ignore_ascii_case("git~1")
}

impl TryFrom<String> for SafePath {
    type Error = &'static str;

    fn try_from(path: String) -> Result<Self, Self::Error> {
        Self::new(path)
    }
}

impl Deref for SafePath {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl Borrow<str> for SafePath {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for SafePath {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_safe_path_stays_in_its_tree_and_out_of_git() {
        for path in ["a", "a b/é", "..a", ".gitignore", "a/.github/b"] {
            assert!(SafePath::new(path).is_ok(), "{path}");
        }
        let long_segment = "a".repeat(256);
        let long_path = "a/".repeat(2048) + "a";
        for path in ["", "/a", "a/", "a/../b", "a\\b", "a\n", "a/.GIT", ".git. :x", "git~1", &long_segment, &long_path]
        {
            assert!(SafePath::new(path).is_err(), "{path}");
        }
    }
}
