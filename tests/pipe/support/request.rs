//! Builds request lines. The digests are worked out here again, from the contract's words.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::Tree;

pub const MODEL: &str = "anthropic/claude-haiku-5.5";

pub fn reference(bytes: impl AsRef<[u8]>) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
}

pub fn tree_digest(tree: &Tree) -> String {
    reference(
        tree.iter()
            .flat_map(|(path, content)| [path.as_bytes(), b"\x00100644\x00", content, b"\0"])
            .collect::<Vec<_>>()
            .concat(),
    )
}

#[derive(Clone)]
pub struct Request {
    fields: Value,
    package: Tree,
    bound_to: Option<String>,
    overrides: Vec<(String, Value)>,
}

impl Request {
    /// The task is the subject's name, which lets a mock tell the cells apart.
    pub fn new(subject: &str) -> Self {
        let fields = json!({
            "cell_id": format!("{subject}:a:w0"),
            "model_route": {"model": MODEL},
            "limits": {"cpu": 1, "memory_mb": 128, "pids": 64, "timeout_s": 120, "storage_mb": 32},
        });
        let package = [("instruction.md".into(), subject.into()), ("workspace/a.txt".into(), b"one\n".into())].into();
        Self { fields, package, bound_to: None, overrides: Vec::new() }
    }

    pub fn repository(subject: &str) -> Self {
        Self::new(subject).set("agent", json!({"kind": "repository"}))
    }

    pub fn command(subject: &str, script: &str) -> Self {
        Self::new(subject).set("agent", json!({"kind": "command", "argv": ["bash", "-c", script]}))
    }

    /// Sets a member, by a path with dots, after the digests are worked out.
    pub fn set(mut self, path: &str, value: impl Into<Value>) -> Self {
        self.overrides.push((path.into(), value.into()));
        self
    }

    pub fn file(mut self, path: &str, content: impl AsRef<[u8]>) -> Self {
        self.package.insert(path.into(), content.as_ref().into());
        self
    }

    pub fn files(mut self, repository: &Tree) -> Self {
        self.package.retain(|path, _| !path.starts_with("workspace/"));
        repository.iter().fold(self, |request, (path, content)| request.file(&format!("workspace/{path}"), content))
    }

    /// The repository is the image's own.
    pub fn in_place(self, image: &str) -> Self {
        self.files(&Tree::new()).set("environment", json!({"image": image, "repository": "image"}))
    }

    pub fn bound(self, image: &str) -> Self {
        Self { bound_to: Some(image.into()), ..self }
    }

    pub fn baseline(&self) -> Tree {
        self.package
            .iter()
            .filter_map(|(path, content)| Some((path.strip_prefix("workspace/")?.into(), content.clone())))
            .collect()
    }

    pub fn to_json(&self) -> Value {
        let mut line = self.fields.clone();
        let pairs: Vec<_> = self.package.iter().map(|(path, content)| json!([path, reference(content)])).collect();
        line["package_digest"] = reference(json!(pairs).to_string()).into();
        let encode = |content: &Vec<u8>| match str::from_utf8(content) {
            Ok(text) => json!(text),
            Err(_) => json!({"base64": BASE64_STANDARD.encode(content)}),
        };
        line["package"] = self.package.iter().map(|(path, content)| (path.clone(), encode(content))).collect();
        if let Some(image) = &self.bound_to {
            let subject = line["cell_id"].as_str().unwrap().strip_suffix(":a:w0").unwrap().to_owned();
            line["exchange"] = json!({
                "coordinate": {"subject_id": subject, "arm_id": "a", "worker_repeat": 0, "realization_ref": reference("r")},
                "binding": {
                    "runtime_id": "pier",
                    "runtime_version": "0.3.1",
                    "image_digest": image,
                    "configuration_ref": reference("c"),
                    "package_digest": line["package_digest"],
                },
                "trial_name": format!("{}-a-w0", subject.replace('-', "--")),
            });
        }
        for (path, value) in &self.overrides {
            *path.split('.').fold(&mut line, |member, key| &mut member[key]) = value.clone();
        }
        line
    }
}

impl std::fmt::Display for Request {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        writeln!(formatter, "{}", self.to_json())
    }
}
