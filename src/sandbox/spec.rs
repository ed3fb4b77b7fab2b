//! What the engine is asked to create.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Result, ensure};
use bollard::models::{
    ContainerCreateBody, HealthConfig, HostConfig, HostConfigCgroupnsModeEnum, HostConfigLogConfig, Mount, MountType,
    MountVolumeOptions,
};

use super::daemon::Daemon;
use super::image::Image;
use super::plan::Plan;
use crate::contract::{MIB, Package};
use crate::frames::{GUEST, LOGS};

/// For `archive.rs`.
pub use crate::frames::HOSTNAME;

const BASE: &str = "/.pier";
/// What root needs to own files, change users and end its users' processes, with each one's number.
pub const ROOT_CAPABILITIES: [(&str, u32); 7] =
    [("CHOWN", 0), ("DAC_OVERRIDE", 1), ("FOWNER", 3), ("FSETID", 4), ("KILL", 5), ("SETGID", 6), ("SETUID", 7)];
/// Docker's own list, which ours replaces.
const READ_ONLY_PROC: [&str; 5] = ["/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"];
/// Under a read-only root, Podman makes these writable unless something else is mounted there.
const PODMANS_WRITABLE: [&str; 2] = ["/run", "/var/tmp"];
/// The files through which root could have the guest killed first.
const GUESTS_OOM_SCORE: [&str; 4] =
    ["/proc/1/oom_adj", "/proc/1/oom_score_adj", "/proc/1/task/1/oom_adj", "/proc/1/task/1/oom_score_adj"];

/// The volume that all sandboxes share.
pub struct BaseVolume {
    pub name: String,
    /// Where the engine keeps it.
    pub mountpoint: String,
}

pub fn fresh_name(prefix: &str) -> String {
    format!("{prefix}-{:032x}", fastrand::u128(..))
}

pub fn sandbox(daemon: &Daemon, plan: &Plan, base: &BaseVolume, package_volume: Option<&str>) -> ContainerCreateBody {
    let limits = &plan.limits;
    let in_place = plan.places.in_place;
    let memory = Some(i64::from(limits.memory_mb) * MIB as i64);
    let read_only_proc = READ_ONLY_PROC.into_iter().chain(GUESTS_OOM_SCORE).map(String::from).collect();
    // Podman ignores `ReadonlyPaths`.
    let masks = vec![format!("mask={}", GUESTS_OOM_SCORE.join(":"))];
    let host_config = HostConfig {
        // Podman tells of an OOM kill only while it has the container.
        auto_remove: Some(!daemon.is_podman()),
        cap_drop: Some(vec!["ALL".into()]),
        cap_add: in_place.then(|| ROOT_CAPABILITIES.map(|(name, _)| name.into()).into()),
        readonly_paths: in_place.then_some(read_only_proc),
        // Not `no-new-privileges`, which the guest sets: from here it can make AppArmor deny every signal.
        security_opt: (in_place && daemon.is_podman()).then_some(masks),
        extra_hosts: (!daemon.binds_hosts_file()).then(|| vec![format!("{HOSTNAME}:127.0.0.1")]),
        readonly_rootfs: Some(!in_place),
        // The guest has to be PID 1, whatever the engine's default.
        init: Some(false),
        ipc_mode: Some("private".into()),
        cgroupns_mode: daemon.cgroup_v2.then_some(HostConfigCgroupnsModeEnum::PRIVATE),
        nano_cpus: Some((limits.cpu * 1e9).round() as i64),
        memory,
        // This is memory plus swap.
        memory_swap: memory,
        pids_limit: Some(limits.pids.into()),
        shm_size: Some(64 * MIB as i64),
        tmpfs: Some(tmpfs(daemon, plan)),
        ..host_config(mounts(daemon, plan, base, package_volume))
    };
    ContainerCreateBody {
        // In place, the guest is root so that it can start each program as its user.
        user: Some(if in_place { "0:0" } else { "1000:1000" }.into()),
        hostname: Some(HOSTNAME.into()),
        // This is what ends the container when the bridge dies.
        open_stdin: Some(true),
        stdin_once: Some(true),
        ..container(daemon, &plan.image, host_config)
    }
}

/// Mounts each volume under its own name.
pub fn loader(daemon: &Daemon, image: &Image, volumes: &[String]) -> ContainerCreateBody {
    let mounts = volumes.iter().map(|name| volume(daemon, name, &format!("/{name}"), Access::Writable));
    container(daemon, image, host_config(mounts.collect()))
}

fn container(daemon: &Daemon, image: &Image, host_config: HostConfig) -> ContainerCreateBody {
    ContainerCreateBody {
        image: Some(image.engine_id.clone()),
        entrypoint: Some(vec![GUEST.into()]),
        working_dir: Some("/".into()),
        healthcheck: Some(HealthConfig { test: Some(vec!["NONE".into()]), ..Default::default() }),
        // On top of mode `none`, this halves the time to start.
        network_disabled: Some(daemon.binds_hosts_file()),
        // Podman's forced removal begins with this signal, and waits.
        stop_signal: daemon.is_podman().then(|| "SIGKILL".into()),
        labels: Some(daemon.owner.labels()),
        host_config: Some(host_config),
        ..Default::default()
    }
}

fn host_config(mounts: Vec<Mount>) -> HostConfig {
    HostConfig {
        network_mode: Some("none".into()),
        // Any other driver would store the whole stream.
        log_config: Some(HostConfigLogConfig { typ: Some("none".into()), config: None }),
        mounts: Some(mounts),
        ..Default::default()
    }
}

fn mounts(daemon: &Daemon, plan: &Plan, base: &BaseVolume, package_volume: Option<&str>) -> Vec<Mount> {
    let mut mounts = vec![volume(daemon, &base.name, BASE, Access::ReadOnly)];
    if daemon.binds_hosts_file() {
        mounts.push(Mount {
            typ: Some(MountType::BIND),
            source: Some(format!("{}/hosts", base.mountpoint)),
            target: Some("/etc/hosts".into()),
            read_only: Some(true),
            ..Default::default()
        });
    }
    let Some(package_volume) = package_volume else { return mounts };
    mounts.push(volume(daemon, package_volume, &plan.places.package, Access::ReadOnly));
    // An image's `VOLUME` would be a writable hole without a size, so each is covered by a read-only copy.
    let own = own_mounts(daemon, plan);
    let is_outside = |path: &str| !own.iter().any(|own| Path::new(path).starts_with(own));
    for (index, path) in plan.image.volumes.iter().enumerate().filter(|(_, path)| is_outside(path)) {
        let name = format!("{}-{}-{index}", base.name, &plan.image.id.hex()[..12]);
        mounts.push(volume(daemon, &name, path, Access::ImageContent));
    }
    mounts
}

enum Access {
    ReadOnly,
    Writable,
    /// Read-only, and filled with what the image has at that path.
    ImageContent,
}

fn volume(daemon: &Daemon, name: &str, target: &str, access: Access) -> Mount {
    let no_copy = Some(!matches!(access, Access::ImageContent));
    Mount {
        typ: Some(MountType::VOLUME),
        source: Some(name.into()),
        target: Some(target.into()),
        read_only: Some(!matches!(access, Access::Writable)),
        volume_options: Some(MountVolumeOptions { no_copy, labels: Some(daemon.owner.labels()), ..Default::default() }),
        ..Default::default()
    }
}

/// Of a sandbox with a read-only root.
fn own_mounts<'a>(daemon: &Daemon, plan: &'a Plan) -> Vec<&'a str> {
    let places = &plan.places;
    let mut own = vec![BASE, &places.package, places.submission(), "/submission", &places.scratch];
    own.extend(["/tmp", LOGS, "/dev/shm"]);
    if daemon.is_podman() {
        own.extend(PODMANS_WRITABLE);
    }
    own
}

fn tmpfs(daemon: &Daemon, plan: &Plan) -> HashMap<String, String> {
    let Plan { places, limits, .. } = plan;
    // Podman would fill each with what the image has there, and its `U` stands for the container's user.
    let (empty, agents) = if daemon.is_podman() { (",notmpcopyup", "U") } else { ("", "uid=1000,gid=1000") };
    if places.in_place {
        return HashMap::from([(LOGS.into(), format!("size=32m,noexec,mode=1777{empty}"))]);
    }
    let mut mounts = HashMap::new();
    let read_only = format!("ro,size=4k,mode=755{empty}");
    if daemon.is_podman() {
        mounts.extend(PODMANS_WRITABLE.map(|path| (path.into(), read_only.clone())));
    }
    // A `VOLUME` inside one of our own mounts cannot be taken away, only made an empty, read-only directory.
    for path in &plan.image.volumes {
        if own_mounts(daemon, plan).iter().any(|own| path != own && Path::new(path).starts_with(own)) {
            mounts.insert(path.clone(), read_only.clone());
        }
    }
    let mut add = |path: &str, options: String| mounts.insert(path.into(), format!("{options},{agents}{empty}"));
    if places.links_usual_working_copy() {
        add("/submission", "size=4k,mode=755".into());
    }
    add(places.submission(), format!("size={}m,exec,mode=755", limits.submission_mb()));
    add(&places.scratch, format!("size={}m,exec,mode=755", limits.scratch_mb()));
    add("/tmp", format!("size={}m,exec,mode=1777", limits.scratch_mb()));
    add(LOGS, "size=32m,noexec,mode=755".into());
    mounts
}

/// The image's volumes under the package's place, relative to it. The upload has to bring their directories.
pub fn package_mount_points(plan: &Plan, package: &Package) -> Result<Vec<String>> {
    let inside = |volume: &str, place: &str| Some(volume.strip_prefix(place)?.strip_prefix('/')?.to_owned());
    let mut mount_points = Vec::new();
    for volume in &plan.image.volumes {
        let in_package = inside(volume, &plan.places.package);
        let hides_files = |path: &String| package.has_directory(path) || package.repository.contains_key(&**path);
        ensure!(
            !in_package.iter().chain(&inside(volume, &plan.places.working_copy)).any(hides_files),
            "--image declares VOLUME {volume}, which would hide files of the package; use another image"
        );
        mount_points.extend(in_package);
    }
    Ok(mount_points)
}
