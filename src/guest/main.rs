//! PID 1 of every sandbox. It runs commands, serves the file tools and reports what it sees.
//!
//! One thread and one `poll` loop: it must keep answering when the pids limit is used up, and it never waits on
//! anything that the agent controls.

mod command;
mod files;
mod harden;
mod logs;
mod observe;
mod probe;
mod process;
mod stream;
mod terminal;
mod tunnel;
mod worktree;

use std::io;
use std::time::{Duration, Instant};

use pier_bridge::frames::{
    Ask, CopyNewest, Halt, Launch, Places, Prepare, ProcessQuestion, Run, SystemQuestion, ToGuest,
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::command::Commands;
use crate::logs::Logs;
use crate::process::Processes;
use crate::stream::Stream;
use crate::terminal::Terminal;
use crate::tunnel::Tunnel;

/// The most that one source gets to say before the others have their turn.
const CHUNK_BYTES: usize = 64 << 10;

fn main() -> io::Result<()> {
    if let Some(name) = std::env::args().nth(1) {
        return probe::run(&name);
    }
    harden::protect_from_agent()?;
    let mut guest = Guest {
        stream: Stream::open()?,
        processes: Processes::new()?,
        commands: Commands::default(),
        session: None,
        places: Places::default(),
    };
    let mut buffer = vec![0; CHUNK_BYTES];
    loop {
        guest.wait();
        guest.serve(&mut buffer)?;
    }
}

struct Guest {
    stream: Stream,
    processes: Processes,
    commands: Commands,
    session: Option<Session>,
    places: Places,
}

/// What only an installed agent needs.
struct Session {
    terminal: Terminal,
    tunnel: Tunnel,
    logs: Logs,
}

impl Guest {
    fn wait(&self) {
        let mut sources = vec![PollFd::from_borrowed_fd(rustix::stdio::stdin(), PollFlags::IN), self.processes.exits()];
        sources.extend(self.commands.sources());
        let mut wake = self.stream.lease_end.min(self.commands.deadline().unwrap_or(self.stream.lease_end));
        if let Some(Session { terminal, tunnel, logs }) = &self.session {
            sources.extend([terminal.source()].into_iter().chain(tunnel.sources()).chain(logs.source()));
            wake = wake.min(logs.next_look());
        }
        poll_until(&mut sources, wake);
    }

    /// Everything here is non-blocking, so it is all tried on every turn.
    fn serve(&mut self, buffer: &mut [u8]) -> io::Result<()> {
        self.stream.read(buffer);
        while let Some(message) = self.stream.next()? {
            match (message, &mut self.session) {
                (ToGuest::Lease(duration), _) => self.stream.renew(duration),
                (ToGuest::Ask(id, request), _) => self.begin(id, request, buffer),
                (ToGuest::Keys(keys), Some(session)) => session.terminal.type_in(&keys),
                (ToGuest::KeysEnded, Some(session)) => session.terminal.leave_unattended(),
                (ToGuest::Resize(size), Some(session)) => session.terminal.resize(size),
                (ToGuest::Tunnel(id, bytes), Some(session)) => session.tunnel.deliver(id, bytes),
                (_, None) => {}
            }
        }
        let exits = self.processes.reap();
        self.commands.pump(&exits, buffer, &self.stream);
        if let Some(Session { terminal, tunnel, logs }) = &mut self.session {
            logs.pump(buffer, &self.stream);
            tunnel.pump(buffer, &self.stream);
            terminal.pump(&exits, buffer, &self.stream);
        }
        Ok(())
    }

    fn begin(&mut self, id: u32, question: Ask, buffer: &mut [u8]) {
        let stream = &self.stream;
        match question {
            Ask::System(SystemQuestion::Prepare(Prepare { places, env })) => {
                let has_shell = self.processes.set_env(env, &places.working_copy);
                stream.answer::<Prepare>(id, Ok(observe::sandbox(has_shell, &places)));
                self.places = places;
            }
            Ask::System(SystemQuestion::Halt(Halt)) => {
                process::kill_all();
                self.commands = Commands::default();
                if let Some(session) = &mut self.session {
                    session.terminal.drain(buffer, stream);
                    session.logs.send_everything(stream);
                }
                stream.answer::<Halt>(id, Ok(observe::vitals(&self.places)));
            }
            Ask::Process(ProcessQuestion::Run(Run { program, timeout, keep, .. })) => {
                if let Err(error) = self.commands.start(id, program, timeout, keep, &mut self.processes) {
                    stream.answer::<Run>(id, Err(error));
                }
            }
            Ask::Process(ProcessQuestion::Launch(launch)) => match Session::start(id, launch, &mut self.processes) {
                Ok(session) => self.session = Some(session),
                Err(error) => stream.answer::<Launch>(id, Err(error)),
            },
            Ask::Process(ProcessQuestion::CopyNewest(CopyNewest { directory, prefix, suffixes, to })) => {
                let directory = self.processes.home().join(directory);
                stream.answer::<CopyNewest>(id, logs::copy_newest(&directory, &prefix, &suffixes, &to));
            }
            Ask::File(question) => files::answer(id, question, &self.places, stream),
            Ask::Tree(question) => worktree::answer(id, question, &self.places, stream),
        }
    }
}

impl Session {
    fn start(id: u32, launch: Launch, processes: &mut Processes) -> io::Result<Self> {
        launch.directories.iter().try_for_each(std::fs::create_dir_all)?;
        launch.files.iter().try_for_each(|(path, content)| std::fs::write(path, content))?;
        let (tunnel, logs) = (Tunnel::listen()?, Logs::new());
        Ok(Self {
            tunnel,
            logs,
            terminal: Terminal::start(id, &launch.argv, launch.attended.map(|it| it.size), processes)?,
        })
    }
}

fn poll_until(sources: &mut [PollFd], wake: Instant) {
    let timeout = wake.saturating_duration_since(Instant::now()).min(Duration::from_secs(60));
    // An interrupted wait only makes the caller look early.
    let _ = poll(sources, Timespec::try_from(timeout).ok().as_ref());
}
