//! The variables that the sandbox's programs start with.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use pier_bridge::frames::{Prepare, SHIMS, TOOLS};

use crate::users::User;

pub type Map = BTreeMap<OsString, OsString>;

#[derive(Default)]
pub struct Variables {
    /// The image's, and the bridge's on top.
    base: Map,
    /// Until the agent has ended.
    pub agent: Vec<(String, String)>,
    /// The `HOME` that the engine gave root, unless the image or the request chose one.
    roots_home: Option<OsString>,
    has_shims: bool,
    has_tools: bool,
    pub shell: Option<PathBuf>,
}

impl Variables {
    pub fn new(prepare: &Prepare, roots_home: &str) -> Self {
        let mut base = Map::new();
        extend(&mut base, &prepare.default_env);
        base.extend(std::env::vars_os());
        // Looked up first, so that neither the request's PATH nor the agent's files can replace them.
        let find = |name| find_program(name, &base, Path::new("/"));
        let shell = ["bash", "/bin/bash", "sh", "/bin/sh"].into_iter().find_map(find);
        let git = find("git").filter(|_| prepare.wants_git_shim);
        // Without it, bash starts by looking for its uid in the user database.
        base.extend(shell.clone().map(|shell| ("SHELL".into(), shell.into())));
        let has_shims = git.is_some();
        if let Some(git) = git {
            base.insert("PIER_GIT".into(), git.into());
            base.insert("PIER_WORKING_COPY".into(), prepare.places.working_copy.as_str().into());
            base.insert("PIER_ORIGINAL".into(), prepare.places.package.as_str().into());
        }
        extend(&mut base, &prepare.env);
        let roots_home = base.get(OsStr::new("HOME")).filter(|home| *home == roots_home).cloned();
        Self { base, agent: Vec::new(), roots_home, has_shims, has_tools: prepare.has_tools, shell }
    }

    pub fn for_program(&self, user: Option<&User>, own: &[(String, String)]) -> Map {
        let mut variables = self.base.clone();
        if let Some(user) = user.filter(|_| self.roots_home.is_some()) {
            variables.insert("HOME".into(), user.home.as_str().into());
        }
        extend(&mut variables, &self.agent);
        extend(&mut variables, own);
        let path = variables.entry("PATH".into()).or_default();
        if self.has_shims {
            *path = [OsStr::new(SHIMS), path].join(OsStr::new(":"));
        }
        let tools = format!(":{TOOLS}:{TOOLS}/bin");
        if self.has_tools && !path.as_encoded_bytes().ends_with(tools.as_bytes()) {
            path.push(tools);
        }
        variables
    }
}

fn extend(variables: &mut Map, more: &[(String, String)]) {
    variables.extend(more.iter().map(|(name, value)| (name.into(), value.into())));
}

pub fn find_program(name: &str, variables: &Map, directory: &Path) -> Option<PathBuf> {
    let runs = |path: &PathBuf| path.is_file() && rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok();
    if name.contains('/') {
        return Some(directory.join(name)).filter(runs);
    }
    let candidates = std::env::split_paths(variables.get(OsStr::new("PATH"))?);
    candidates.map(|candidate| directory.join(candidate).join(name)).find(runs)
}
