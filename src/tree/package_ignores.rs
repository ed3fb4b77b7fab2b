//! What the strict rules leave out: Python's caches and, in the first release, what the package's `.gitignore` ignored.
//!
//! Its patterns are not read quite as git reads them. It stays as it is, so that old recordings end as they did.

use std::collections::BTreeMap;

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use super::directory::{CACHES, base_name};
use crate::contract::Tree;

/// By directory. The agent's edits to the files have no say.
#[derive(Default)]
pub struct PackageIgnores(BTreeMap<String, Gitignore>);

impl PackageIgnores {
    pub fn of(repository: &Tree) -> Self {
        let mut by_directory = BTreeMap::new();
        for (path, entry) in repository.iter().filter(|(path, _)| path.base_name() == ".gitignore") {
            let mut rules = GitignoreBuilder::new(".");
            for line in String::from_utf8_lossy(&entry.content).trim_start_matches('\u{feff}').lines() {
                // A pattern that cannot be read is passed over.
                let _ = rules.add_line(None, line);
            }
            if let (Some(directory), Ok(rules)) = (path.strip_suffix(".gitignore"), rules.build()) {
                by_directory.insert(directory.to_owned(), rules);
            }
        }
        Self(by_directory)
    }

    /// Judges the entry itself; what is under an ignored directory is for the caller to know.
    pub fn has(&self, path: &str, is_directory: bool) -> bool {
        if is_directory && CACHES.contains(&base_name(path.as_bytes())) {
            return true;
        }
        // The nearest file that has an opinion decides.
        let above = self.0.iter().filter(|(directory, _)| path.starts_with(*directory));
        let mut opinions = above.map(|(directory, rules)| rules.matched(&path[directory.len()..], is_directory));
        opinions.rfind(|opinion| !opinion.is_none()).is_some_and(|opinion| opinion.is_ignore())
    }
}
