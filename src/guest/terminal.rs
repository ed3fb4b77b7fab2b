//! The pseudo-terminal that an installed agent runs on.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes, BytesMut};
use pier_bridge::frames::{Attended, FromGuest, TerminalSize};
use rustix::event::{PollFd, PollFlags};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};

use crate::processes::Exit;
use crate::spawn::{Child, Invocation, Spawner};
use crate::stream::{Stream, poll_until};

const UNATTENDED_SIZE: TerminalSize = TerminalSize { rows: 40, columns: 160 };
const END_OF_INPUT: &[u8] = b"\x04";
const END_OF_INPUT_PERIOD: Duration = Duration::from_millis(100);

pub struct Terminal {
    id: u32,
    agent: Child,
    master: File,
    /// Held open so that the master never reports a hang-up.
    slave: OwnedFd,
    input: Input,
    /// Not yet taken by the program. It is the user's own input, so it is kept whole.
    typed: BytesMut,
}

enum Input {
    Keyboard,
    /// Nobody is at the keyboard. It says when to offer the next end of input.
    Unattended(Instant),
    Pipe {
        pipe: File,
        has_ended: bool,
    },
    ClosedPipe,
}

impl Terminal {
    pub fn start(id: u32, argv: &[String], attended: Option<Attended>, spawner: &mut Spawner) -> io::Result<Self> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = openpt(flags)?;
        unlockpt(&master)?;
        let slave = ioctl_tiocgptpeer(&master, flags)?;
        rustix::io::ioctl_fionbio(&master, true)?;
        tcsetwinsize(&master, winsize(attended.map_or(UNATTENDED_SIZE, |attended| attended.size)))?;
        let (input, program_input) = match attended {
            None => (Input::Unattended(Instant::now()), slave.try_clone()?),
            Some(Attended { input_is_piped: false, .. }) => (Input::Keyboard, slave.try_clone()?),
            Some(Attended { input_is_piped: true, .. }) => {
                let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
                rustix::io::ioctl_fionbio(&writer, true)?;
                (Input::Pipe { pipe: writer.into(), has_ended: false }, reader)
            }
        };
        let agent = spawner.spawn(&Invocation {
            argv,
            path: None,
            env: &[],
            user: None,
            input: program_input.as_fd(),
            output: slave.as_fd(),
            script: None,
            on_terminal: true,
        })?;
        Ok(Self { id, agent, master: master.into(), slave, input, typed: BytesMut::new() })
    }

    pub fn sources(&self) -> impl Iterator<Item = PollFd<'_>> {
        let writable = (!self.typed.is_empty()).then(|| PollFd::new(self.input_file(), PollFlags::OUT));
        [PollFd::new(&self.master, PollFlags::IN)].into_iter().chain(writable)
    }

    fn input_file(&self) -> &File {
        match &self.input {
            Input::Pipe { pipe, .. } => pipe,
            _ => &self.master,
        }
    }

    pub fn type_in(&mut self, keys: &[u8]) {
        if !matches!(self.input, Input::ClosedPipe) {
            self.typed.extend_from_slice(keys);
        }
    }

    pub fn leave_unattended(&mut self) {
        match &mut self.input {
            Input::Keyboard => self.input = Input::Unattended(Instant::now() + END_OF_INPUT_PERIOD),
            Input::Pipe { has_ended, .. } => *has_ended = true,
            Input::Unattended(_) | Input::ClosedPipe => {}
        }
    }

    pub fn resize(&self, size: TerminalSize) {
        let _ = tcsetwinsize(&self.master, winsize(size));
    }

    /// Returns the question's id and the agent's exit status, once it has ended.
    pub fn pump(&mut self, exits: &[Exit], buffer: &mut [u8], stream: &Stream) -> Option<(u32, io::Result<i32>)> {
        self.pass_on_input();
        self.offer_end_of_input();
        self.drain(buffer, stream);
        Some((self.id, self.agent.status(exits)?))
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

    fn pass_on_input(&mut self) {
        if self.typed.is_empty() {
            return;
        }
        match self.input_file().write(&self.typed) {
            Ok(count) => self.typed.advance(count),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(_) => self.typed.clear(),
        }
    }

    /// Closes a pipe. On a terminal it keeps one Ctrl-D waiting, so that a prompt fails instead of using up the time.
    fn offer_end_of_input(&mut self) {
        let now = Instant::now();
        match self.input {
            _ if !self.typed.is_empty() => {}
            Input::Pipe { has_ended: true, .. } => self.input = Input::ClosedPipe,
            Input::Unattended(due) if due <= now => {
                self.input = Input::Unattended(now + END_OF_INPUT_PERIOD);
                let mut unread = [PollFd::new(&self.slave, PollFlags::IN)];
                poll_until(&mut unread, now);
                if unread[0].revents().is_empty() {
                    let _ = self.master.write(END_OF_INPUT);
                }
            }
            _ => {}
        }
    }
}

fn winsize(size: TerminalSize) -> Winsize {
    Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 }
}
