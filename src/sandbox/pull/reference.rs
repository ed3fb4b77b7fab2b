//! An image's name, spelled out as Docker reads it.

use std::fmt;

const HUB: &str = "docker.io";
/// What `docker login` files Docker Hub's credentials under.
const HUB_LOGIN: &str = "https://index.docker.io/v1/";

#[derive(Clone, PartialEq)]
pub struct Reference {
    registry: String,
    path: String,
    /// A tag or a digest. Without one, the engine would pull every tag.
    pub version: String,
}

impl Reference {
    /// What is not a name at all is left for the engine to refuse.
    pub fn parse(name: &str) -> Self {
        let (registry, rest) = match name.split_once('/') {
            Some(("index.docker.io", rest)) => (HUB, rest),
            Some((first, rest)) if is_host(first) => (first, rest),
            _ => (HUB, name),
        };
        let (tagged, digest) = rest.split_once('@').unwrap_or((rest, ""));
        let (path, tag) = tagged.split_once(':').unwrap_or((tagged, ""));
        let version = [digest, tag].into_iter().find(|version| !version.is_empty()).unwrap_or("latest");
        let library = if registry == HUB && !path.contains('/') { "library/" } else { "" };
        Self { registry: registry.into(), path: format!("{library}{path}"), version: version.into() }
    }

    pub fn repository(&self) -> String {
        format!("{}/{}", self.registry, self.path)
    }

    pub fn login_server(&self) -> &str {
        if self.registry == HUB { HUB_LOGIN } else { &self.registry }
    }
}

/// Whether `name` is an image's id, which no registry can look up.
pub fn is_id(name: &str) -> bool {
    name.starts_with("sha256:") || (name.len() >= 12 && name.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

fn is_host(text: &str) -> bool {
    text == "localhost" || text.contains(['.', ':']) || text.bytes().any(|byte| byte.is_ascii_uppercase())
}

impl fmt::Display for Reference {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let separator = if self.version.contains(':') { '@' } else { ':' };
        write!(formatter, "{}{separator}{}", self.repository(), self.version)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_name_has_one_spelling_and_one_login() {
        let table = [
            ("python", "docker.io/library/python:latest", HUB_LOGIN),
            ("python:", "docker.io/library/python:latest", HUB_LOGIN),
            ("python:3.13", "docker.io/library/python:3.13", HUB_LOGIN),
            ("index.docker.io/python:3.13", "docker.io/library/python:3.13", HUB_LOGIN),
            ("swebench/sweb.eval.x86_64.a", "docker.io/swebench/sweb.eval.x86_64.a:latest", HUB_LOGIN),
            ("localhost/a", "localhost/a:latest", "localhost"),
            ("host:5000/a/b", "host:5000/a/b:latest", "host:5000"),
            ("example.org/a:1@sha256:00", "example.org/a@sha256:00", "example.org"),
        ];
        for (name, spelled_out, login) in table {
            let reference = Reference::parse(name);
            assert_eq!((&*reference.to_string(), reference.login_server()), (spelled_out, login));
        }
    }
}
