//! Starts, kills and reaps the agent's processes.

use std::collections::BTreeMap;
use std::ffi::{CString, OsString};
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;

use rustix::event::{PollFd, PollFlags};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{DumpableBehavior, Resource, Rlimit};

/// A pid and its exit status as a shell would give it.
pub type Exit = (i32, i32);

pub struct Processes {
    env: BTreeMap<OsString, OsString>,
    shell: Option<PathBuf>,
    working_copy: PathBuf,
    child_signals: File,
    next_mark: u64,
}

pub struct Stdio<'a> {
    pub input: BorrowedFd<'a>,
    pub output: BorrowedFd<'a>,
    /// Stays open in the child.
    pub script: Option<BorrowedFd<'a>>,
    pub is_terminal: bool,
}

pub struct Child {
    pid: i32,
    mark: u64,
    exec_error: File,
}

impl Processes {
    pub fn new() -> io::Result<Self> {
        // SAFETY: the set is initialised by `sigemptyset`, and the new descriptor has no other owner.
        let child_signals = unsafe {
            let mut set = std::mem::zeroed();
            libc::sigemptyset(&mut set);
            libc::sigaddset(&mut set, libc::SIGCHLD);
            libc::sigprocmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
            File::from_raw_fd(checked(libc::signalfd(-1, &set, libc::SFD_NONBLOCK | libc::SFD_CLOEXEC))?)
        };
        let next_mark = rustix::process::getrlimit(Resource::Locks).maximum.unwrap_or(1 << 30);
        Ok(Self {
            env: std::env::vars_os().collect(),
            shell: None,
            working_copy: PathBuf::new(),
            child_signals,
            next_mark,
        })
    }

    /// Adds to the image's variables, and says whether the image has a shell.
    pub fn set_env(&mut self, env: Vec<(String, String)>, working_copy: &str) -> bool {
        self.working_copy = working_copy.into();
        // Looked up first, so that neither the request's PATH nor the agent's files can replace it.
        self.shell = ["bash", "/bin/bash", "sh", "/bin/sh"].into_iter().find_map(|name| self.find(name));
        // Without it, bash starts by looking for uid 1000 in the user database.
        self.env.extend(self.shell.clone().map(|shell| ("SHELL".into(), shell.into())));
        self.env.extend(env.into_iter().map(|(name, value)| (name.into(), value.into())));
        self.shell.is_some()
    }

    pub fn shell(&self) -> Option<PathBuf> {
        self.shell.clone()
    }

    pub fn home(&self) -> PathBuf {
        self.env.get(&OsString::from("HOME")).map(PathBuf::from).unwrap_or_default()
    }

    pub fn find(&self, name: &str) -> Option<PathBuf> {
        let runs = |path: &PathBuf| path.is_file() && rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok();
        if name.contains('/') {
            return Some(self.working_copy.join(name)).filter(runs);
        }
        let directories = std::env::split_paths(self.env.get(&OsString::from("PATH"))?);
        directories.map(|directory| self.working_copy.join(directory).join(name)).find(runs)
    }

    /// `std::process::Command` waits for the child to reach `exec`, and a background job could stop it before that.
    pub fn spawn(&mut self, program: &Path, argv: &[String], stdio: &Stdio) -> io::Result<Child> {
        let program = CString::new(program.as_os_str().as_bytes())?;
        let argv = argv.iter().map(|argument| CString::new(argument.as_str())).collect::<Result<Vec<_>, _>>()?;
        let env = self.env.iter().map(|(name, value)| CString::new([name.as_bytes(), value.as_bytes()].join(&b'=')));
        let env = env.collect::<Result<Vec<_>, _>>()?;
        let pointers = |strings: &[CString]| -> Vec<_> {
            strings.iter().map(|string| string.as_ptr()).chain([std::ptr::null()]).collect()
        };
        let (argv_pointers, env_pointers) = (pointers(&argv), pointers(&env));
        let (exec_error, report) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        self.next_mark -= 1;
        // SAFETY: the guest has one thread, so the child may run any code.
        let pid = checked(unsafe { libc::fork() })?;
        if pid == 0 {
            let error = become_agent(stdio, self.next_mark, &self.working_copy).err().unwrap_or_else(|| {
                // SAFETY: both arrays end in a null and point into strings that are still alive.
                unsafe { libc::execve(program.as_ptr(), argv_pointers.as_ptr(), env_pointers.as_ptr()) };
                io::Error::last_os_error()
            });
            fail(&report, &error);
        }
        Ok(Child { pid, mark: self.next_mark, exec_error: exec_error.into() })
    }

    pub fn exits(&self) -> PollFd<'_> {
        PollFd::new(&self.child_signals, PollFlags::IN)
    }

    /// Bounded, since a fork bomb supplies orphans for ever.
    pub fn reap(&mut self) -> Vec<Exit> {
        let _ = self.child_signals.read(&mut [0; 1024]);
        std::iter::from_fn(|| wait(libc::WNOHANG)).take(1024).collect()
    }
}

fn become_agent(stdio: &Stdio, mark: u64, working_copy: &Path) -> io::Result<()> {
    rustix::stdio::dup2_stdin(stdio.input)?;
    rustix::stdio::dup2_stdout(stdio.output)?;
    rustix::stdio::dup2_stderr(stdio.output)?;
    if let Some(script) = stdio.script {
        rustix::io::fcntl_setfd(script, rustix::io::FdFlags::empty())?;
    }
    rustix::process::setsid()?;
    if stdio.is_terminal {
        rustix::process::ioctl_tiocsctty(stdio.input)?;
    }
    // Only now that the stream is closed: the next write needs a dumpable process.
    rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable)?;
    fs::write("/proc/self/oom_score_adj", "1000")?;
    // Within the sandbox's CPU quota, the guest goes first.
    rustix::process::setpriority_process(None, 19)?;
    // Linux no longer enforces this limit, every descendant inherits it and none can raise it. So it marks a
    // command's process tree even after `setsid` and a double fork.
    rustix::process::setrlimit(Resource::Locks, Rlimit { current: Some(mark), maximum: Some(mark) })?;
    rustix::process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    // SAFETY: the set is initialised by `sigemptyset`; the calls undo what the guest and Rust's runtime set up.
    unsafe {
        let mut none = std::mem::zeroed();
        libc::sigemptyset(&mut none);
        libc::sigprocmask(libc::SIG_SETMASK, &none, std::ptr::null_mut());
        libc::signal(libc::SIGPIPE, libc::SIG_DFL);
    }
    if let Err(error) = std::env::set_current_dir(working_copy) {
        // The command still runs, since it may be the one that mends this.
        let warning = format!("[cannot enter {}: {error}; running in /]\n", working_copy.display());
        rustix::io::write(stdio.output, warning.as_bytes())?;
    }
    Ok(())
}

fn fail(report: &OwnedFd, error: &io::Error) -> ! {
    let _ = rustix::io::write(report, error.to_string().as_bytes());
    // SAFETY: ends the forked child without running the guest's destructors.
    unsafe { libc::_exit(127) }
}

impl Child {
    /// The exit status, if this child is among `exits`, or why it never ran.
    pub fn status(&mut self, exits: &[Exit]) -> Option<io::Result<i32>> {
        let (_, status) = exits.iter().find(|(pid, _)| *pid == self.pid)?;
        let mut reason = [0; 256];
        Some(match self.exec_error.read(&mut reason) {
            Ok(count @ 1..) => Err(io::Error::other(String::from_utf8_lossy(&reason[..count]))),
            _ => Ok(*status),
        })
    }

    /// Kills the child and all that it started. Jobs of earlier commands live on.
    pub fn kill_tree(&self) {
        // Nothing can fork its way past the walk while everything is stopped.
        signal(-1, libc::SIGSTOP);
        let mut killed = Vec::new();
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        for pid in entries.filter_map(|entry| entry.file_name().to_str()?.parse::<i32>().ok()) {
            let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
            // SAFETY: `limit` is valid for writing, and a null new limit only reads.
            let read = unsafe { libc::prlimit(pid, libc::RLIMIT_LOCKS, std::ptr::null(), &mut limit) };
            if read == 0 && limit.rlim_max <= self.mark {
                signal(pid, libc::SIGKILL);
                killed.push(pid);
            }
        }
        // Until they are reaped, they still count against the pids limit.
        for _ in 0..1000 {
            while wait(libc::WNOHANG).is_some() {}
            if !killed.iter().any(|pid| Path::new(&format!("/proc/{pid}")).exists()) {
                break;
            }
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        signal(-1, libc::SIGCONT);
    }
}

/// Returns once every other process is dead.
pub fn kill_all() {
    signal(-1, libc::SIGKILL);
    while wait(0).is_some() {}
}

fn signal(pid: i32, signal: i32) {
    // SAFETY: no memory is involved.
    unsafe { libc::kill(pid, signal) };
}

fn wait(flags: i32) -> Option<Exit> {
    let mut raw = 0;
    // SAFETY: `raw` is valid for writing.
    let pid = unsafe { libc::waitpid(-1, &mut raw, flags | libc::__WALL) };
    let status = ExitStatus::from_raw(raw);
    (pid > 0).then(|| (pid, status.code().unwrap_or(128 + status.signal().unwrap_or(0))))
}

fn checked(result: i32) -> io::Result<i32> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
