//! `--output-dir`: the layout, resuming, and failed writes.

use rustix::process::Signal;

use crate::support::mock::answer;
use crate::support::*;

fn read_json(path: std::path::PathBuf) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

#[test]
fn a_second_run_prints_stored_verdicts_and_runs_the_rest() {
    need!(docker::engine());
    let out = tempfile::tempdir().unwrap();
    let mock = Mock::scripted([
        ("good", vec![answer("x")]),
        ("poor", vec![completion([])]),
        ("cut", vec![Reply::Cut, answer("y")]),
    ]);
    let requests = ["good", "poor", "cut"].map(Request::new);
    let bridge = || Bridge::new(&mock).args(["--keep-order"]).path("--output-dir", &out);
    let first = bridge().run(&requests);
    assert_eq!(first.endings(), ["candidate", "empty_reply", "transport_failure"]);
    let trial = out.path().join("good-a-w0");
    assert_eq!(read_json(trial.join("trial-result.json")), first.lines[0].0);
    assert_eq!(read_json(trial.join("agent/trajectory.json")), first.lines[0].json("transcript.json"));
    assert_eq!(read_json(trial.join("result.json"))["agent_result"]["cost_usd"], mock::COST);
    assert_eq!(read_tree(&trial.join("artifacts"))["candidate_files/output"], b"x");

    let totals = json!({"n_completed_trials": 3, "n_errored_trials": 2, "cost_usd": null});
    assert_eq!(read_json(out.path().join("result.json"))["stats"], totals);

    let second = bridge().run(&requests);
    assert_eq!(
        (second.endings(), second.code, mock.count()),
        (vec!["candidate", "empty_reply", "candidate"], Some(0), 4)
    );
    assert!(first.stdout.lines().zip(second.stdout.lines()).take(2).all(|(first, second)| first == second));
    assert_eq!(read_json(out.path().join("cut-a-w0/attempts/1/trial-result.json")), first.lines[2].0);
    assert_eq!(bridge().env("TEST_API_KEY", "").run(&requests).stdout, second.stdout);
    assert!(read_tree(out.path()).values().all(|content| !String::from_utf8_lossy(content).contains(KEY)));

    bridge().one(&requests[0].clone().set("limits.pids", 65)).ends("duplicate_cell");
    bridge().image(docker::shell().unwrap()).one(&requests[0]).ends("duplicate_cell");
    bridge().args(["--replay", "/dev/null"]).one(&requests[0]).ends("duplicate_cell");
    bridge().one(&Request::new(&"x".repeat(251))).ends("invalid_request");
    std::fs::write(trial.join("trial-result.json"), "{").unwrap();
    assert!(bridge().one(&requests[0]).ends("duplicate_cell").detail().contains("cannot be read"));
    std::fs::remove_file(out.path().join("ledger.jsonl")).unwrap();
    assert!(bridge().feed("").stderr.contains("ledger.jsonl is missing"));
}

#[test]
fn a_call_that_a_crash_cut_off_counts_against_the_cap() {
    let image = need!(docker::shell());
    let (out, mock) = (tempfile::tempdir().unwrap(), Mock::scripted([("a", vec![run("echo hello"), Reply::Stall])]));
    let bridge = |cap| Bridge::new(&mock).image(image).args(["--max-cost", cap]).path("--output-dir", &out);
    let mut killed = bridge("0.04").spawn();
    killed.send(&Request::repository("a"));
    soon("the second call", || mock.count() == 2);
    let second = bridge("1").feed("");
    assert!(second.code == Some(2) && second.stderr.contains("another bridge"));
    killed.signal(Signal::KILL);
    killed.wait();
    assert!(std::fs::read_to_string(out.path().join("a-a-w0/attempts/1/turns.jsonl")).unwrap().contains("hello\\n"));

    let ledger = out.path().join("ledger.jsonl");
    std::fs::write(&ledger, std::fs::read_to_string(&ledger).unwrap() + r#"{"call":3,"tri"#).unwrap();
    bridge("0.04").one(&Request::repository("a")).ends("run_budget");
    bridge("0.05").one(&Request::repository("a")).ends("candidate");
}

#[test]
fn after_a_failed_write_the_paid_result_is_printed_and_nothing_new_is_paid_for() {
    need!(docker::engine());
    let out = tempfile::tempdir().unwrap();
    std::fs::create_dir_all(out.path().join("t0-a-w0/cell.partial")).unwrap();
    let mock = Mock::new(|call| answer("x").after_ms(if call.subject == "t0" { 0 } else { 3000 }));
    let requests: Vec<_> = (0..8).map(|index| Request::new(&format!("t{index}"))).collect();
    let finished = Bridge::new(&mock).args(["--jobs", "1", "--keep-order"]).path("--output-dir", &out).run(&requests);
    assert_eq!((finished.lines[0].ending(), finished.lines.len(), finished.code), ("candidate", 8, Some(1)));
    assert_eq!(mock.count(), 1);
    assert!(finished.lines[1..].iter().all(|line| line.detail().contains("--output-dir") && line["usage"].is_null()));
}

#[test]
fn a_newer_format_is_refused() {
    let out = tempfile::tempdir().unwrap();
    write_files(out.path(), [("pier-bridge.json", r#"{"format": "pier-bridge-output/99"}"#)]);
    let finished = Bridge::offline().path("--output-dir", &out).feed("");
    assert!(finished.code == Some(2) && finished.stderr.contains("newer bridge"));
}

#[test]
fn a_resume_mends_what_it_can_derive_and_names_the_rest() {
    need!(docker::engine());
    let (out, mock) = (tempfile::tempdir().unwrap(), Mock::always(answer("x")));
    let bridge = || Bridge::new(&mock).path("--output-dir", &out);
    let request = Request::new("a");
    let line = bridge().one(&request);
    let trial = out.path().join("a-a-w0");
    let without_times = || {
        let mut files = read_tree(&trial);
        assert_eq!(read_json(trial.join("result.json"))["trial_name"], "a-a-w0");
        files.remove("result.json");
        files
    };
    let whole = without_times();

    // What is emptied, and what is removed.
    let cases: [(&[&str], &[&str]); 6] = [
        (&["result.json", "artifacts/candidate.patch", "agent/trajectory.json", "../result.json"], &[]),
        (&["../config.json"], &["artifacts/output"]),
        (&[], &["cell.json"]),
        (&["cell.json"], &[]),
        (&["trial-result.json"], &[]),
        (&[], &["trial-result.json", "result.json", "cell.json"]),
    ];
    for (emptied, removed) in cases {
        for name in emptied.iter().chain(removed) {
            std::fs::remove_file(trial.join(name)).unwrap();
        }
        write_files(&trial, emptied.iter().map(|name| (name, "")));
        assert_eq!(bridge().one(&request).0, line.0, "{emptied:?} {removed:?}");
        assert!(without_times() == whole, "{emptied:?} {removed:?}");
        assert_eq!(read_json(out.path().join("result.json"))["n_total_trials"], 1);
        assert!(read_json(out.path().join("config.json"))["job_name"].is_string());
    }

    std::fs::remove_file(trial.join("cell.json")).unwrap();
    let refused = bridge().one(&request.clone().set("limits.pids", 65));
    assert!(refused.ends("duplicate_cell").detail().contains("a-a-w0/cell.json is missing"));
    assert_eq!(mock.count(), 1);
}
