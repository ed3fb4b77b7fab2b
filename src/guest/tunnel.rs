//! Carries connections to the sandbox's loopback over the attach stream. It does not look at their bytes.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::time::Instant;

use bytes::{Buf, Bytes, BytesMut};
use pier_bridge::frames::{CALL_BEGINS_AFTER, FromGuest, MAX_CONNECTIONS, RELAY_PORT};
use rustix::event::{PollFd, PollFlags};

use crate::stream::Stream;

pub struct RelayPort {
    /// `None` once the agent has ended.
    listener: Option<TcpListener>,
    connections: BTreeMap<u32, Connection>,
    next_id: u32,
}

struct Connection {
    socket: TcpStream,
    opened: Instant,
    unwritten: BytesMut,
    agent_is_done: bool,
    bridge_is_done: bool,
}

impl RelayPort {
    pub fn listen() -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, RELAY_PORT))?;
        listener.set_nonblocking(true)?;
        Ok(Self { listener: Some(listener), connections: BTreeMap::new(), next_id: 0 })
    }

    pub fn close(&mut self) {
        self.listener = None;
        self.connections.clear();
    }

    /// Past the limit, new connections wait in the listener's backlog.
    fn listener_with_room(&self) -> Option<&TcpListener> {
        self.listener.as_ref().filter(|_| self.connections.len() < MAX_CONNECTIONS)
    }

    /// From when on the agent counts as waiting for a model, if the bridge owes it an answer.
    pub fn call_begins(&self) -> Option<Instant> {
        let unanswered = self.connections.values().filter(|connection| !connection.bridge_is_done);
        unanswered.map(|connection| connection.opened + CALL_BEGINS_AFTER).min()
    }

    pub fn sources(&self) -> impl Iterator<Item = PollFd<'_>> {
        let sockets = self.connections.values().filter_map(|connection| {
            let mut flags = PollFlags::empty();
            flags.set(PollFlags::IN, !connection.agent_is_done);
            flags.set(PollFlags::OUT, !connection.unwritten.is_empty());
            (!flags.is_empty()).then(|| PollFd::new(&connection.socket, flags))
        });
        sockets.chain(self.listener_with_room().map(|listener| PollFd::new(listener, PollFlags::IN)))
    }

    pub fn deliver(&mut self, id: u32, bytes: Option<Bytes>) {
        match (self.connections.get_mut(&id), bytes) {
            (Some(connection), Some(bytes)) => connection.unwritten.extend_from_slice(&bytes),
            (Some(connection), None) => connection.bridge_is_done = true,
            (None, _) => {}
        }
    }

    pub fn pump(&mut self, buffer: &mut [u8], stream: &Stream) {
        if let Some(listener) = self.listener_with_room()
            && let Ok((socket, _)) = listener.accept()
            && socket.set_nonblocking(true).and_then(|()| socket.set_nodelay(true)).is_ok()
        {
            self.next_id = self.next_id.wrapping_add(1);
            let connection = Connection {
                socket,
                opened: Instant::now(),
                unwritten: BytesMut::new(),
                agent_is_done: false,
                bridge_is_done: false,
            };
            self.connections.insert(self.next_id, connection);
            // The call may hold the clock, and work that is reported then does not count.
            stream.report_time();
            stream.send(&FromGuest::Connected(self.next_id));
        }
        self.connections.retain(|id, connection| connection.pump(*id, buffer, stream));
    }
}

impl Connection {
    /// Whether the connection is still open.
    fn pump(&mut self, id: u32, buffer: &mut [u8], stream: &Stream) -> bool {
        if !self.agent_is_done {
            match self.socket.read(buffer) {
                Ok(count @ 1..) => stream.send(&FromGuest::Tunnel(id, Some(Bytes::copy_from_slice(&buffer[..count])))),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                _ => {
                    self.agent_is_done = true;
                    stream.send(&FromGuest::Tunnel(id, None));
                }
            }
        }
        if !self.unwritten.is_empty() {
            match self.socket.write(&self.unwritten) {
                Ok(count) => self.unwritten.advance(count),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(_) => self.unwritten.clear(),
            }
        }
        !(self.bridge_is_done && self.unwritten.is_empty())
    }
}
