//! A TCP proxy in front of the engine, which a test can break and mend.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::docker::{docker, skip};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Working,
    /// Closes every connection.
    Dropping,
    /// Keeps connections open and passes nothing.
    Silent,
    /// Closes each connection that asks for a removal.
    DroppingRemovals,
}

/// Text to find, and what to put in its place.
type Rewrite = Option<(&'static str, &'static str)>;

pub struct Proxy {
    pub host: String,
    state: Arc<State>,
}

type State = Mutex<(Mode, Vec<TcpStream>)>;

impl Proxy {
    /// `rewrite` changes each request to create a container.
    pub fn start(rewrite: Rewrite) -> Option<Self> {
        Self::start_with(rewrite, None)
    }

    /// The engine behind it goes by Docker Desktop's name, and is given no bind.
    pub fn like_docker_desktop() -> Option<Self> {
        let refuse_binds = Some((r#""Type":"bind""#, r#""Type":"refused""#));
        Self::start_with(refuse_binds, Some(r#"{"Platform":{"Name":"Docker Desktop 4"},"ApiVersion":"1.41"}"#))
    }

    /// `version` is the proxy's own answer to `GET /version`.
    fn start_with(rewrite: Rewrite, version: Option<&'static str>) -> Option<Self> {
        super::docker::engine()?;
        let host = docker(&["context", "inspect", "--format", "{{.Endpoints.docker.Host}}"]);
        let socket = host.strip_prefix("unix://").or_else(|| skip("the engine is not on a Unix socket"))?.to_owned();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = Arc::new(Mutex::new((Mode::Working, Vec::new())));
        let proxy = Self { host: format!("tcp://{}", listener.local_addr().unwrap()), state: state.clone() };
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let mut locked = state.lock().unwrap();
                if locked.0 == Mode::Dropping {
                    continue;
                }
                locked.1.push(client.try_clone().unwrap());
                client.set_nodelay(true).unwrap();
                let engine = UnixStream::connect(&socket).unwrap();
                let (client_2, engine_2) = (client.try_clone().unwrap(), engine.try_clone().unwrap());
                let (state_1, state_2) = (state.clone(), state.clone());
                std::thread::spawn(move || {
                    serve(&client, &engine, &state_1, rewrite, version);
                    engine.shutdown(Shutdown::Both)
                });
                std::thread::spawn(move || {
                    carry(&engine_2, &client_2, &state_2);
                    client_2.shutdown(Shutdown::Both)
                });
            }
        });
        Some(proxy)
    }

    pub fn set(&self, mode: Mode) {
        let mut state = self.state.lock().unwrap();
        state.0 = mode;
        if mode == Mode::Dropping {
            state.1.drain(..).for_each(|client| drop(client.shutdown(Shutdown::Both)));
        }
    }
}

/// The bridge opens a connection for each request.
fn serve(mut client: &TcpStream, engine: &UnixStream, state: &State, rewrite: Rewrite, version: Option<&str>) {
    let mut reader = BufReader::new(client);
    let mut request = String::new();
    while !request.ends_with("\r\n\r\n") {
        if reader.read_line(&mut request).unwrap_or(0) == 0 {
            return;
        }
    }
    if request.starts_with("DELETE ") && state.lock().unwrap().0 == Mode::DroppingRemovals {
        return;
    }
    if let Some(version) = version.filter(|_| request.contains("/version ")) {
        let _ = write!(client, "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{version}", version.len());
        return;
    }
    if let Some((old, new)) = rewrite.filter(|_| request.contains("/containers/create")) {
        let length = request.lines().find_map(|line| line.strip_prefix("content-length: ")).unwrap();
        let body = std::io::read_to_string(reader.by_ref().take(length.parse().unwrap())).unwrap().replace(old, new);
        request = request.replace(&format!("length: {length}"), &format!("length: {}", body.len())) + &body;
    }
    carry(request.as_bytes().chain(reader), engine, state);
}

fn carry(mut from: impl Read, mut to: impl Write, state: &State) {
    let mut buffer = vec![0; 1 << 16];
    loop {
        let count = from.read(&mut buffer).unwrap_or(0);
        while state.lock().unwrap().0 == Mode::Silent {
            std::thread::sleep(Duration::from_millis(20));
        }
        if count == 0 || to.write_all(&buffer[..count]).is_err() {
            return;
        }
    }
}
