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

/// Runs `work` while no other process can run.
pub fn while_stopped<T>(work: impl FnOnce() -> T) -> T {
    signal(EVERYONE, libc::SIGSTOP);
    let result = work();
    signal(EVERYONE, libc::SIGCONT);
    result
}

/// Kills the processes whose `RLIMIT_LOCKS` is at most `mark`: one command and all that it started.
pub fn kill_marked(mark: u64) {
    // Nothing can fork its way past the walk while everything is stopped.
    while_stopped(|| {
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
    });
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
