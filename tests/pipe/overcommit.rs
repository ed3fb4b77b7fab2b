//! Memory as the bound on trials, and `--overcommit`. Trials here declare much and use little.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::support::*;

const HOG: &str = "head -c 200M /dev/zero | tail | wc -c";

/// Two of these do not fit the engine.
fn large(subject: &str) -> Request {
    let engine_bytes: u64 = docker::docker(&["info", "--format", "{{.MemTotal}}"]).parse().unwrap();
    Request::repository(subject).set("limits.memory_mb", (engine_bytes >> 20) * 6 / 10)
}

#[test]
fn memory_that_holds_jobs_back_is_named_once_and_overcommit_lifts_it() {
    let image = need!(docker::shell());
    let requests = ["a", "b", "c"].map(large);
    let mock = Mock::always(submit());
    for (jobs, notices) in [("3", 1), ("1", 0)] {
        let finished = Bridge::new(&mock).image(image).args(["--jobs", jobs]).run(&requests);
        assert_eq!(finished.endings(), ["candidate"; 3]);
        assert_eq!(finished.stderr.matches("memory holds --jobs").count(), notices, "{}", finished.stderr);
    }

    let (mock, output) = (Mock::always(Reply::Stall), tempfile::tempdir().unwrap());
    let mut bridge = Bridge::new(&mock).image(image).args(["--overcommit", "2"]).path("--output-dir", &output).spawn();
    for request in &requests {
        bridge.send(request);
    }
    soon("all three run at once", || mock.count() == 3);
    for subject in ["a", "b", "c"] {
        bridge.cancel(subject);
    }
    let finished = bridge.finish();
    assert_eq!((finished.endings(), &*finished.stderr), (vec!["cancelled"; 3], ""));
}

#[test]
fn a_trial_that_the_machine_kills_goes_on_and_pays_for_nothing_twice() {
    let image = need!(docker::task());
    let is_lowered = Arc::new(AtomicBool::new(false));
    let lowered = is_lowered.clone();
    let mock = Mock::new(move |call| match call.replies() {
        0 => run("echo two > a.txt"),
        1 => {
            soon("the limit is lowered", || lowered.load(Ordering::Relaxed));
            run(HOG)
        }
        _ => submit(),
    });
    let test = "#!/bin/bash\ngrep -c two /app/a.txt > /logs/verifier/reward.txt";
    let request = Request::repository("a").in_place(image).set("limits.memory_mb", 1024);
    let request = request.set("verify", true).set("verifier", json!({"files": {"test.sh": test}}));
    let output = tempfile::tempdir().unwrap();
    let mut bridge = Bridge::new(&mock).args(["--overcommit", "4"]).path("--output-dir", &output).spawn();
    bridge.send(&request);
    soon("the second call, and no loader", || mock.count() == 2 && bridge.containers().len() == 1);
    // A limit lowered from outside stands in for a machine that is short of memory.
    docker::docker(&["update", "--memory", "48m", "--memory-swap", "48m", &bridge.containers()[0]]);
    is_lowered.store(true, Ordering::Relaxed);

    let finished = bridge.finish();
    assert_eq!((finished.endings(), finished.code), (vec!["candidate"], Some(0)), "{}", finished.stderr);
    let line = &finished.lines[0];
    assert_eq!((&line.json("result.json")["continued"], mock.count()), (&json!(true), 3));
    assert_eq!(line.tool_replies()[1], format!("exit=0\n{}\n", 200 << 20));
    assert_eq!(line.json("reward.json")["reward"], 1.0);
}

#[test]
fn a_kill_at_the_trials_own_limit_ends_as_it_does_without_the_flag() {
    let image = need!(docker::shell());
    let mock = Mock::scripted([("told", vec![run(HOG)])]);
    let requests = [Request::repository("told"), Request::command("installed", &format!("{HOG}; exit 1"))];
    let output = tempfile::tempdir().unwrap();
    let plain = Bridge::new(&Mock::scripted([("told", vec![run(HOG)])])).image(image).run(&requests).by_subject();
    let bridge = Bridge::new(&mock).image(image).args(["--overcommit", "4"]).path("--output-dir", &output);
    let finished = bridge.run(&requests);
    for line in &finished.lines {
        line.ends(plain[line.subject()].ending());
    }
    assert!(finished.by_subject()["told"].tool_replies()[0].contains("out of memory"));
    assert_eq!(mock.count(), 2);
    assert!(!finished.stderr.contains("installed:a:w0: a process was killed"), "{}", finished.stderr);
}

#[test]
fn overcommit_needs_a_journal_and_a_sensible_factor() {
    for (factor, complaint) in [("2", "--output-dir"), ("0.5", "from 1 to 100"), ("nan", "from 1 to 100")] {
        let finished = Bridge::offline().args(["--overcommit", factor]).feed("");
        assert!(finished.code == Some(2) && finished.stderr.contains(complaint), "{}", finished.stderr);
    }
}
