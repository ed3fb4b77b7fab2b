//! Reads the sandbox's limits and counters back from the kernel, under cgroup v2 or v1.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::sync::LazyLock;
use std::time::Duration;

use pier_bridge::frames::{Observed, Places};
use rustix::fs::{StatVfsMountFlags, statfs, statvfs};

const CGROUP: &str = "/sys/fs/cgroup";
const GUESTS_OOM_SCORE: &str = "/proc/1/oom_score_adj";

/// What depends on the agent's user is left for the caller to fill in.
pub fn sandbox(places: &Places) -> Observed {
    let status = read("/proc/self/status");
    let capabilities = |name| word_after(&status, name).and_then(|hex| u64::from_str_radix(hex, 16).ok());
    let all_capabilities = ["CapEff:", "CapPrm:", "CapBnd:"].map(|name| capabilities(name).unwrap_or(u64::MAX));
    let memory_bytes = cgroup_number("memory.max", "memory/memory.limit_in_bytes").unwrap_or(0);
    Observed {
        uid: rustix::process::geteuid().as_raw(),
        gid: rustix::process::getegid().as_raw(),
        capabilities: all_capabilities.into_iter().fold(0, |all, set| all | set),
        no_new_privileges: field(&status, "NoNewPrivs:") == Some(1),
        root_read_only: read_only("/"),
        package_read_only: read_only(&places.package),
        guest_proc_read_only: read_only(GUESTS_OOM_SCORE) || is_masked(GUESTS_OOM_SCORE),
        submission_tmpfs_bytes: tmpfs_bytes(places.submission()),
        scratch_tmpfs_bytes: tmpfs_bytes(&places.scratch),
        only_loopback: only_loopback(),
        cpus: cpus().unwrap_or(0.0),
        memory_bytes,
        swapless: field(&read("/proc/meminfo"), "SwapTotal:") == Some(0)
            || cgroup("memory.swap.max").trim() == "0"
            || cgroup("memory/memory.memsw.limit_in_bytes").trim().parse() == Ok(memory_bytes),
        pids: cgroup_number("pids.max", "pids/pids.max").unwrap_or(0),
        ..Observed::default()
    }
}

pub fn peak_memory_bytes() -> Option<u64> {
    cgroup_number("memory.peak", "memory/memory.max_usage_in_bytes")
}

/// Whether the kernel says that the sandbox's own limit never ran out. It stands in for the peak, which cgroup v2
/// lacks before Linux 5.19.
pub fn memory_limit_sufficed() -> bool {
    // Podman sets this variable, and sets the limit on a parent cgroup too, which then gets the count.
    let is_counted_here = std::env::var_os("container").is_none();
    is_counted_here && peak_memory_bytes().is_none() && field(&cgroup("memory.events"), "oom ") == Some(0)
}

/// A write that failed leaves part of a block, so "full" is under 1 MiB free.
pub fn is_full(path: &str) -> bool {
    statvfs(path).is_ok_and(|stats| stats.f_bavail * stats.f_frsize < 1 << 20)
}

pub fn oom_kills() -> u64 {
    static EVENTS: LazyLock<Counter> = LazyLock::new(|| Counter::open("memory.events", "memory/memory.oom_control"));
    field(&EVENTS.read(), "oom_kill ").unwrap_or(0)
}

/// By all of the sandbox's processes, the dead ones too.
pub fn cpu_used() -> Option<Duration> {
    static USAGE: LazyLock<Counter> = LazyLock::new(|| Counter::open("cpu.stat", "cpuacct/cpuacct.usage"));
    let text = USAGE.read();
    let v2 = field(&text, "usage_usec ").map(Duration::from_micros);
    v2.or_else(|| text.trim().parse().ok().map(Duration::from_nanos))
}

/// A file of the cgroup that is read for every command, and so stays open.
struct Counter(Option<File>);

impl Counter {
    fn open(v2: &str, v1: &str) -> Self {
        Self([v2, v1].iter().find_map(|file| File::open(format!("{CGROUP}/{file}")).ok()))
    }

    fn read(&self) -> String {
        let mut text = [0; 512];
        let length = self.0.as_ref().and_then(|file| file.read_at(&mut text, 0).ok()).unwrap_or(0);
        String::from_utf8_lossy(&text[..length]).into_owned()
    }
}

fn cpus() -> Option<f64> {
    let v2 = cgroup("cpu.max");
    let both = if v2.is_empty() { cgroup("cpu/cpu.cfs_quota_us") + &cgroup("cpu/cpu.cfs_period_us") } else { v2 };
    let mut numbers = both.split_whitespace().map(|word| word.parse::<u32>().ok().map(f64::from));
    Some(numbers.next()?? / numbers.next()??)
}

/// Some kernels put idle tunnel devices in every namespace, so this looks at routes and addresses, not at names.
fn only_loopback() -> bool {
    let no_v4_route = fs::read_to_string("/proc/net/route").is_ok_and(|routes| routes.lines().count() <= 1);
    no_v4_route && read("/proc/net/if_inet6").lines().all(|address| address.ends_with(" lo"))
}

fn read_only(path: &str) -> bool {
    statvfs(path).is_ok_and(|stats| stats.f_flag.contains(StatVfsMountFlags::RDONLY))
}

/// A runtime masks a file by mounting /dev/null over it.
fn is_masked(path: &str) -> bool {
    fs::metadata(path).is_ok_and(|file| file.file_type().is_char_device())
}

fn tmpfs_bytes(path: &str) -> u64 {
    let tmpfs = statfs(path).ok().filter(|stats| stats.f_type as u64 == libc::TMPFS_MAGIC as u64);
    tmpfs.map_or(0, |stats| stats.f_blocks * stats.f_bsize as u64)
}

fn cgroup_number(v2: &str, v1: &str) -> Option<u64> {
    [v2, v1].into_iter().find_map(|file| cgroup(file).trim().parse().ok())
}

fn cgroup(file: &str) -> String {
    read(&format!("{CGROUP}/{file}"))
}

fn read(path: &str) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

fn field(text: &str, name: &str) -> Option<u64> {
    word_after(text, name)?.parse().ok()
}

fn word_after<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()
}
