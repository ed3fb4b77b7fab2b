//! Finds, signals and reaps the sandbox's other processes.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::FromRawFd;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};

/// To `signal`: every process but the guest.
pub const EVERYONE: i32 = -1;

pub struct Exit {
    pub pid: i32,
    /// As a shell would give it.
    pub status: i32,
}

/// Readable when a child has ended.
pub struct Reaper(File);

impl Reaper {
    pub fn new() -> io::Result<Self> {
        // SAFETY: the set is initialised by `sigemptyset`, and the new descriptor has no other owner.
        unsafe {
            let mut set = std::mem::zeroed();
            libc::sigemptyset(&mut set);
            libc::sigaddset(&mut set, libc::SIGCHLD);
            libc::sigprocmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
            match libc::signalfd(-1, &set, libc::SFD_NONBLOCK | libc::SFD_CLOEXEC) {
                ..0 => Err(io::Error::last_os_error()),
                descriptor => Ok(Self(File::from_raw_fd(descriptor))),
            }
        }
    }

    pub fn source(&self) -> PollFd<'_> {
        PollFd::new(&self.0, PollFlags::IN)
    }

    /// Bounded, since a fork bomb supplies orphans for ever.
    pub fn reap(&mut self) -> Vec<Exit> {
        let _ = self.0.read(&mut [0; 1024]);
        std::iter::from_fn(|| wait(libc::WNOHANG)).take(1024).collect()
    }
}

pub fn all() -> impl Iterator<Item = i32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).filter(|pid| *pid != 1)
}

pub fn any_exist() -> bool {
    signal(EVERYONE, 0)
}

/// No other process runs until this is dropped.
pub struct Pause {
    /// These stay as they were.
    already_stopped: Vec<i32>,
}

impl Pause {
    pub fn begin() -> Self {
        let already_stopped = all().filter(|pid| state(format!("/proc/{pid}/stat")) == Some(b'T')).collect();
        signal(EVERYONE, libc::SIGSTOP);
        Self { already_stopped }
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        let paused: Vec<_> = all().filter(|pid| !self.already_stopped.contains(pid)).collect();
        // Children first, so that no shell finds its job stopped.
        for pid in paused.into_iter().rev() {
            signal(pid, libc::SIGCONT);
        }
    }
}

/// The letter that a process's or a thread's `stat` file has for its state.
pub fn state(stat: impl AsRef<Path>) -> Option<u8> {
    let stat = fs::read(stat).ok()?;
    // It follows the name, which can hold a parenthesis itself.
    stat.get(memchr::memrchr(b')', &stat)? + 2).copied()
}

/// Kills the processes whose `RLIMIT_LOCKS` is at most `mark`: one command and all that it started.
pub fn kill_marked(mark: u64) {
    let _nothing_forks_past_the_walk = Pause::begin();
    let marked: Vec<_> = all().filter(|pid| mark_of(*pid).is_some_and(|found| found <= mark)).collect();
    for pid in &marked {
        signal(*pid, libc::SIGKILL);
    }
    // Until they are reaped, they still count against the pids limit.
    for _ in 0..1000 {
        while wait(libc::WNOHANG).is_some() {}
        if !marked.iter().any(|pid| Path::new(&format!("/proc/{pid}")).exists()) {
            break;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Unlike `prlimit`, this file also answers for another user's process.
fn mark_of(pid: i32) -> Option<u64> {
    let limits = fs::read_to_string(format!("/proc/{pid}/limits")).ok()?;
    let soft_and_hard = limits.lines().find_map(|line| line.strip_prefix("Max file locks"))?;
    soft_and_hard.split_whitespace().nth(1)?.parse().ok()
}

/// Returns once every other process is dead.
pub fn kill_all() {
    signal(EVERYONE, libc::SIGKILL);
    while wait(0).is_some() {}
}

/// Whether anyone got it.
pub fn signal(pid: i32, signal: i32) -> bool {
    // SAFETY: no memory is involved.
    unsafe { libc::kill(pid, signal) == 0 }
}

fn wait(flags: i32) -> Option<Exit> {
    let mut raw = 0;
    // SAFETY: `raw` is valid for writing.
    let pid = unsafe { libc::waitpid(-1, &mut raw, flags | libc::__WALL) };
    let status = ExitStatus::from_raw(raw);
    let status = status.code().unwrap_or(128 + status.signal().unwrap_or(0));
    (pid > 0).then_some(Exit { pid, status })
}
