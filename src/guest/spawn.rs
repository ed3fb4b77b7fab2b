//! Starts a program of the agent's or the verifier's.

use std::ffi::{CString, OsStr, c_char};
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use pier_bridge::frames::Prepare;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{DumpableBehavior, Resource, Rlimit};

use crate::harden;
use crate::processes::{self, Exit};
use crate::users::{User, Users};
use crate::variables::{Variables, find_program};

#[derive(Default)]
pub struct Spawner {
    pub variables: Variables,
    /// `None` where the agent has the guest's own uid.
    pub agent_user: Option<User>,
    /// The most that a new program may write to one file, where only the guest holds the storage limit.
    pub max_file_bytes: Option<u64>,
    users: Users,
    working_copy: PathBuf,
    last_mark: u64,
}

pub struct Invocation<'a> {
    pub argv: &'a [String],
    /// Where `argv[0]` is not what is to be looked up.
    pub path: Option<&'a Path>,
    pub env: &'a [(String, String)],
    /// `None` for the agent's.
    pub user: Option<&'a str>,
    pub input: BorrowedFd<'a>,
    pub output: BorrowedFd<'a>,
    /// Stays open in the child.
    pub script: Option<BorrowedFd<'a>>,
    pub on_terminal: bool,
}

pub struct Child {
    pid: i32,
    mark: u64,
    exec_error: File,
}

impl Spawner {
    pub fn new(prepare: &Prepare) -> io::Result<Self> {
        let users = if prepare.user.is_some() { Users::read() } else { Users::default() };
        Ok(Self {
            variables: Variables::new(prepare, &users.find("0")?.home),
            agent_user: prepare.user.as_deref().map(|user| users.find(user)).transpose()?,
            max_file_bytes: None,
            users,
            working_copy: prepare.places.working_copy.as_str().into(),
            last_mark: rustix::process::getrlimit(Resource::Locks).maximum.unwrap_or(1 << 30),
        })
    }

    pub fn home(&self) -> PathBuf {
        let mut variables = self.variables.for_program(self.agent_user.as_ref(), &[]);
        variables.remove(OsStr::new("HOME")).unwrap_or_default().into()
    }

    /// Runs `work` with no more rights to files than the agent has.
    pub fn as_agent<T>(&self, work: impl FnOnce() -> T) -> T {
        match &self.agent_user {
            Some(user) => user.with_file_rights(work),
            None => work(),
        }
    }

    /// `std::process::Command` waits for the child to reach `exec`, and a background job could stop it before that.
    pub fn spawn(&mut self, invocation: &Invocation) -> io::Result<Child> {
        let user = match invocation.user {
            Some(name) => Some(self.users.find(name)?),
            None => self.agent_user.clone(),
        };
        let variables = self.variables.for_program(user.as_ref(), invocation.env);
        let look_up = || find_program(invocation.argv.first()?, &variables, &self.working_copy);
        let path = invocation.path.map(Path::to_owned).or_else(look_up);
        let path = path.ok_or_else(|| io::Error::other("no such executable"))?;
        let path = CString::new(path.as_os_str().as_bytes())?;
        let argv = c_strings(invocation.argv.iter().map(|argument| argument.as_bytes().to_vec()))?;
        let env = c_strings(variables.iter().map(|(name, value)| [name.as_bytes(), value.as_bytes()].join(&b'=')))?;
        let (argv_pointers, env_pointers) = (pointers(&argv), pointers(&env));
        let (exec_error, report) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        self.last_mark -= 1;
        // SAFETY: the guest has one thread, so the child may run any code.
        match unsafe { libc::fork() } {
            ..0 => Err(io::Error::last_os_error()),
            0 => {
                if let Err(error) = self.set_up_child(invocation, user.as_ref()) {
                    fail(&report, &error);
                }
                // SAFETY: both arrays end in a null and point into strings that are still alive.
                unsafe { libc::execve(path.as_ptr(), argv_pointers.as_ptr(), env_pointers.as_ptr()) };
                fail(&report, &io::Error::last_os_error())
            }
            pid => Ok(Child { pid, mark: self.last_mark, exec_error: exec_error.into() }),
        }
    }

    fn set_up_child(&self, invocation: &Invocation, user: Option<&User>) -> io::Result<()> {
        connect_stdio(invocation)?;
        // Only now that the stream is closed: the next write needs a dumpable process.
        rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable)?;
        fs::write("/proc/self/oom_score_adj", "1000")?;
        // Within the sandbox's CPU quota, the guest goes first.
        rustix::process::setpriority_process(None, 19)?;
        // Linux no longer enforces this limit, every descendant inherits it and none can raise it. So it marks a
        // command's process tree even after `setsid` and a double fork.
        set_limit(Resource::Locks, self.last_mark)?;
        set_limit(Resource::Core, 0)?;
        reset_signals();
        if let Some(bytes) = self.max_file_bytes {
            set_limit(Resource::Fsize, bytes)?;
            // SAFETY: ignoring a signal has no preconditions. The write then fails, as it would on a full disk.
            unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
            harden::forbid_fallocate()?;
        }
        if let Some(user) = user {
            // Otherwise it could not open /dev/stdout.
            std::os::unix::fs::fchown(invocation.output, Some(user.uid), None)?;
            user.become_it()?;
        }
        if let Err(error) = std::env::set_current_dir(&self.working_copy) {
            // The command still runs, since it may be the one that mends this.
            let warning = format!("[cannot enter {}: {error}; running in /]\n", self.working_copy.display());
            rustix::io::write(invocation.output, warning.as_bytes())?;
        }
        Ok(())
    }
}

fn c_strings(strings: impl Iterator<Item = Vec<u8>>) -> io::Result<Vec<CString>> {
    strings.map(|bytes| Ok(CString::new(bytes)?)).collect()
}

fn pointers(strings: &[CString]) -> Vec<*const c_char> {
    strings.iter().map(|string| string.as_ptr()).chain([std::ptr::null()]).collect()
}

fn connect_stdio(invocation: &Invocation) -> io::Result<()> {
    rustix::stdio::dup2_stdin(invocation.input)?;
    rustix::stdio::dup2_stdout(invocation.output)?;
    rustix::stdio::dup2_stderr(invocation.output)?;
    if let Some(script) = invocation.script {
        rustix::io::fcntl_setfd(script, rustix::io::FdFlags::empty())?;
    }
    rustix::process::setsid()?;
    if invocation.on_terminal {
        rustix::process::ioctl_tiocsctty(invocation.output)?;
    }
    Ok(())
}

fn set_limit(resource: Resource, value: u64) -> io::Result<()> {
    Ok(rustix::process::setrlimit(resource, Rlimit { current: Some(value), maximum: Some(value) })?)
}

/// Undoes what the guest and Rust's runtime set up.
fn reset_signals() {
    // SAFETY: the set is initialised by `sigemptyset`.
    unsafe {
        let mut none = std::mem::zeroed();
        libc::sigemptyset(&mut none);
        libc::sigprocmask(libc::SIG_SETMASK, &none, std::ptr::null_mut());
        libc::signal(libc::SIGPIPE, libc::SIG_DFL);
    }
}

fn fail(report: &OwnedFd, error: &io::Error) -> ! {
    let _ = rustix::io::write(report, error.to_string().as_bytes());
    // SAFETY: ends the forked child without running the guest's destructors.
    unsafe { libc::_exit(127) }
}

impl Child {
    /// The exit status, if this child is among `exits`, or why it never ran.
    pub fn status(&mut self, exits: &[Exit]) -> Option<io::Result<i32>> {
        let exit = exits.iter().find(|exit| exit.pid == self.pid)?;
        let mut reason = [0; 256];
        Some(match self.exec_error.read(&mut reason) {
            Ok(count @ 1..) => Err(io::Error::other(String::from_utf8_lossy(&reason[..count]))),
            _ => Ok(exit.status),
        })
    }

    /// Kills the child and all that it started. Jobs of earlier commands live on.
    pub fn kill_tree(&self) {
        processes::kill_marked(self.mark);
    }
}
