//! What the engine is asked to create.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use bollard::models::{
    ContainerCreateBody, HealthConfig, HostConfig, HostConfigCgroupnsModeEnum, HostConfigLogConfig, Mount, MountType,
    MountVolumeOptions,
};

use super::engine::Engine;
use crate::contract::{Limits, MIB, Package, Request};
use crate::frames::{GUEST, LOGS, Places, WORKSPACE};

const BASE: &str = "/.pier";
pub const HOSTNAME: &str = "sandbox";
const OWN_MOUNTS: [&str; 7] = [BASE, WORKSPACE, "/submission", "/scratch", "/tmp", LOGS, "/dev/shm"];

pub fn fresh_name(prefix: &str) -> String {
    format!("{prefix}-{:032x}", fastrand::u128(..))
}

pub fn sandbox(engine: &Engine, request: &Request, package_volume: &str, base_mountpoint: &str) -> ContainerCreateBody {
    let limits = &request.limits;
    let memory = Some(i64::from(limits.memory_mb) * MIB as i64);
    let mut mounts = image_volume_covers(engine);
    mounts.push(volume(engine, &engine.depot.base, BASE, Access::ReadOnly));
    mounts.push(volume(engine, package_volume, &request.places().package, Access::ReadOnly));
    // Without a network the engine leaves /etc/hosts empty.
    mounts.push(Mount {
        typ: Some(MountType::BIND),
        source: Some(format!("{base_mountpoint}/hosts")),
        target: Some("/etc/hosts".into()),
        read_only: Some(true),
        ..Default::default()
    });
    let host_config = HostConfig {
        auto_remove: Some(true),
        cap_drop: Some(vec!["ALL".into()]),
        security_opt: Some(vec!["no-new-privileges".into()]),
        readonly_rootfs: Some(true),
        // The guest has to be PID 1, whatever the engine's default.
        init: Some(false),
        ipc_mode: Some("private".into()),
        cgroupns_mode: engine.cgroup_v2.then_some(HostConfigCgroupnsModeEnum::PRIVATE),
        nano_cpus: Some((limits.cpu * 1e9).round() as i64),
        memory,
        // This is memory plus swap.
        memory_swap: memory,
        pids_limit: Some(limits.pids.into()),
        shm_size: Some(64 * MIB as i64),
        tmpfs: Some(tmpfs(engine, limits, &request.places())),
        ..host_config(mounts)
    };
    ContainerCreateBody {
        user: Some("1000:1000".into()),
        hostname: Some(HOSTNAME.into()),
        // With `AutoRemove`, this is what ends the container when the bridge dies.
        open_stdin: Some(true),
        stdin_once: Some(true),
        ..container(engine, host_config)
    }
}

/// Mounts each volume under its own name.
pub fn loader<'a>(engine: &Engine, volumes: impl Iterator<Item = &'a String>) -> ContainerCreateBody {
    let mut mounts = image_volume_covers(engine);
    mounts.extend(volumes.map(|name| volume(engine, name, &format!("/{name}"), Access::Writable)));
    container(engine, host_config(mounts))
}

fn container(engine: &Engine, host_config: HostConfig) -> ContainerCreateBody {
    ContainerCreateBody {
        image: Some(engine.image.engine_id.clone()),
        entrypoint: Some(vec![GUEST.into()]),
        working_dir: Some("/".into()),
        healthcheck: Some(HealthConfig { test: Some(vec!["NONE".into()]), ..Default::default() }),
        // On top of mode `none`, this halves the time to start.
        network_disabled: Some(true),
        labels: Some(engine.keeper.labels()),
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

enum Access {
    ReadOnly,
    Writable,
    /// Read-only, and filled with what the image has at that path.
    ImageContent,
}

/// An image's `VOLUME` would be a writable hole without a size, so each is covered by a read-only copy.
fn image_volume_covers(engine: &Engine) -> Vec<Mount> {
    let base = &engine.depot.base;
    let covers = image_volumes(engine).filter(|path| !OWN_MOUNTS.iter().any(|own| path == own || is_under(path, own)));
    covers
        .enumerate()
        .map(|(index, path)| volume(engine, &format!("{base}-{index}"), &path, Access::ImageContent))
        .collect()
}

fn volume(engine: &Engine, name: &str, target: &str, access: Access) -> Mount {
    let no_copy = Some(!matches!(access, Access::ImageContent));
    Mount {
        typ: Some(MountType::VOLUME),
        source: Some(name.into()),
        target: Some(target.into()),
        read_only: Some(!matches!(access, Access::Writable)),
        volume_options: Some(MountVolumeOptions {
            no_copy,
            labels: Some(engine.keeper.labels()),
            ..Default::default()
        }),
        ..Default::default()
    }
}

fn tmpfs(engine: &Engine, limits: &Limits, places: &Places) -> HashMap<String, String> {
    let writable = [
        (places.submission(), limits.submission_mb(), "exec,mode=755"),
        (&places.scratch, limits.scratch_mb(), "exec,mode=755"),
        ("/tmp", limits.scratch_mb(), "exec,mode=1777"),
        (LOGS, 32, "noexec,mode=755"),
    ];
    let writable = writable.map(|(path, mb, options)| (path.into(), format!("size={mb}m,uid=1000,gid=1000,{options}")));
    // A `VOLUME` inside one of our own mounts cannot be taken away, only made an empty, read-only directory.
    let nested = image_volumes(engine).filter(|path| OWN_MOUNTS.iter().any(|own| is_under(path, own)));
    nested.map(|path| (path, "ro,size=4k,mode=755".into())).chain(writable).collect()
}

/// The image's volumes under `/workspace`, relative to it. The upload has to bring their directories.
pub fn workspace_mount_points(engine: &Engine, package: &Package) -> Result<Vec<String>> {
    let inner = image_volumes(engine).filter_map(|path| Some(path.strip_prefix("/workspace/")?.to_owned()));
    let check = |path: String| {
        ensure!(
            !package.has_directory(&path) && !package.repository.contains_key(&*path),
            "--image declares VOLUME /workspace/{path}, which would hide files of the package; use another image"
        );
        Ok(path)
    };
    inner.map(check).collect()
}

/// Cleaned as the engine cleans them, and in a fixed order.
fn image_volumes(engine: &Engine) -> impl Iterator<Item = String> {
    let clean = |path: &String| -> String {
        path.split('/').filter(|part| !matches!(*part, "" | ".")).flat_map(|part| ["/", part]).collect()
    };
    engine.image.volumes.iter().map(clean).collect::<std::collections::BTreeSet<_>>().into_iter()
}

fn is_under(path: &str, directory: &str) -> bool {
    path.strip_prefix(directory).is_some_and(|rest| rest.starts_with('/'))
}
