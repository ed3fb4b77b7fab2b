//! Debian's docker-registry on loopback, with a login, behind a proxy that can limit or stall it.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};

use base64::prelude::{BASE64_STANDARD, Engine};
use tempfile::TempDir;

use crate::support::request::reference;
use crate::support::*;

pub const SECRET: &str = "canary-registry-secret";
/// The user `tester`, with `SECRET`.
const HTPASSWD: &str = "tester:$2y$04$Pd8304bqe2LnQLtj0TDVyuXtlv84QVS4RUiZ4q/shiV1OQcsOMxgS\n";
const STORAGE: &str = "docker/registry/v2";

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Mode {
    #[default]
    Working,
    /// Answers 429 for a manifest.
    Limited,
    /// Never answers for a blob.
    Stalled,
}

#[derive(Default)]
struct Traffic {
    mode: Mode,
    /// The first line of each request.
    requests: Vec<String>,
}

pub struct Registry {
    pub host: String,
    pub directory: TempDir,
    process: Child,
    traffic: Arc<Mutex<Traffic>>,
}

impl Registry {
    pub fn start() -> Option<Self> {
        docker::engine()?;
        let directory = tempfile::tempdir().unwrap();
        let (root, socket) = (directory.path(), directory.path().join("socket"));
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let host = listener.local_addr().unwrap().to_string();
        let settings = json!({
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": root}},
            "http": {"net": "unix", "addr": socket},
            "auth": {"htpasswd": {"realm": "test", "path": root.join("htpasswd")}},
        });
        let login = json!({"auths": {&host: {"auth": BASE64_STANDARD.encode(format!("tester:{SECRET}"))}}});
        write_files(root, [("settings.yml", settings.to_string()), ("config.json", login.to_string())]);
        write_files(root, [("htpasswd", HTPASSWD)]);

        let mut command = Command::new("docker-registry");
        command.arg("serve").arg(root.join("settings.yml")).stdout(Stdio::null()).stderr(Stdio::null());
        let process = command.spawn().ok().or_else(|| docker::skip("docker-registry is not installed"))?;
        let registry = Self { host, directory, process, traffic: Arc::default() };
        soon("the registry listens", || UnixStream::connect(&socket).is_ok());
        let traffic = registry.traffic.clone();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (socket, traffic) = (socket.clone(), traffic.clone());
                std::thread::spawn(move || forward(client, &socket, &traffic));
            }
        });
        Some(registry)
    }

    /// A bridge with `--pull` and the login.
    pub fn bridge(&self, mock: &Mock) -> Bridge {
        Bridge::new(mock).args(["--pull"]).env("DOCKER_CONFIG", self.directory.path())
    }

    pub fn name(&self, repository: &str) -> String {
        format!("{}/{repository}", self.host)
    }

    /// Points `latest` at an image with no programs, and returns that image's id.
    pub fn publish(&self, repository: &str, version: &str) -> String {
        self.publish_layer(repository, version, &[0; 1024])
    }

    pub fn publish_layer(&self, repository: &str, version: &str, layer: &[u8]) -> String {
        let config = json!({
            "architecture": if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" },
            "os": "linux",
            "config": {"WorkingDir": "/app", "Env": [format!("IMAGE={repository}-{version}"), format!("FROM={}", self.host)]},
            "rootfs": {"type": "layers", "diff_ids": [reference(layer)]},
        })
        .to_string();
        let blob = |kind: &str, bytes: &[u8]| {
            let digest = self.store(bytes, &format!("{repository}/_layers"));
            json!({"mediaType": format!("application/vnd.docker.{kind}"), "size": bytes.len(), "digest": digest})
        };
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": "application/vnd.docker.distribution.manifest.v2+json",
            "config": blob("container.image.v1+json", config.as_bytes()),
            "layers": [blob("image.rootfs.diff.tar.gzip", layer)],
        });
        let digest = self.store(manifest.to_string().as_bytes(), &format!("{repository}/_manifests/revisions"));
        let tag = format!("{STORAGE}/repositories/{repository}/_manifests/tags/latest/current/link");
        write_files(self.directory.path(), [(tag, digest)]);
        reference(config)
    }

    /// Straight into the registry's storage, so that the engine has never seen the image.
    fn store(&self, bytes: &[u8], linked_from: &str) -> String {
        let digest = reference(bytes);
        let hex = &digest["sha256:".len()..];
        let data = format!("{STORAGE}/blobs/sha256/{}/{hex}/data", &hex[..2]);
        let link = format!("{STORAGE}/repositories/{linked_from}/sha256/{hex}/link");
        write_files(self.directory.path(), [(data, bytes), (link, digest.as_bytes())]);
        digest
    }

    pub fn forget_earlier_versions(&self, repository: &str) {
        let manifests = self.directory.path().join(format!("{STORAGE}/repositories/{repository}/_manifests"));
        std::fs::remove_dir_all(manifests).unwrap();
    }

    pub fn set(&self, mode: Mode) {
        self.traffic.lock().unwrap().mode = mode;
    }

    /// How many requests had `text` in their first line.
    pub fn requests(&self, text: &str) -> usize {
        self.traffic.lock().unwrap().requests.iter().filter(|line| line.contains(text)).count()
    }

    pub fn pull_as_the_user(&self, name: &str) {
        docker::docker(&["--config", self.directory.path().to_str().unwrap(), "pull", name]);
    }

    /// The ids of this registry's images in the engine.
    pub fn held(&self) -> Vec<String> {
        held_from(&self.host)
    }

    pub fn claims(&self) -> Vec<String> {
        let format = r#"{{.Label "pier-bridge.image"}} {{.Name}}"#;
        second_words(&docker::docker(&["volume", "ls", "--format", format]), &self.host)
    }

    #[track_caller]
    pub fn assert_nothing_is_left(&self) {
        assert_eq!((self.held(), self.claims()), (vec![], vec![]));
    }
}

pub fn held_from(host: &str) -> Vec<String> {
    second_words(&docker::docker(&["images", "--no-trunc", "--format", "{{.Repository}} {{.ID}}"]), host)
}

fn second_words(listing: &str, host: &str) -> Vec<String> {
    let lines = listing.lines().filter(|line| line.starts_with(&format!("{host}/")));
    lines.map(|line| line.split(' ').nth(1).unwrap().to_owned()).collect()
}

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
        for id in self.held() {
            docker::try_docker(&["rmi", "--force", &id], &[]);
        }
        for claim in self.claims() {
            docker::try_docker(&["volume", "rm", &claim], &[]);
        }
    }
}

/// One request for each connection.
fn forward(mut client: TcpStream, socket: &Path, traffic: &Mutex<Traffic>) -> io::Result<()> {
    let mut reader = BufReader::new(client.try_clone()?);
    // The engine tries TLS first.
    if reader.fill_buf()?.first() == Some(&0x16) {
        return client.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n");
    }
    let lines = reader.lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let Some(request) = head.first() else { return Ok(()) };
    traffic.lock().unwrap().requests.push(request.clone());
    let mode = traffic.lock().unwrap().mode;
    if mode == Mode::Limited && request.contains("/manifests/") {
        let body = json!({"errors": [{"code": "TOOMANYREQUESTS", "message": "scripted"}]});
        let headers = "Content-Type: application/json\r\nConnection: close";
        return write!(client, "HTTP/1.1 429 Too Many Requests\r\n{headers}\r\n\r\n{body}");
    }
    if mode == Mode::Stalled && request.contains("/blobs/") {
        return client.read(&mut [0]).map(drop);
    }
    let mut registry = UnixStream::connect(socket)?;
    write!(registry, "{}\r\nConnection: close\r\n\r\n", head.join("\r\n"))?;
    io::copy(&mut registry, &mut client).map(drop)
}
