//! Compares what the guest saw with what was asked for. An engine drops a limit that it cannot enforce with only a warning.

use super::plan::Plan;
use super::spec::ROOT_CAPABILITIES;
use crate::contract::{Effective, Fault, MIB, OurFailure};
use crate::frames::{Observed, Places, WORKSPACE};

pub const DELEGATE: &str = "a rootless engine needs cgroup v2, and `Delegate=cpu memory pids` under `[Service]` in \
                            /etc/systemd/system/user@.service.d/delegate.conf, followed by a reboot";

pub fn effective(seen: &Observed, places: &Places) -> Effective {
    let known = |holds: bool, name: &str| if holds { name } else { "unknown" }.to_owned();
    let tmpfs_mb = seen.submission_tmpfs_bytes / MIB + seen.scratch_tmpfs_bytes / MIB;
    Effective {
        uid: seen.uid,
        gid: seen.gid,
        workspace_read_only: seen.package_read_only && places.package == WORKSPACE,
        root_read_only: seen.root_read_only,
        scratch_mount_kind: known(seen.scratch_tmpfs_bytes > 0, "tmpfs"),
        scratch_quota_mb: seen.scratch_tmpfs_bytes / MIB,
        network_policy: known(seen.only_loopback, "network-none-no-egress-allowlist"),
        cpu_limit: seen.cpus,
        memory_limit_mb: seen.memory_bytes / MIB,
        pids_limit: seen.pids,
        storage_limit_mb: if places.in_place { seen.disk_bytes / MIB } else { tmpfs_mb },
        ..Effective::default()
    }
}

pub fn verify(seen: &Observed, plan: &Plan) -> Result<(), OurFailure> {
    let limits = &plan.limits;
    let bytes = |mb: u32| u64::from(mb) * MIB;
    let mut promises = vec![
        ("no new privileges", seen.no_new_privileges),
        ("no network", seen.only_loopback),
        // The kernel counts in microseconds of each 100 ms, and systemd rounds up to a whole percent.
        ("limits.cpu", (limits.cpu - 2e-5..limits.cpu + 0.01).contains(&seen.cpus)),
        ("limits.memory_mb", seen.memory_bytes == bytes(limits.memory_mb)),
        ("no swap", seen.swapless),
        ("limits.pids", seen.pids == u64::from(limits.pids)),
    ];
    if plan.places.in_place {
        let roots_own = ROOT_CAPABILITIES.iter().fold(0, |all, (_, number)| all | 1 << number);
        promises.extend([
            ("only the capabilities for files and users", seen.capabilities == roots_own),
            ("the guest's protection from root", seen.guest_proc_read_only),
        ]);
    } else {
        promises.extend([
            ("uid and gid 1000", (seen.uid, seen.gid) == (1000, 1000)),
            ("no capabilities", seen.capabilities == 0),
            ("a read-only root", seen.root_read_only),
            ("a read-only package", seen.package_read_only),
            ("the size of the working copy", seen.submission_tmpfs_bytes == bytes(limits.submission_mb())),
            ("the size of the scratch space", seen.scratch_tmpfs_bytes == bytes(limits.scratch_mb())),
        ]);
    }
    let broken: Vec<_> = promises.into_iter().filter(|(_, holds)| !holds).map(|(promise, _)| promise).collect();
    if broken.is_empty() {
        return Ok(());
    }
    let mut remedy = "`docker info` lists what it lacks, and `pier-bridge qualify` tests it".to_owned();
    if broken.iter().any(|promise| promise.starts_with("limits.")) {
        remedy = format!("{remedy}; {DELEGATE}");
    }
    Err(OurFailure::Fault(Fault::SandboxFailure, format!("the engine did not enforce {}; {remedy}", broken.join(", "))))
}
