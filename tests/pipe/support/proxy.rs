//! A TCP proxy in front of the engine, which a test can break and mend.

use std::io::{Read, Write};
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
}

pub struct Proxy {
    pub host: String,
    state: Arc<Mutex<(Mode, Vec<TcpStream>)>>,
}

impl Proxy {
    /// `rewrite` changes what the bridge sends, and has to keep its length.
    pub fn start(rewrite: Option<(&'static str, &'static str)>) -> Option<Self> {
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
                    carry(&client, &engine, &state_1, rewrite);
                    engine.shutdown(Shutdown::Both)
                });
                std::thread::spawn(move || {
                    carry(&engine_2, &client_2, &state_2, None);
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

fn carry(
    mut from: impl Read,
    mut to: impl Write,
    state: &Mutex<(Mode, Vec<TcpStream>)>,
    rewrite: Option<(&str, &str)>,
) {
    let mut buffer = vec![0; 1 << 16];
    loop {
        let count = from.read(&mut buffer).unwrap_or(0);
        while state.lock().unwrap().0 == Mode::Silent {
            std::thread::sleep(Duration::from_millis(20));
        }
        if let Some((old, new)) = rewrite
            && let Some(at) = memchr::memmem::find(&buffer[..count], old.as_bytes())
        {
            buffer[at..at + old.len()].copy_from_slice(new.as_bytes());
        }
        if count == 0 || to.write_all(&buffer[..count]).is_err() {
            return;
        }
    }
}
