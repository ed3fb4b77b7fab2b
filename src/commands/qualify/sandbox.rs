//! The sandbox's probes. They run the guest's own small programs, so they work in any image.

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};

use super::conclude;
use crate::clock::Clock;
use crate::contract::{Effective, Stop};
use crate::frames::{GUEST, Program, Run};
use crate::sandbox::{Engine, Image, Permits, Plan, Removal, Sandbox};

const CGROUPS: &str = "enable the cgroup controller that `docker info` warns about; for a rootless engine, delegate it";
const PLAIN_ENGINE: &str = "check for an engine plugin, proxy or runtime that changes how containers are made";

pub async fn probe(engine: &Arc<Engine>, image: &Arc<Image>) -> Result<Effective> {
    let request = super::request()?;
    let clock = Arc::new(Clock::new(request.limits.timeout()));
    let plan = Plan::for_agent(&request, image.clone());
    let package = engine.queue_package(&plan, &request)?;
    let sandbox = Sandbox::start(engine.clone(), plan, package, clock, Permits::default());
    sandbox.check_limits().await.map_err(|failure| failed("enforcement", failure.into()))?;
    sandbox.install_package(&request.package).await.map_err(|failure| failed("start", failure.into()))?;
    network(&sandbox).await?;
    files(&sandbox).await?;
    limits(&sandbox).await?;

    let before = engine.own_containers().await?;
    let removal = sandbox.remove().await;
    let seen = (before, removal, engine.own_containers().await?);
    conclude("teardown", seen == (1, Removal::Confirmed, 0), seen, "the engine cannot remove containers; see its log")?;
    Ok(sandbox.effective(&Removal::Confirmed))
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
        let said = run(sandbox, program, argument).await?;
        conclude(probe, said.starts_with(expected), (program, argument, said), PLAIN_ENGINE)?;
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

async fn run(sandbox: &Sandbox, program: &str, argument: &str) -> Result<String> {
    let argv = Program::Argv([GUEST, program, argument].map(String::from).into());
    let ran = sandbox.demand(Run::new(argv, Duration::from_secs(20), 200)).await;
    Ok(String::from_utf8_lossy(&ran.map_err(|loss| failed(program, loss.into()))?.output.head).into_owned())
}

fn failed(probe: &str, stop: Stop) -> anyhow::Error {
    anyhow!("the {probe} probe: {}", stop.into_outcome().detail())
}
