//! Keeps the agent, which has the guest's uid, from reaching the guest.

use std::collections::BTreeMap;
use std::io;

use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use seccompiler::SeccompCmpArgLen::Dword;
use seccompiler::SeccompCmpOp::{Eq, Ne};
use seccompiler::{BackendError, BpfProgram, SeccompAction, SeccompCondition, SeccompFilter, SeccompRule};

/// The same calls are reachable through the x32 ABI with this bit set.
const X32: i64 = 0x4000_0000;
const IOPRIO_WHO_PROCESS: u64 = 1;

pub fn protect_from_agent() -> io::Result<()> {
    // Otherwise /proc/1/fd and ptrace hand the stream to the agent.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    // PID 1 only receives signals that it has a handler for, and Rust's runtime installs these two.
    for signal in [libc::SIGSEGV, libc::SIGBUS] {
        // SAFETY: restoring a default action has no preconditions.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    seccompiler::apply_filter(&filter().map_err(io::Error::other)?).map_err(io::Error::other)
}

/// Denies the calls that change another process's limits or scheduling, when they would include PID 1.
fn filter() -> Result<BpfProgram, BackendError> {
    let rule =
        |argument, operator, value| SeccompRule::new(vec![SeccompCondition::new(argument, Dword, operator, value)?]);
    let mut rules = BTreeMap::new();
    for call in [
        libc::SYS_prlimit64,
        libc::SYS_sched_setaffinity,
        libc::SYS_sched_setattr,
        libc::SYS_sched_setparam,
        libc::SYS_sched_setscheduler,
    ] {
        rules.insert(call, vec![rule(0, Eq, 1)?]);
    }
    // These two can also aim at a whole group or user.
    for (call, one_process) in [(libc::SYS_setpriority, 0), (libc::SYS_ioprio_set, IOPRIO_WHO_PROCESS)] {
        rules.insert(call, vec![rule(0, Ne, one_process)?, rule(1, Eq, 1)?]);
    }
    rules.extend(rules.clone().into_iter().map(|(call, rules)| (call | X32, rules)));
    let denied = SeccompAction::Errno(libc::EPERM as u32);
    SeccompFilter::new(rules, SeccompAction::Allow, denied, std::env::consts::ARCH.try_into()?)?.try_into()
}
