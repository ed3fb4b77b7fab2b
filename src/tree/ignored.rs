//! Which new files are left out of the final tree.

use std::collections::HashMap;

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use crate::contract::{AgentKind, Request, TreeRules};

const CACHES: [&str; 2] = ["__pycache__", ".pytest_cache"];

/// The package's own `.gitignore` files, by directory. The agent's edits to them have no say.
pub struct Ignored<'a>(HashMap<&'a str, Gitignore>);

impl<'a> Ignored<'a> {
    pub fn new(request: &'a Request) -> Self {
        let files = request.package.repository.iter().filter(|(path, _)| path.base_name() == ".gitignore");
        // The `completion` agent's one new file is its answer, whatever a pattern says of `output`.
        let apply =
            request.rules.tree != TreeRules::Strict && !matches!(request.agent.kind, AgentKind::Completion { .. });
        let rules = files.filter(|_| apply).filter_map(|(path, content)| {
            let mut rules = GitignoreBuilder::new(".");
            for line in String::from_utf8_lossy(content).trim_start_matches('\u{feff}').lines() {
                // Git passes over a pattern that it cannot read, too.
                let _ = rules.add_line(None, line);
            }
            Some((path.strip_suffix(".gitignore")?, rules.build().ok()?))
        });
        Self(rules.collect())
    }

    /// Judges the entry itself; what is under an ignored directory is for the caller to know.
    pub fn has(&self, path: &str, is_directory: bool) -> bool {
        if is_directory && path.rsplit('/').next().is_some_and(|name| CACHES.contains(&name)) {
            return true;
        }
        // The nearest file that has an opinion decides.
        let starts = path.rmatch_indices('/').map(|(slash, _)| slash + 1).chain([0]);
        let mut opinions =
            starts.filter_map(|start| Some(self.0.get(&path[..start])?.matched(&path[start..], is_directory)));
        opinions.find(|opinion| !opinion.is_none()).is_some_and(|opinion| opinion.is_ignore())
    }
}
