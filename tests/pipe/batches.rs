//! Many trials in one process: jobs, order, cancels, signals, readers and the spend cap.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::support::mock::answer;
use crate::support::*;

fn numbered(count: usize) -> Vec<Request> {
    (0..count).map(|index| Request::new(&format!("t{index}"))).collect()
}

/// A provider that takes its time, and the most calls that it has had at once.
fn counting(milliseconds: u64, reply: Reply) -> (Mock, Arc<AtomicUsize>) {
    let (now, most) = (AtomicUsize::new(0), Arc::new(AtomicUsize::new(0)));
    let seen = most.clone();
    let script = move |_: &_| {
        seen.fetch_max(now.fetch_add(1, SeqCst) + 1, SeqCst);
        std::thread::sleep(Duration::from_millis(milliseconds));
        now.fetch_sub(1, SeqCst);
        reply.clone()
    };
    (Mock::new(script), most)
}

#[test]
fn jobs_bound_the_trials_and_the_queue_does_not_use_up_their_time() {
    need!(docker::engine());
    let (mock, most) = counting(1500, answer("x"));
    let requests: Vec<_> = numbered(8).into_iter().map(|request| request.set("limits.timeout_s", 4)).collect();
    let finished = Bridge::new(&mock).args(["--jobs", "2"]).run(&requests);
    assert_eq!((finished.endings(), most.load(SeqCst), finished.code), (vec!["candidate"; 8], 2, Some(0)));
    assert_eq!(finished.stderr, "");
}

#[test]
fn the_engines_size_bounds_what_runs() {
    need!(docker::engine());
    let [memory, cpus] =
        ["{{.MemTotal}}", "{{.NCPU}}"].map(|it| docker::docker(&["info", "--format", it]).parse::<usize>().unwrap());
    let fitting = (memory >> 20) / 8192;
    if !(1..=6).contains(&fitting) {
        return;
    }
    let (mock, most) = counting(3000, answer("x"));
    let requests: Vec<_> =
        numbered(fitting + 1).into_iter().map(|request| request.set("limits.memory_mb", 8192)).collect();
    assert_eq!((Bridge::new(&mock).run(&requests).code, most.load(SeqCst)), (Some(0), fitting));
    if cpus < 8 {
        Bridge::new(&mock).one(&Request::new("a").set("limits.cpu", 8)).ends("unsupported_limits");
    }
}

#[test]
fn results_come_when_ready_or_in_order() {
    need!(docker::engine());
    for (options, expected) in [(&[][..], ["bad", "fast", "slow"]), (&["--keep-order"], ["slow", "fast", "bad"])] {
        let mock = Mock::new(|call| answer("x").after_ms(if call.subject == "slow" { 4000 } else { 0 }));
        let requests = [Request::new("slow"), Request::new("fast"), Request::new("bad").set("verify", true)];
        let finished = Bridge::new(&mock).args(options).run(&requests);
        assert_eq!(finished.lines.iter().map(Line::subject).collect::<Vec<_>>(), expected);
    }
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
    let mock =
        Mock::scripted([("command", vec![run("echo two >> a.txt"), run("sleep 99")]), ("call", vec![Reply::Stall])]);
    let mut bridge = Bridge::new(&mock).image(image).args(["--jobs", "2"]).spawn();
    ["command", "call"].iter().for_each(|subject| bridge.send(&Request::repository(subject)));
    let waiting = numbered(5);
    waiting.iter().for_each(|request| bridge.send(request));
    soon("both jobs are busy", || mock.count() == 3);
    bridge.cancel("unknown");
    let mut cancel = |subject: &str| {
        let started = Instant::now();
        bridge.cancel(subject);
        let line = bridge.next();
        assert!(started.elapsed() < Duration::from_secs(2) && line.ends("cancelled").subject() == subject);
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
    assert!(line.artifact("stopped/candidate.patch").contains("+two") && line["usage"]["cost_usd"] == 0.002);
    bridge.cancel("command");
    assert_eq!((bridge.finish().lines.len(), mock.count()), (0, 3));
}

#[test]
fn a_signal_cancels_everything_and_writes_the_results_within_5_s() {
    need!(docker::engine());
    for (signal, code) in [(Signal::INT, 130), (Signal::TERM, 143)] {
        let mock = Mock::always(Reply::Stall);
        let mut bridge = Bridge::new(&mock).args(["--jobs", "3"]).spawn();
        numbered(50).iter().for_each(|request| bridge.send(request));
        soon("the jobs are busy", || mock.count() == 3);
        let (_open, started) = (bridge.take_stdin(), Instant::now());
        bridge.signal(signal);
        assert!((0..50).all(|_| bridge.next().ending() == "cancelled"));
        assert!(started.elapsed() < Duration::from_secs(5));
        assert_eq!((bridge.finish().code, mock.count()), (Some(code), 3));
    }
}

#[test]
fn a_vanished_reader_cancels_everything_without_waiting_for_a_write() {
    need!(docker::engine());
    let mock = Mock::always(Reply::Stall);
    let mut bridge = Bridge::new(&mock).args(["--jobs", "1"]).spawn();
    numbered(5).iter().for_each(|request| bridge.send(request));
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
    numbered(30).iter().for_each(|request| bridge.send(request));
    soon("the backlog fills", || mock.count() > 8 && bridge.containers().is_empty());
    std::thread::sleep(Duration::from_secs(1));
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
    let (mock, most) = counting(2000, answer("x").with("usage.cost", 0.04));
    let limited =
        |request: Request| request.set("agent", json!({"max_output_tokens": 40_000})).set("limits.timeout_s", 3.5);
    let finished =
        Bridge::new(&mock).args(["--max-cost", "0.2"]).run(&numbered(5).into_iter().map(limited).collect::<Vec<_>>());
    let mut endings = finished.endings();
    endings.sort_unstable();
    assert_eq!(endings, ["candidate", "candidate", "candidate", "run_budget", "run_budget"]);
    assert_eq!((most.load(SeqCst), mock.count()), (1, 3));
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
