//! One command at a time, with its output captured and its background jobs left alive.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::LazyLock;
use std::time::Duration;

use pier_bridge::frames::{Excerpt, Program, Ran, Run};
use rustix::event::{PollFd, PollFlags};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::pipe::{PipeFlags, pipe_with};

use crate::processes::{self, Exit};
use crate::spawn::{Child, Invocation, Spawner};

/// Linux refuses a variable of 128 KiB, so a longer script is read from a file.
const MAX_INLINE_SCRIPT_BYTES: usize = 100_000;
const MAX_LINGERING_PIPES: usize = 256;
/// A script stays out of the shell's arguments, or `pkill -f server` would match the shell that runs it.
const RUN_SCRIPT: &str = r#"eval "unset _0; $_0""#;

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
    timeout: Duration,
    keep: usize,
    output: Excerpt,
    evicted_jobs: bool,
}

impl Commands {
    pub fn start(&mut self, id: u32, run: Run, spawner: &mut Spawner) -> io::Result<()> {
        let Run { program, timeout, keep, user, mut env } = run;
        let (mut shell, mut script_file) = (None, None);
        let argv = match program {
            Program::Argv(argv) => argv,
            Program::Script(mut script) => {
                if script.len() > MAX_INLINE_SCRIPT_BYTES {
                    let file = script_file.insert(File::from(memfd_create("command", MemfdFlags::CLOEXEC)?));
                    file.write_all(script.as_bytes())?;
                    script = format!(". /proc/self/fd/{}", file.as_raw_fd());
                }
                env.push(("_0".into(), script));
                let path = shell.insert(spawner.variables.shell.clone().ok_or(ErrorKind::NotFound)?);
                // Given its whole path, bash does not search the PATH for itself. The name is for its messages.
                let name = path.file_name().unwrap_or_default().to_string_lossy();
                vec![path.to_string_lossy().into(), "-c".into(), RUN_SCRIPT.into(), name.into()]
            }
        };
        let (pipe, output) = pipe_with(PipeFlags::CLOEXEC)?;
        rustix::io::ioctl_fionbio(&pipe, true)?;
        let invocation = Invocation {
            argv: &argv,
            path: shell.as_deref(),
            env: &env,
            user: user.as_deref(),
            input: empty_input()?.as_fd(),
            output: output.as_fd(),
            script: script_file.as_ref().map(File::as_fd),
            on_terminal: false,
        };

        let mut child = spawner.spawn(&invocation);
        let evicted_jobs = child.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        if evicted_jobs {
            processes::kill_all();
            child = spawner.spawn(&invocation);
        }
        let (pipe, output) = (Some(pipe.into()), Excerpt::default());
        self.running = Some(Running { id, child: child?, pipe, timeout, keep, output, evicted_jobs });
        Ok(())
    }

    pub fn sources(&self) -> impl Iterator<Item = PollFd<'_>> {
        let current = self.running.iter().flat_map(|running| &running.pipe);
        current.chain(&self.lingering).map(|pipe| PollFd::new(pipe, PollFlags::IN))
    }

    /// `elapsed` is the running command's fair time. Returns its question's id and answer once it has ended.
    pub fn pump(&mut self, exits: &[Exit], elapsed: Duration, buffer: &mut [u8]) -> Option<(u32, io::Result<Ran>)> {
        self.lingering.retain_mut(|pipe| !matches!(pipe.read(buffer), Ok(0)));
        let running = self.running.as_mut()?;
        running.read(buffer);
        let exit = match running.child.status(exits) {
            Some(status) => status.map(Some),
            None if elapsed < running.timeout => return None,
            None => {
                running.child.kill_tree();
                Ok(None)
            }
        };
        running.read_what_is_waiting(buffer);
        let Running { id, pipe, output, evicted_jobs, .. } = self.running.take()?;
        self.lingering.extend(pipe);
        if self.lingering.len() > MAX_LINGERING_PIPES {
            self.lingering.pop_front();
        }
        Some((id, exit.map(|exit| Ran { exit, output, evicted_jobs, disk_is_full: false })))
    }
}

/// Opened before the first command, since root could later put a FIFO or the guest's own stream at that path.
fn empty_input() -> io::Result<&'static File> {
    static DEV_NULL: LazyLock<io::Result<File>> = LazyLock::new(|| File::open("/dev/null"));
    DEV_NULL.as_ref().map_err(|error| error.kind().into())
}

impl Running {
    fn read(&mut self, buffer: &mut [u8]) -> Option<usize> {
        let count = self.pipe.as_ref()?.read(buffer).ok()?;
        if count == 0 {
            self.pipe = None;
        }
        self.output.push(&buffer[..count], self.keep);
        Some(count)
    }

    /// Only what is in the pipe now: a background job may never stop writing.
    fn read_what_is_waiting(&mut self, buffer: &mut [u8]) {
        let Some(pipe) = &self.pipe else { return };
        let mut waiting = rustix::io::ioctl_fionread(pipe).unwrap_or(0);
        while waiting > 0 {
            let Some(count) = self.read(buffer) else { return };
            waiting = waiting.saturating_sub(count as u64);
        }
    }
}
