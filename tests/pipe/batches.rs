//! Many trials in one process: jobs, order, cancels, signals, readers and the spend cap.

use std::io::{PipeReader, PipeWriter, Write};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::support::mock::answer;
use crate::support::*;

/// Their rejections fill a pipe several times over.
const MANY_LINES: usize = 3000;

fn numbered(count: usize) -> Vec<Request> {
    (0..count).map(|index| Request::new(&format!("t{index}"))).collect()
}

/// A provider that answers nothing until it is released.
struct Held {
    mock: Mock,
    state: Arc<HeldState>,
}

#[derive(Default)]
struct HeldState {
    is_released: AtomicBool,
    open_calls: AtomicUsize,
    most_open_calls: AtomicUsize,
}

impl Held {
    fn new(reply: Reply) -> Self {
        let state = Arc::new(HeldState::default());
        let shared = state.clone();
        let mock = Mock::new(move |_| {
            let open_calls = shared.open_calls.fetch_add(1, SeqCst) + 1;
            shared.most_open_calls.fetch_max(open_calls, SeqCst);
            soon("the test releases the provider", || shared.is_released.load(SeqCst));
            shared.open_calls.fetch_sub(1, SeqCst);
            reply.clone()
        });
        Self { mock, state }
    }

    fn wait_for_calls(&self, count: usize) {
        soon("the first calls", || self.mock.count() >= count);
    }

    fn release_after(&self, seconds: u64) {
        sleep(Duration::from_secs(seconds));
        self.state.is_released.store(true, SeqCst);
    }

    fn most_at_once(&self) -> usize {
        self.state.most_open_calls.load(SeqCst)
    }
}

/// A busy machine can only make an attempt slower, so the bridge is at fault only if each of several is too slow.
fn takes_under(limit: Duration, mut attempt: impl FnMut() -> Duration) {
    let mut times = Vec::new();
    while times.last().is_none_or(|time| *time >= limit) {
        assert!(times.len() < 5, "never under {limit:?}: {times:?}");
        times.push(attempt());
    }
}

/// A pipe that takes no more until it is read.
fn full_pipe(stays_non_blocking: bool) -> (PipeReader, PipeWriter) {
    let (reader, mut writer) = std::io::pipe().unwrap();
    rustix::io::ioctl_fionbio(&writer, true).unwrap();
    while writer.write(&[b'\n'; 4096]).is_ok() {}
    rustix::io::ioctl_fionbio(&writer, stays_non_blocking).unwrap();
    (reader, writer)
}

#[test]
fn jobs_bound_the_trials_and_the_queue_does_not_use_up_their_time() {
    need!(docker::engine());
    let held = Held::new(answer("x"));
    let mut bridge = Bridge::new(&held.mock).args(["--jobs", "2"]).spawn();
    bridge.send(&Request::new("first"));
    bridge.send(&Request::new("second"));
    held.wait_for_calls(2);
    for request in numbered(4) {
        bridge.send(&request.set("limits.timeout_s", 8));
    }
    held.release_after(10);
    let finished = bridge.finish();
    assert_eq!(finished.endings(), ["candidate"; 6]);
    assert_eq!((held.most_at_once(), finished.code, finished.stderr.as_str()), (2, Some(0), ""));
}

#[test]
fn the_engines_size_bounds_what_runs() {
    need!(docker::engine());
    let info = |format| docker::docker(&["info", "--format", format]).parse::<u64>().unwrap();
    let two_fifths_mb = (info("{{.MemTotal}}") >> 20) * 2 / 5;
    let held = Held::new(answer("x"));
    let mut bridge = Bridge::new(&held.mock).spawn();
    for request in numbered(3) {
        bridge.send(&request.set("limits.memory_mb", two_fifths_mb));
    }
    held.wait_for_calls(2);
    held.release_after(3);
    assert_eq!((bridge.finish().code, held.most_at_once()), (Some(0), 2));
    let too_many_cpus = Request::new("a").set("limits.cpu", info("{{.NCPU}}") + 1);
    Bridge::new(&held.mock).one(&too_many_cpus).ends("unsupported_limits");
}

#[test]
fn results_come_when_ready_or_in_order() {
    need!(docker::engine());
    for (options, expected) in [(&[][..], ["bad", "slow"]), (&["--keep-order"], ["slow", "bad"])] {
        let held = Held::new(answer("x"));
        let mut bridge = Bridge::new(&held.mock).args(options).spawn();
        bridge.send(&Request::new("slow"));
        bridge.send(&Request::new("bad").set("verify", true));
        held.wait_for_calls(1);
        held.release_after(0);
        assert_eq!(bridge.finish().lines.iter().map(Line::subject).collect::<Vec<_>>(), expected);
    }
}

#[test]
fn with_repeat_cells_a_cell_that_has_ended_is_a_new_trial() {
    need!(docker::engine());
    let held = Held::new(answer("x"));
    let mut bridge = Bridge::new(&held.mock).args(["--repeat-cells"]).spawn();
    let request = Request::new("a");
    bridge.send(&request);
    bridge.send(&request);
    bridge.next().ends("duplicate_cell");
    held.release_after(0);
    bridge.next().ends("candidate");
    bridge.send(&request);
    assert_eq!((bridge.finish().endings(), held.mock.count()), (vec!["candidate"], 2));
}

#[test]
fn a_cell_runs_once_unless_it_was_rejected_or_failed_for_infrastructure() {
    need!(docker::engine());
    let mock = Mock::scripted([("a", vec![Reply::Cut, answer("x")])]);
    let mut bridge = Bridge::new(&mock).spawn();
    let plain = || Request::new("a");
    let wrong_image = plain().bound(&request::reference(""));
    for (request, ending) in [
        (wrong_image, "image_mismatch"),
        (plain(), "transport_failure"),
        (plain(), "candidate"),
        (plain(), "duplicate_cell"),
    ] {
        bridge.send(&request);
        bridge.next().ends(ending);
    }
    assert_eq!((bridge.finish().code, mock.count()), (Some(1), 2));
}

#[test]
fn a_cancel_ends_a_queued_or_running_trial_within_2_s() {
    let image = need!(docker::shell());
    takes_under(Duration::from_secs(2), || slowest_cancel(image));
}

fn slowest_cancel(image: &str) -> Duration {
    let mock =
        Mock::scripted([("command", vec![run("echo two >> a.txt"), run("sleep 99")]), ("call", vec![Reply::Stall])]);
    let mut bridge = Bridge::new(&mock).image(image).args(["--jobs", "2"]).spawn();
    bridge.send(&Request::repository("command"));
    bridge.send(&Request::repository("call"));
    soon("both jobs are busy", || mock.count() == 3);
    for request in numbered(5) {
        bridge.send(&request);
    }
    bridge.cancel("unknown");
    let mut slowest = Duration::ZERO;
    let mut cancel = |subject: &str| {
        let started = Instant::now();
        bridge.cancel(subject);
        let line = bridge.next();
        slowest = slowest.max(started.elapsed());
        assert_eq!(line.ends("cancelled").subject(), subject);
        line
    };
    for subject in ["t4", "t3", "t2", "t1", "t0"] {
        assert!(cancel(subject)["usage"].is_null());
    }
    assert_eq!(
        cancel("call")["usage"],
        json!({"prompt_tokens": null, "completion_tokens": null, "cost_usd": null, "requests": 1})
    );
    let line = cancel("command");
    assert_eq!(line["usage"]["cost_usd"], 0.002);
    bridge.cancel("command");
    assert_eq!((bridge.finish().lines.len(), mock.count()), (0, 3));
    // The work so far is given up when reading it would take too long.
    let has_patch = line["artifacts"]["stopped/candidate.patch"].as_str().is_some_and(|patch| patch.contains("+two"));
    if has_patch { slowest } else { Duration::MAX }
}

#[test]
fn a_signal_cancels_everything_and_writes_the_results_within_5_s() {
    need!(docker::engine());
    for (signal, code) in [(Signal::HUP, 129), (Signal::INT, 130), (Signal::QUIT, 131), (Signal::TERM, 143)] {
        takes_under(Duration::from_secs(5), || time_to_results(signal, code));
    }
}

fn time_to_results(signal: Signal, code: i32) -> Duration {
    let mock = Mock::always(Reply::Stall);
    let mut bridge = started_by(&["env", "--default-signal"], Bridge::new(&mock)).args(["--jobs", "3"]).spawn();
    for request in numbered(50) {
        bridge.send(&request);
    }
    bridge.write("the last line\n");
    bridge.next().ends("invalid_json");
    soon("the jobs are busy", || mock.count() == 3);
    let _still_open = bridge.take_stdin();
    let started = Instant::now();
    bridge.signal(signal);
    for _ in 0..50 {
        bridge.next().ends("cancelled");
    }
    let taken = started.elapsed();
    let pid = bridge.pid();
    assert_eq!((bridge.finish_unchecked().code, mock.count()), (Some(code), 3));
    soon("nothing is left", || docker::leftovers(pid).is_empty());
    taken
}

/// The bridge, behind a program that sets up signals and then becomes it.
fn started_by(wrapper: &[&str], mut bridge: Bridge) -> Bridge {
    let mut command = Command::new(wrapper[0]);
    command.args(&wrapper[1..]).arg(bridge.command.get_program()).env("TEST_API_KEY", KEY);
    command.env_remove("OPENROUTER_API_KEY").stdout(Stdio::piped()).stderr(Stdio::piped());
    bridge.command = command;
    bridge
}

#[test]
fn a_run_under_nohup_outlives_a_hang_up() {
    let mut bridge = started_by(&["nohup"], Bridge::offline()).spawn();
    for _ in 0..3 {
        bridge.write("{}\n");
        bridge.next().ends("invalid_request");
        bridge.signal(Signal::HUP);
    }
    assert_eq!(bridge.finish().code, Some(1));
}

#[test]
fn a_second_signal_ends_the_run_at_once() {
    need!(docker::engine());
    // After one signal, a result that nobody reads would keep the bridge for almost 5 s.
    takes_under(Duration::from_secs(2), || {
        let (_unread, stdout) = full_pipe(false);
        let mock = Mock::always(Reply::Stall);
        let mut bridge = Bridge::new(&mock).stdout(stdout).spawn();
        bridge.send(&Request::new("a"));
        soon("a call", || mock.count() == 1);
        bridge.signal(Signal::TERM);
        sleep(Duration::from_millis(500));
        let started = Instant::now();
        bridge.signal(Signal::TERM);
        assert_eq!(bridge.wait(), Some(143));
        let taken = started.elapsed();
        soon("the janitor removes the rest", || docker::leftovers(bridge.pid()).is_empty());
        taken
    });
}

#[test]
fn stderr_that_nobody_reads_holds_up_no_line_and_no_exit() {
    let (_unread, stderr) = full_pipe(false);
    let finished = Bridge::offline().stderr(stderr).feed("{}\n".repeat(10 * MANY_LINES));
    assert_eq!((finished.lines.len(), finished.code), (10 * MANY_LINES, Some(1)));
}

#[test]
fn stderr_that_is_read_loses_nothing() {
    let finished = Bridge::offline().feed("{}\n".repeat(MANY_LINES));
    assert_eq!(finished.stderr.lines().count(), MANY_LINES);
}

#[test]
fn a_paused_reader_of_the_verbose_log_costs_a_trial_nothing() {
    let image = need!(docker::shell());
    let (_unread, stderr) = full_pipe(false);
    let mock = Mock::scripted([("a", vec![run("echo two >> a.txt")])]);
    let line = Bridge::new(&mock).image(image).args(["-v"]).stderr(stderr).one(&Request::repository("a"));
    assert!(line.ends("candidate").artifact("candidate.patch").contains("+two"));
}

#[test]
fn a_non_blocking_stdout_waits_for_its_late_reader() {
    need!(docker::engine());
    let (late, stdout) = full_pipe(true);
    let mock = Mock::always(answer(&"x".repeat(100_000)));
    let mut bridge = Bridge::new(&mock).stdout(stdout).spawn();
    for request in numbered(2) {
        bridge.send(&request);
    }
    drop(bridge.take_stdin());
    soon("both trials have ended", || mock.count() == 2 && bridge.containers().is_empty());
    sleep(Duration::from_secs(1));
    let written = bridge.in_time("its output", |_| std::io::read_to_string(late)).unwrap();
    let lines: Vec<_> = written.trim_start().lines().map(|line| Line(serde_json::from_str(line).unwrap())).collect();
    assert_eq!(lines.iter().map(Line::ending).collect::<Vec<_>>(), ["candidate"; 2]);
    assert_eq!(bridge.finish().code, Some(0));
}

#[test]
fn a_vanished_reader_cancels_everything_without_waiting_for_a_write() {
    need!(docker::engine());
    let mock = Mock::always(Reply::Stall);
    let mut bridge = Bridge::new(&mock).args(["--jobs", "1"]).spawn();
    for request in numbered(5) {
        bridge.send(&request);
    }
    soon("a call", || mock.count() == 1);
    bridge.stdout = None;
    assert_eq!((bridge.wait(), mock.count()), (Some(1), 1));
    bridge.finish();
}

#[test]
fn a_slow_reader_holds_back_new_trials() {
    need!(docker::engine());
    let mock = Mock::always(answer(&"x".repeat(30_000)));
    let mut bridge = Bridge::new(&mock).args(["--jobs", "2"]).spawn();
    for request in numbered(30) {
        bridge.send(&request);
    }
    soon("the backlog fills", || mock.count() > 8 && bridge.containers().is_empty());
    sleep(Duration::from_secs(1));
    assert!(mock.count() < 30);
    assert_eq!(bridge.finish().endings(), ["candidate"; 30]);
}

#[test]
#[cfg(debug_assertions)]
fn a_panic_costs_one_trial() {
    need!(docker::engine());
    let bridge = Bridge::new(&Mock::always(answer("x"))).env("PIER_BRIDGE_PANIC_IN", "t1:a:w0");
    assert_eq!(
        bridge.args(["--keep-order"]).run(&numbered(3)).endings(),
        ["candidate", "unexpected_exception", "candidate"]
    );
}

#[test]
fn the_cap_holds_and_waiting_for_it_stops_the_clock() {
    need!(docker::engine());
    // A call reserves a little over $0.1, so the cap allows one at a time, and three in all.
    let held = Held::new(answer("x").with("usage.cost", 0.04));
    let costly = |request: Request| request.set("agent", json!({"max_output_tokens": 40_000}));
    let mut bridge = Bridge::new(&held.mock).args(["--max-cost", "0.2"]).spawn();
    bridge.send(&costly(Request::new("first")));
    held.wait_for_calls(1);
    for request in numbered(4) {
        bridge.send(&costly(request).set("limits.timeout_s", 8));
    }
    held.release_after(12);
    let finished = bridge.finish();
    let mut endings = finished.endings();
    endings.sort_unstable();
    assert_eq!(endings, ["candidate", "candidate", "candidate", "run_budget", "run_budget"]);
    assert_eq!((held.most_at_once(), held.mock.count()), (1, 3));
}

#[test]
fn money_is_exact_and_an_unknown_cost_keeps_its_reservation() {
    let image = need!(docker::shell());
    let mock = Mock::scripted([
        ("a", vec![run("true").with("usage.cost", 0.1), submit().with("usage.cost", 0.2)]),
        ("b", vec![Reply::Cut]),
    ]);
    assert_eq!(Bridge::new(&mock).image(image).one(&Request::repository("a"))["usage"]["cost_usd"], 0.3);
    let finished = Bridge::new(&mock)
        .args(["--max-cost", "0.01", "--jobs", "1", "--keep-order"])
        .run(&["b", "c"].map(Request::new));
    assert_eq!(finished.endings(), ["transport_failure", "run_budget"]);
}
