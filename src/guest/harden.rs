//! Keeps the agent, which has the guest's uid, from reaching the guest.

use std::collections::BTreeMap;
use std::io;

use rustix::process::{DumpableBehavior, Resource, Rlimit, getrlimit, set_dumpable_behavior, setrlimit};
use seccompiler::SeccompCmpArgLen::Dword;
use seccompiler::SeccompCmpOp::{Eq, Ne};
use seccompiler::{BackendError, BpfProgram, SeccompAction, SeccompCondition, SeccompFilter, SeccompRule, sock_filter};

/// The same calls are reachable through the x32 ABI with this bit set.
const X32: i64 = 0x4000_0000;
/// Some programs close every possible descriptor, one by one, so more would slow them down.
const OPEN_FILES: u64 = 1 << 20;
const IOPRIO_WHO_PROCESS: u64 = 1;
/// The 32-bit ABI that this machine also runs: i386 or ARM, as `AUDIT_ARCH_*`.
const ARCH_32: u32 = if cfg!(target_arch = "aarch64") { 0x4000_0028 } else { 0x4000_0003 };

/// A system call's numbers.
struct Call {
    native: i64,
    i386: i64,
    arm: i64,
}

const PRLIMIT: Call = Call { native: libc::SYS_prlimit64, i386: 340, arm: 369 };
const SET_AFFINITY: Call = Call { native: libc::SYS_sched_setaffinity, i386: 241, arm: 241 };
const SET_ATTR: Call = Call { native: libc::SYS_sched_setattr, i386: 351, arm: 380 };
const SET_PARAM: Call = Call { native: libc::SYS_sched_setparam, i386: 154, arm: 154 };
const SET_SCHEDULER: Call = Call { native: libc::SYS_sched_setscheduler, i386: 156, arm: 156 };
const SET_PRIORITY: Call = Call { native: libc::SYS_setpriority, i386: 97, arm: 97 };
const SET_IO_PRIORITY: Call = Call { native: libc::SYS_ioprio_set, i386: 289, arm: 314 };
const FALLOCATE: Call = Call { native: libc::SYS_fallocate, i386: 324, arm: 352 };

/// A call is denied if any of its rules matches, or if it has none.
type Denied = Vec<(Call, Vec<SeccompRule>)>;

pub fn protect_from_agent() -> io::Result<()> {
    // Otherwise /proc/1/fd and ptrace hand the stream to the agent.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    // PID 1 only receives signals that it has a handler for, and Rust's runtime installs these two.
    for signal in [libc::SIGSEGV, libc::SIGBUS] {
        // SAFETY: restoring a default action has no preconditions.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    allow_many_open_files()?;
    deny(&calls_aimed_at_the_guest().map_err(io::Error::other)?, libc::EPERM)
}

/// Docker 29 starts a container with 1,024, which an agent's connections or directories could use up.
/// Commands inherit the limit, and so get much the same on every engine.
fn allow_many_open_files() -> io::Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = maximum.map_or(OPEN_FILES, |maximum| maximum.min(OPEN_FILES));
    Ok(setrlimit(Resource::Nofile, Rlimit { current: Some(current), maximum })?)
}

/// It takes any amount of disk faster than anyone can watch. Programs then write the bytes out instead.
pub fn forbid_fallocate() -> io::Result<()> {
    deny(&vec![(FALLOCATE, Vec::new())], libc::EOPNOTSUPP)
}

/// The calls that change another process's limits or scheduling, when they would include PID 1.
fn calls_aimed_at_the_guest() -> Result<Denied, BackendError> {
    let rule =
        |argument, operator, value| SeccompRule::new(vec![SeccompCondition::new(argument, Dword, operator, value)?]);
    let mut denied = Vec::new();
    for call in [PRLIMIT, SET_AFFINITY, SET_ATTR, SET_PARAM, SET_SCHEDULER] {
        denied.push((call, vec![rule(0, Eq, 1)?]));
    }
    // These two can also aim at a whole group or user.
    for (call, one_process) in [(SET_PRIORITY, 0), (SET_IO_PRIORITY, IOPRIO_WHO_PROCESS)] {
        denied.push((call, vec![rule(0, Ne, one_process)?, rule(1, Eq, 1)?]));
    }
    Ok(denied)
}

/// Also sets `no_new_privs`.
fn deny(denied: &Denied, errno: i32) -> io::Result<()> {
    let mut native = compile(denied, errno, |call| vec![call.native, call.native | X32])?;
    let mut bits_32 =
        compile(denied, errno, |call| vec![if cfg!(target_arch = "aarch64") { call.arm } else { call.i386 }])?;
    // seccompiler knows no 32-bit ABI. Its programs start: load the ABI, skip one if it is ours, kill.
    // So the first one's kill becomes a jump to the second, which is made to expect the other ABI.
    let past_native = native.len() as u32 - 3;
    native[2] = sock_filter { code: (libc::BPF_JMP | libc::BPF_JA) as u16, jt: 0, jf: 0, k: past_native };
    bits_32[1].k = ARCH_32;
    native.extend(bits_32);
    seccompiler::apply_filter(&native).map_err(io::Error::other)
}

fn compile(denied: &Denied, errno: i32, numbers: impl Fn(&Call) -> Vec<i64>) -> io::Result<BpfProgram> {
    let mut by_number = BTreeMap::new();
    for (call, rules) in denied {
        by_number.extend(numbers(call).into_iter().map(|number| (number, rules.clone())));
    }
    let architecture = std::env::consts::ARCH.try_into().map_err(io::Error::other)?;
    let filter = SeccompFilter::new(by_number, SeccompAction::Allow, SeccompAction::Errno(errno as u32), architecture);
    filter.and_then(BpfProgram::try_from).map_err(io::Error::other)
}
