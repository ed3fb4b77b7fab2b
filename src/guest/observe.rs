//! Reads the sandbox's limits and counters back from the kernel, under cgroup v2 or v1.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use pier_bridge::frames::{Observed, Places, Vitals};
use rustix::fs::{StatVfsMountFlags, statfs, statvfs};

const CGROUP: &str = "/sys/fs/cgroup";

pub fn sandbox(has_shell: bool, places: &Places) -> Observed {
    let status = read("/proc/self/status");
    let memory_bytes = cgroup_number("memory.max", "memory/memory.limit_in_bytes").unwrap_or(0);
    Observed {
        uid: rustix::process::geteuid().as_raw(),
        gid: rustix::process::getegid().as_raw(),
        unprivileged: ["CapEff:", "CapPrm:", "CapBnd:"].iter().all(|name| field(&status, name) == Some(0))
            && field(&status, "NoNewPrivs:") == Some(1),
        root_read_only: read_only("/"),
        package_read_only: read_only(&places.package),
        submission_tmpfs_bytes: tmpfs_bytes(places.submission()),
        scratch_tmpfs_bytes: tmpfs_bytes(&places.scratch),
        only_loopback: only_loopback(),
        cpus: cpus().unwrap_or(0.0),
        memory_bytes,
        swapless: field(&read("/proc/meminfo"), "SwapTotal:") == Some(0)
            || cgroup("memory.swap.max").trim() == "0"
            || cgroup("memory/memory.memsw.limit_in_bytes").trim().parse() == Ok(memory_bytes),
        pids: cgroup_number("pids.max", "pids/pids.max").unwrap_or(0),
        has_shell,
    }
}

pub fn vitals(places: &Places) -> Vitals {
    let free = |path: &str| statvfs(path).map_or(0, |stats| stats.f_bavail * stats.f_frsize);
    Vitals {
        peak_memory_bytes: cgroup_number("memory.peak", "memory/memory.max_usage_in_bytes"),
        submission_free_bytes: free(places.submission()),
        scratch_free_bytes: free(&places.scratch),
    }
}

/// Read for every answer, so the file stays open.
pub fn oom_kills() -> u64 {
    static EVENTS: LazyLock<Option<File>> = LazyLock::new(|| {
        ["memory.events", "memory/memory.oom_control"]
            .iter()
            .find_map(|file| File::open(format!("{CGROUP}/{file}")).ok())
    });
    let mut text = [0; 512];
    let length = EVENTS.as_ref().and_then(|events| events.read_at(&mut text, 0).ok()).unwrap_or(0);
    field(&String::from_utf8_lossy(&text[..length]), "oom_kill ").unwrap_or(0)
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
    text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
}
