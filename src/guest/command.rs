//! One command at a time, with its output captured and its background jobs left alive.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use pier_bridge::frames::{Excerpt, Program, Ran, Run};
use rustix::event::{PollFd, PollFlags};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::pipe::{PipeFlags, pipe_with};

use crate::process::{self, Child, Exit, Processes, Stdio};
use crate::stream::Stream;

/// Linux refuses an argument of 128 KiB, so a longer script is read from a file.
const MAX_INLINE_SCRIPT_BYTES: usize = 100_000;
const MAX_LINGERING_PIPES: usize = 256;

#[derive(Default)]
pub struct Commands {
    running: Option<Running>,
    /// Pipes that background jobs still write to. Closing them would kill those jobs with SIGPIPE.
    lingering: VecDeque<File>,
}

struct Running {
    id: u32,
    child: Child,
    /// `None` once every writer has closed it.
    pipe: Option<File>,
    deadline: Instant,
    keep: usize,
    ran: Ran,
}

impl Commands {
    pub fn start(
        &mut self,
        id: u32,
        program: Program,
        timeout: Duration,
        keep: usize,
        processes: &mut Processes,
    ) -> io::Result<()> {
        let mut script_file = None;
        let (path, argv) = match program {
            Program::Argv(argv) => (argv.first().and_then(|name| processes.find(name)), argv),
            Program::Script(mut script) => {
                if script.len() > MAX_INLINE_SCRIPT_BYTES {
                    let file = script_file.insert(File::from(memfd_create("command", MemfdFlags::CLOEXEC)?));
                    file.write_all(script.as_bytes())?;
                    script = format!(". /proc/self/fd/{}", file.as_raw_fd());
                }
                let shell = processes.shell();
                // Given its whole path, bash does not search the PATH for itself. The name is for its messages.
                let path = shell.as_deref().and_then(|path| path.to_str()).unwrap_or("sh").to_owned();
                let name = path.rsplit('/').next().unwrap_or_default().to_owned();
                // The empty line keeps a script that starts with `-` from being read as an option.
                let guard = if script.starts_with(['-', '+']) { "\n" } else { "" };
                (shell, vec![path, "-c".into(), format!("{guard}{script}"), name])
            }
        };
        let path = path.ok_or(ErrorKind::NotFound)?;
        let (pipe, output) = pipe_with(PipeFlags::CLOEXEC)?;
        rustix::io::ioctl_fionbio(&pipe, true)?;
        let input = File::open("/dev/null")?;
        let script = script_file.as_ref().map(File::as_fd);
        let stdio = Stdio { input: input.as_fd(), output: output.as_fd(), script, is_terminal: false };

        let mut child = processes.spawn(&path, &argv, &stdio);
        let evicted_jobs = child.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        if evicted_jobs {
            process::kill_all();
            child = processes.spawn(&path, &argv, &stdio);
        }
        let ran = Ran { exit: None, output: Excerpt::default(), evicted_jobs };
        let deadline = Instant::now() + timeout;
        self.running = Some(Running { id, child: child?, pipe: Some(pipe.into()), deadline, keep, ran });
        Ok(())
    }

    pub fn sources(&self) -> impl Iterator<Item = PollFd<'_>> {
        let current = self.running.iter().flat_map(|running| &running.pipe);
        current.chain(&self.lingering).map(|pipe| PollFd::new(pipe, PollFlags::IN))
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.running.as_ref().map(|running| running.deadline)
    }

    pub fn pump(&mut self, exits: &[Exit], buffer: &mut [u8], stream: &Stream) {
        self.lingering.retain_mut(|pipe| !matches!(pipe.read(buffer), Ok(0)));
        let Some(running) = &mut self.running else { return };
        running.read(buffer);
        let status = match running.child.status(exits) {
            Some(status) => status.map(Some),
            None if Instant::now() < running.deadline => return,
            None => {
                running.child.kill_tree();
                Ok(None)
            }
        };
        // Only what is in the pipe now: a background job may never stop writing.
        let mut waiting = running.pipe.as_ref().and_then(|pipe| rustix::io::ioctl_fionread(pipe).ok()).unwrap_or(0);
        while waiting > 0 {
            waiting = running.read(buffer).map_or(0, |count| waiting.saturating_sub(count as u64));
        }
        if let Some(Running { id, pipe, ran, .. }) = self.running.take() {
            stream.answer::<Run>(id, status.map(|exit| Ran { exit, ..ran }));
            self.lingering.extend(pipe);
            self.lingering.drain(..self.lingering.len().saturating_sub(MAX_LINGERING_PIPES));
        }
    }
}

impl Running {
    fn read(&mut self, buffer: &mut [u8]) -> Option<usize> {
        let count = self.pipe.as_ref()?.read(buffer).ok()?;
        if count == 0 {
            self.pipe = None;
        }
        self.ran.output.push(&buffer[..count], self.keep);
        Some(count)
    }
}
