//! The sandbox's probes. They run the guest's own small programs, so they work in any image.

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};

use super::requests;
use crate::clock::Clock;
use crate::contract::{Effective, Request, Stop};
use crate::frames::{GUEST, Program, Run};
use crate::sandbox::{Engine, Image, Permits, Plan, Removal, Sandbox};

const CGROUPS: &str = "enable the cgroup controller that `docker info` warns about; for a rootless engine, delegate it";
const PLAIN_ENGINE: &str = "check for an engine plugin, proxy or runtime that changes how containers are made";
const SIGNALS: &str = "an AppArmor, SELinux or seccomp profile keeps a sandbox from signalling its own processes; \
                       look for denials in `journalctl -k`, and take `no-new-privileges` out of the engine's defaults";
const USERS: &str = "a rootless engine needs 65,536 ids for this user in /etc/subuid and /etc/subgid";

pub async fn probe(engine: &Arc<Engine>, image: &Arc<Image>) -> Result<Effective> {
    let request = requests::with_package()?;
    let sandbox = start(engine, image, &request).await?;
    network(&sandbox).await?;
    files(&sandbox).await?;
    limits(&sandbox).await?;
    kill(&sandbox, None).await?;
    remove(engine, &sandbox).await?;

    in_place(engine, image).await.context("as root in the image's own files")?;
    Ok(sandbox.effective(&Removal::Confirmed))
}

async fn start(engine: &Arc<Engine>, image: &Arc<Image>, request: &Arc<Request>) -> Result<Sandbox> {
    let clock = Arc::new(Clock::new(request.limits.timeout()));
    let plan = Plan::for_agent(request, image.clone());
    let package = engine.queue_package(&plan, request)?;
    let sandbox = Sandbox::start(engine.clone(), plan, package, clock, Permits::default());
    sandbox.check_limits().await.map_err(|failure| failed("enforcement", failure.into()))?;
    sandbox.install_package(&request.package).await.map_err(|failure| failed("start", failure.into()))?;
    Ok(sandbox)
}

async fn remove(engine: &Engine, sandbox: &Sandbox) -> Result<()> {
    let before = engine.own_containers().await?;
    let removal = sandbox.remove().await;
    let after = engine.own_containers().await?;
    let holds = before > 0 && removal == Removal::Confirmed && after == 0;
    conclude("teardown", holds, (before, removal, after), "the engine cannot remove containers; see its log")
}

async fn in_place(engine: &Arc<Engine>, image: &Arc<Image>) -> Result<()> {
    let sandbox = start(engine, image, &requests::in_place()?).await?;
    network(&sandbox).await?;
    expect(&sandbox, "writable root", ["write", "/pier-bridge-probe"], "ok", PLAIN_ENGINE).await?;
    expect(&sandbox, "read-only mounts", ["write", "/.pier/file"], "Read-only", PLAIN_ENGINE).await?;
    expect(&sandbox, "guest", ["read", "/proc/1/environ"], "Permission denied", PLAIN_ENGINE).await?;
    // `nobody`, the highest id that images use.
    expect(&sandbox, "users", ["chown", "65534"], "ok", USERS).await?;
    kill(&sandbox, Some("1000:1000")).await?;
    remove(engine, &sandbox).await
}

async fn network(sandbox: &Sandbox) -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let address = listener.local_addr()?;
    let from_host = TcpStream::connect(address).is_ok();
    let (own_loopback, hosts_loopback) =
        (run(sandbox, "loopback", "").await?, run(sandbox, "connect", &address.to_string()).await?);
    let holds = from_host && own_loopback == "ok" && hosts_loopback.contains("refused");
    conclude("network", holds, (from_host, own_loopback, hosts_loopback), PLAIN_ENGINE)
}

async fn files(sandbox: &Sandbox) -> Result<()> {
    let cases = [
        ("read-only mounts", "write", "/submission/worktree/file", "ok"),
        ("read-only mounts", "read", "/workspace/file", "ok"),
        ("read-only mounts", "write", "/workspace/file", "Read-only"),
        ("read-only mounts", "write", "/file", "Read-only"),
        ("read-only mounts", "write", "/.pier/file", "Read-only"),
        ("uid", "chown", "1000", "ok"),
        ("uid", "chown", "0", "Operation not permitted"),
        ("guest", "read", "/proc/self/environ", "ok"),
        ("guest", "read", "/proc/1/environ", "Permission denied"),
    ];
    for (probe, program, argument, expected) in cases {
        expect(sandbox, probe, [program, argument], expected, PLAIN_ENGINE).await?;
    }
    // Podman's own mounts. An image need not have either directory.
    for path in ["/run/file", "/var/tmp/file"] {
        let said = run(sandbox, "write", path).await?;
        conclude("read-only mounts", said != "ok", (path, said), PLAIN_ENGINE)?;
    }
    for path in ["/submission/fill", "/scratch/fill", "/tmp/fill"] {
        let mebibytes = run(sandbox, "fill", path).await?;
        conclude("storage", matches!(&*mebibytes, "7" | "8"), (path, mebibytes), PLAIN_ENGINE)?;
    }
    Ok(())
}

async fn limits(sandbox: &Sandbox) -> Result<()> {
    let (few, many) = (run(sandbox, "threads", "8").await?, run(sandbox, "threads", "64").await?);
    conclude("pids", few == "8" && many.parse().is_ok_and(|started: u32| started < 32), (few, many), CGROUPS)?;

    let share = run(sandbox, "spin", "600").await?;
    conclude("cpu", share.parse().is_ok_and(|share: f64| share < 0.7), share, CGROUPS)?;

    let within = (run(sandbox, "allocate", "16").await?, sandbox.oom_kills());
    let beyond = (run(sandbox, "allocate", "128").await?, sandbox.oom_kills());
    conclude("memory", within == ("ok".into(), 0) && beyond.0.is_empty() && beyond.1 > 0, (within, beyond), CGROUPS)
}

/// A command that outlived its timeout would still take up one of the sandbox's pids.
async fn kill(sandbox: &Sandbox, user: Option<&str>) -> Result<()> {
    let free_before = run(sandbox, "threads", "64").await?;
    let endless = Run { user: user.map(String::from), ..command("spin", "600000", Duration::from_millis(200)) };
    let exit = sandbox.demand(endless).await.map_err(|loss| failed("kill", loss.into()))?.exit;
    let free_after = run(sandbox, "threads", "64").await?;
    let holds = exit.is_none() && free_before.parse::<u32>().is_ok() && free_after == free_before;
    conclude("kill", holds, (free_before, exit, free_after), SIGNALS)
}

async fn expect(sandbox: &Sandbox, probe: &str, argv: [&str; 2], expected: &str, remedy: &str) -> Result<()> {
    let [program, argument] = argv;
    let said = run(sandbox, program, argument).await?;
    conclude(probe, said.starts_with(expected), (program, argument, said), remedy)
}

async fn run(sandbox: &Sandbox, program: &str, argument: &str) -> Result<String> {
    let ran = sandbox.demand(command(program, argument, Duration::from_secs(20))).await;
    Ok(String::from_utf8_lossy(&ran.map_err(|loss| failed(program, loss.into()))?.output.head).into_owned())
}

fn command(program: &str, argument: &str, timeout: Duration) -> Run {
    Run::new(Program::Argv([GUEST, program, argument].map(String::from).into()), timeout, 200)
}

fn failed(probe: &str, stop: Stop) -> anyhow::Error {
    anyhow!("the {probe} probe: {}", stop.into_outcome().detail())
}

fn conclude(probe: &str, holds: bool, seen: impl std::fmt::Debug, remedy: &str) -> Result<()> {
    if !holds {
        bail!("the {probe} probe saw {seen:?}; {remedy}");
    }
    log::debug!("{probe}: ok, saw {seen:?}");
    Ok(())
}
