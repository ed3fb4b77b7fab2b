//! A trial is charged only for time in which it had its CPU, a working bridge and a working engine.

use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::support::proxy::{Mode, Proxy};
use crate::support::*;

/// Spins until the shell has used 1.5 s of CPU, however long that takes.
const NEEDS_CPU: &str =
    "while read -a stat < /proc/$$/stat; ((stat[13] + stat[14] < 150)); do for i in {1..999}; do :; done; done";
const LONGER_THAN_THE_TIMEOUT: Duration = Duration::from_secs(7);

fn with_timeout(request: Request, timeout_s: u32) -> Request {
    request.set("limits.timeout_s", timeout_s)
}

#[test]
fn trials_that_share_the_cpus_end_as_they_would_alone() {
    let image = need!(docker::shell());
    let count = 4 * std::thread::available_parallelism().unwrap().get().min(8);
    let mock = Mock::new(|call| if call.turn == 0 { run(NEEDS_CPU) } else { submit() });
    let request = |index: usize| match index % 2 {
        0 => Request::repository(&format!("t{index}")).set("agent.command_timeout_s", 3),
        _ => Request::command(&format!("t{index}"), NEEDS_CPU),
    };
    let requests: Vec<_> = (0..count).map(|index| with_timeout(request(index), 4)).collect();
    let finished = Bridge::new(&mock).image(image).args(["--jobs", "64"]).run(&requests);
    assert_eq!(finished.endings(), vec!["candidate"; count]);
    let replies: Vec<_> = finished.lines.iter().flat_map(Line::tool_replies).collect();
    assert_eq!(replies.iter().filter(|reply| reply.starts_with("exit=0")).count(), count / 2, "{replies:?}");
}

#[test]
fn a_busy_loop_a_sleeper_and_a_slow_model_run_out_of_time() {
    let image = need!(docker::shell());
    let mock = Mock::new(|call| match call.subject.as_str() {
        "busy" => run("while :; do :; done"),
        "crowd" => run("for i in {1..20}; do while :; do :; done & done; wait"),
        "sleeper" => run("sleep 999"),
        _ => run("true").after_ms(400),
    });
    let mut requests = Vec::from(["busy", "crowd", "sleeper", "slow-model"].map(Request::repository));
    requests.push(Request::command("busy-agent", "while :; do :; done"));
    let requests: Vec<_> = requests.into_iter().map(|request| with_timeout(request, 2)).collect();
    assert_eq!(Bridge::new(&mock).image(image).run(&requests).endings(), ["agent_deadline"; 5]);
}

#[test]
fn trials_that_sleep_do_so_side_by_side() {
    let image = need!(docker::shell());
    let mock = Mock::new(|call| if call.turn == 0 { run("sleep 999") } else { submit() });
    let mut bridge = Bridge::new(&mock).image(image).args(["--jobs", "12"]).spawn();
    for index in 0..12 {
        bridge.send(&Request::repository(&format!("t{index}")).set("agent.command_timeout_s", 999));
    }
    let is_asleep = |id: &String| docker::try_docker(&["top", id], &[]).is_some_and(|top| top.contains("sleep 999"));
    soon("all of them sleep", || bridge.containers().into_iter().filter(is_asleep).count() == 12);
    bridge.signal(Signal::TERM);
    assert_eq!(bridge.finish_unchecked().endings(), ["cancelled"; 12]);
}

/// One trial is waiting for a command, and the other for the model, when `interrupt` is called.
fn endings_after(interrupt: impl FnOnce(&bridge::Live), engine: Option<&Proxy>, image: &str) -> Vec<String> {
    let mock = Mock::new(|call| match (call.subject.as_str(), call.turn) {
        ("command", 0..4) => run("sleep 0.5"),
        ("model", 0..4) => run("true").after_ms(500),
        _ => submit(),
    });
    let mut bridge = Bridge::new(&mock).image(image);
    if let Some(proxy) = engine {
        bridge = bridge.env("DOCKER_HOST", &proxy.host);
    }
    let mut bridge = bridge.spawn();
    for subject in ["command", "model"] {
        bridge.send(&with_timeout(Request::repository(subject), 6));
    }
    soon("both have begun", || ["command", "model"].iter().all(|subject| !mock.calls_of(subject).is_empty()));
    let started = Instant::now();
    interrupt(&bridge);
    assert!(started.elapsed() >= LONGER_THAN_THE_TIMEOUT);
    bridge.finish().endings().into_iter().map(str::to_owned).collect()
}

#[test]
fn the_time_in_which_the_bridge_was_stopped_is_given_back() {
    let image = need!(docker::shell());
    let stop = |bridge: &bridge::Live| {
        bridge.signal(Signal::STOP);
        std::thread::sleep(LONGER_THAN_THE_TIMEOUT);
        bridge.signal(Signal::CONT);
    };
    assert_eq!(endings_after(stop, None, image), ["candidate"; 2]);
}

#[test]
fn the_time_in_which_the_engine_stalled_is_given_back() {
    let image = need!(docker::shell());
    let proxy = need!(Proxy::start(None));
    let stall = |_: &bridge::Live| {
        proxy.set(Mode::Silent);
        std::thread::sleep(LONGER_THAN_THE_TIMEOUT);
        proxy.set(Mode::Working);
    };
    assert_eq!(endings_after(stall, Some(&proxy), image), ["candidate"; 2]);
}

#[test]
fn an_agent_that_is_not_installed_is_unscored() {
    let image = need!(docker::shell());
    let requests = [
        Request::command("in-a-shell", "exec claude"),
        Request::command("by-name", "").set("agent.argv", json!(["claude"])),
        Request::command("dies-on-import", "echo ModuleNotFoundError; exit 1"),
    ];
    assert_eq!(Bridge::offline().image(image).run(&requests).endings(), ["container_start"; 3]);
}

/// Its whole code is `exit(42)`, through the 32-bit entry to the kernel.
#[test]
#[cfg(target_arch = "x86_64")]
fn an_i386_program_runs() {
    let image = need!(docker::shell());
    let code = [0xb8, 1, 0, 0, 0, 0xbb, 42, 0, 0, 0, 0xcd, 0x80];
    let (base, size) = (0x0804_8000, 84 + code.len() as u32);
    let header = [0x464c_457f, 0x0001_0101, 0, 0, 0x0003_0002, 1, base + 84, 52, 0, 0, 0x0020_0034, 1, 0];
    let segment = [1, 0, base, base, size, size, 5, 0x1000];
    let words = header.into_iter().chain(segment).flat_map(u32::to_le_bytes);
    let program: Vec<_> = words.chain(code).collect();

    let directory = tempfile::tempdir().unwrap();
    write_files(directory.path(), [("program", &program)]);
    let outside = std::process::Command::new("sh")
        .args(["-c", "chmod +x program; ./program"])
        .current_dir(&directory)
        .output()
        .unwrap();
    if outside.status.code() != Some(42) {
        need!(docker::skip::<()>("this kernel runs no i386 programs"));
    }
    let mock = Mock::scripted([("a", vec![run("chmod +x program; ./program")])]);
    let line = Bridge::new(&mock).image(image).one(&Request::repository("a").file("workspace/program", program));
    assert_eq!(line.tool_replies()[0], "exit=42\n");
}
