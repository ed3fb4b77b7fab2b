//! The pseudo-terminal that an installed agent runs on.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes, BytesMut};
use pier_bridge::frames::{FromGuest, Launch, TerminalSize};
use rustix::event::{PollFd, PollFlags};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};

use crate::poll_until;
use crate::process::{Child, Exit, Processes, Stdio};
use crate::stream::Stream;

const UNATTENDED_SIZE: TerminalSize = TerminalSize { rows: 40, columns: 160 };
const END_OF_INPUT: &[u8] = b"\x04";
const MAX_TYPED_AHEAD_BYTES: usize = 4 << 20;

pub struct Terminal {
    id: u32,
    agent: Child,
    master: File,
    /// Held open so that the master never reports a hang-up.
    slave: OwnedFd,
    typed: BytesMut,
    /// Set when nobody is at the keyboard.
    next_end_of_input: Option<Instant>,
}

impl Terminal {
    pub fn start(
        id: u32,
        argv: &[String],
        attended: Option<TerminalSize>,
        processes: &mut Processes,
    ) -> io::Result<Self> {
        let program = argv.first().and_then(|name| processes.find(name));
        let program = program.ok_or_else(|| io::Error::other("no such executable"))?;
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = openpt(flags)?;
        unlockpt(&master)?;
        let slave = ioctl_tiocgptpeer(&master, flags)?;
        rustix::io::ioctl_fionbio(&master, true)?;
        tcsetwinsize(&master, winsize(attended.unwrap_or(UNATTENDED_SIZE)))?;
        let stdio = Stdio { input: slave.as_fd(), output: slave.as_fd(), script: None, is_terminal: true };
        let agent = processes.spawn(&program, argv, &stdio)?;
        let next_end_of_input = attended.is_none().then(Instant::now);
        Ok(Self { id, agent, master: master.into(), slave, typed: BytesMut::new(), next_end_of_input })
    }

    pub fn source(&self) -> PollFd<'_> {
        PollFd::new(&self.master, if self.typed.is_empty() { PollFlags::IN } else { PollFlags::IN | PollFlags::OUT })
    }

    pub fn type_in(&mut self, keys: &[u8]) {
        if self.typed.len() < MAX_TYPED_AHEAD_BYTES {
            self.typed.extend_from_slice(keys);
        }
    }

    pub fn leave_unattended(&mut self) {
        self.next_end_of_input = Some(Instant::now() + Duration::from_millis(100));
    }

    pub fn resize(&self, size: TerminalSize) {
        let _ = tcsetwinsize(&self.master, winsize(size));
    }

    pub fn pump(&mut self, exits: &[Exit], buffer: &mut [u8], stream: &Stream) {
        self.offer_end_of_input();
        if !self.typed.is_empty() {
            let written = self.master.write(&self.typed).unwrap_or(0);
            self.typed.advance(written);
        }
        self.drain(buffer, stream);
        if let Some(status) = self.agent.status(exits) {
            stream.answer::<Launch>(self.id, status);
        }
    }

    /// Forwards a buffer's worth, which is more than a terminal holds.
    pub fn drain(&mut self, buffer: &mut [u8], stream: &Stream) {
        let mut filled = 0;
        while let Ok(count @ 1..) = self.master.read(&mut buffer[filled..]) {
            filled += count;
        }
        if filled > 0 {
            stream.send(&FromGuest::Terminal(Bytes::copy_from_slice(&buffer[..filled])));
        }
    }

    /// Keeps one Ctrl-D waiting, so that a prompt fails at once instead of using up the trial's time.
    fn offer_end_of_input(&mut self) {
        let now = Instant::now();
        if self.next_end_of_input.is_some_and(|due| due <= now) {
            self.next_end_of_input = Some(now + Duration::from_millis(100));
            let mut unread = [PollFd::new(&self.slave, PollFlags::IN)];
            poll_until(&mut unread, now);
            if unread[0].revents().is_empty() && self.typed.is_empty() {
                let _ = self.master.write(END_OF_INPUT);
            }
        }
    }
}

fn winsize(size: TerminalSize) -> Winsize {
    Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 }
}
