//! The sealed package: all that a trial can see.

use std::collections::BTreeMap;
use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use serde::de::value::MapAccessDeserializer;
use serde::de::{Error, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::RejectionCause::{InvalidPackage, PackageDigestMismatch, PackageTooLarge};
use super::strict::UniqueMap;
use super::{Ref, Rejection, SafePath, package_digest};

pub const INSTRUCTION: &str = "instruction.md";
pub const CONTRACT: &str = "submission/CONTRACT.md";
pub const MAX_FILES: usize = 100_000;
/// Names under which graders keep what a model must not see.
pub const WITHHELD_SEGMENTS: [&str; 3] = ["hidden_tests", "hidden-tests", "reference_solutions"];

/// Files in byte order of path.
pub type Tree = BTreeMap<SafePath, Bytes>;

pub type WirePackage = UniqueMap<Content, { MAX_FILES + 1 }>;

pub struct Package {
    pub digest: Ref,
    pub instruction: String,
    pub contract: Option<String>,
    /// What was under `workspace/`, without that prefix.
    pub repository: Tree,
}

/// Modes are not sealed, so content decides.
pub fn is_executable(content: &[u8]) -> bool {
    content.starts_with(b"#!")
}

/// A tmpfs stores whole pages.
pub fn bytes_on_tmpfs(files: impl Iterator<Item = impl AsRef<[u8]>>) -> u64 {
    files.map(|content| content.as_ref().len().next_multiple_of(4096) as u64).sum()
}

/// The content as text, unless it is binary.
pub fn as_text(content: &[u8]) -> Option<&str> {
    str::from_utf8(content).ok().filter(|_| memchr::memchr(0, content).is_none())
}

impl Package {
    pub(super) fn unseal(wire: WirePackage, claimed: &Ref, bound: bool) -> Result<Self, Rejection> {
        if wire.0.len() > MAX_FILES {
            return Err(PackageTooLarge.because(format!("package: has more than {MAX_FILES} files")));
        }
        let mut files = Vec::with_capacity(wire.0.len());
        for (name, content) in wire.0 {
            let path = SafePath::new(&name).map_err(|why| invalid(&name, why))?;
            if path.split('/').any(|segment| WITHHELD_SEGMENTS.contains(&segment)) {
                return Err(invalid(&name, format!("has a segment of {WITHHELD_SEGMENTS:?}, which no model may see")));
            }
            files.push((path, content.into_bytes(bound).map_err(|why| invalid(&name, why))?));
        }
        let digest = package_digest(files.iter().map(|(path, content)| (&**path, &content[..])));
        let package = Self::sort_out(files, digest)?;
        package.check_layout()?;
        if package.digest != *claimed {
            let detail = format!("package_digest: is {claimed}, but the digest of `package` is {}", package.digest);
            return Err(PackageDigestMismatch.because(detail));
        }
        Ok(package)
    }

    fn sort_out(files: Vec<(SafePath, Bytes)>, digest: Ref) -> Result<Self, Rejection> {
        let mut package = Self { digest, instruction: String::new(), contract: None, repository: Tree::new() };
        for (path, content) in files {
            let text = |content: Bytes| String::from_utf8(content.into()).map_err(|_| invalid(&path, "is not UTF-8"));
            match (&*path, path.strip_prefix("workspace/")) {
                (INSTRUCTION, _) => package.instruction = text(content)?,
                (CONTRACT, _) => package.contract = Some(text(content)?),
                (_, Some(inner)) => {
                    package.repository.insert(SafePath::new(inner).map_err(|why| invalid(&path, why))?, content);
                }
                _ => return Err(invalid(&path, format!("is not {INSTRUCTION}, {CONTRACT} or under workspace/"))),
            }
        }
        if package.instruction.trim().is_empty() {
            return Err(invalid(INSTRUCTION, "is missing or blank; it must hold the task"));
        }
        Ok(package)
    }

    /// Everything has to fit into one directory once `workspace/` is stripped.
    fn check_layout(&self) -> Result<(), Rejection> {
        let is_task_file = |path: &str| self.task_files().any(|(task_path, _)| task_path == path);
        for path in self.repository.keys() {
            let name = || format!("workspace/{path}");
            if is_task_file(path) || (&**path == "submission" && self.contract.is_some()) {
                return Err(invalid(&name(), "would meet a file of the task once `workspace/` is stripped; rename it"));
            }
            if let Some(file) = path.directories().find(|dir| self.repository.contains_key(*dir) || is_task_file(dir)) {
                return Err(invalid(&name(), format!("needs {file:?} to be a directory, but that is a file")));
            }
        }
        Ok(())
    }

    /// The files that are not part of the repository.
    pub fn task_files(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let contract = self.contract.as_deref().map(|text| (CONTRACT, text));
        [(INSTRUCTION, self.instruction.as_str())].into_iter().chain(contract)
    }

    pub fn has_directory(&self, directory: &str) -> bool {
        use std::ops::Bound::{Included, Unbounded};
        let prefix = format!("{directory}/");
        let mut after = self.repository.range::<str, _>((Included(prefix.as_str()), Unbounded));
        after.next().is_some_and(|(path, _)| path.starts_with(&prefix))
    }

    /// What the working copy takes up.
    pub fn bytes_on_tmpfs(&self) -> u64 {
        bytes_on_tmpfs(self.repository.values())
    }
}

/// The files of a verifier or a solution.
pub(super) fn unseal_files(field: &str, wire: WirePackage) -> Result<Tree, Rejection> {
    if wire.0.len() > MAX_FILES {
        return Err(PackageTooLarge.because(format!("{field}: has more than {MAX_FILES} files")));
    }
    let mut files = Tree::new();
    for (name, content) in wire.0 {
        let invalid = |why: &str| InvalidPackage.because(format!("{field}: the path {name:?} {why}"));
        let path = SafePath::new(&name).map_err(invalid)?;
        files.insert(path, content.into_bytes(false).map_err(|why| invalid(&why))?);
    }
    Ok(files)
}

fn invalid(path: &str, why: impl fmt::Display) -> Rejection {
    InvalidPackage.because(format!("package: the path {path:?} {why}"))
}

pub enum Content {
    Text(String),
    Base64(String),
}

impl Content {
    fn into_bytes(self, bound: bool) -> Result<Bytes, String> {
        match self {
            Self::Text(text) => Ok(text.into()),
            Self::Base64(_) if bound => Err("is base64, which only a request without `exchange` may use".into()),
            Self::Base64(text) => {
                BASE64_STANDARD.decode(text).map(Bytes::from).map_err(|error| format!("has invalid base64: {error}"))
            }
        }
    }
}

#[derive(Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
struct Base64 {
    base64: String,
}

impl<'de> Deserialize<'de> for Content {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct TextOrBase64;
        impl<'de> Visitor<'de> for TextOrBase64 {
            type Value = Content;
            fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.write_str(r#"a string or {"base64": "..."}"#)
            }
            fn visit_str<E: Error>(self, text: &str) -> Result<Content, E> {
                Ok(Content::Text(text.to_owned()))
            }
            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Content, A::Error> {
                Ok(Content::Base64(Base64::deserialize(MapAccessDeserializer::new(map))?.base64))
            }
        }
        deserializer.deserialize_any(TextOrBase64)
    }
}

impl schemars::JsonSchema for Content {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Content".into()
    }

    fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({"anyOf": [{"type": "string"}, Base64::json_schema(generator)]})
    }
}
