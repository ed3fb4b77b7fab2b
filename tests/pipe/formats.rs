//! What earlier releases stored. `fixtures/formats` is never regenerated.
#![cfg(target_arch = "x86_64")]

use tempfile::TempDir;

use crate::support::*;

/// The files of `fixtures/formats/<directory>`, and a copy of them that a bridge may write to.
fn copy_of(directory: &str) -> (Tree, TempDir) {
    let stored = read_tree(format!("{}/fixtures/formats/{directory}", env!("CARGO_MANIFEST_DIR")).as_ref());
    let copy = tempfile::tempdir().unwrap();
    write_files(copy.path(), &stored);
    (stored, copy)
}

#[test]
fn what_the_first_release_stored_still_resumes_and_replays() {
    need!(docker::engine());
    let (stored, copy) = copy_of("1");
    let bridge = |option, path| {
        Bridge::offline().path("--routes", copy.path().join("routes.toml")).path(option, copy.path().join(path))
    };
    let (request, line) = (&stored["request.jsonl"], "out/task-a-w0/trial-result.json");
    let resumed = bridge("--output-dir", "out").feed(request.clone());
    assert_eq!(resumed.stdout.as_bytes(), stored[line]);
    assert!(copy.path().join("out/task-a-w0/artifacts/output").exists(), "what follows from the line is restored");
    assert_eq!(bridge("--replay", line).feed(request.clone()).lines[0]["outcome"], resumed.lines[0]["outcome"]);
    // The ledger's $0.001 is what takes the next call over this cap.
    let next = String::from_utf8_lossy(request).replace("task:a:w0", "task:a:w1");
    let capped = bridge("--output-dir", "out").env("OPENROUTER_API_KEY", KEY).args(["--max-cost", "0.004"]).feed(next);
    assert!(capped.lines[0].ends("run_budget").detail().contains("$0.003 left"));
}

#[test]
fn the_first_releases_repository_trials_are_not_run_again_and_replay_to_the_same_end() {
    need!(docker::engine());
    let (stored, copy) = copy_of("1");
    docker::try_docker(&["load"], &stored["repository/image.tar"]).unwrap();
    let bridge = |option, path| {
        let bridge = Bridge::offline().path("--routes", copy.path().join("routes.toml")).args(["--keep-order"]);
        bridge.image("pier-test-format:1").path(option, copy.path().join(path))
    };
    let requests = &stored["repository/requests.jsonl"];
    let subjects = ["edit", "bound", "talk", "limited", "costly", "command"];
    let lines = subjects.map(|subject| stored[&format!("repository/out/{subject}-a-w0/trial-result.json")].clone());
    let recorded = lines.each_ref().map(|line| serde_json::from_slice::<Value>(line).unwrap());

    // With no key, only the one cell that has no verdict is refused.
    let resumed = bridge("--output-dir", "repository/out").feed(requests.clone());
    for (index, subject) in subjects.into_iter().enumerate() {
        match subject {
            "limited" => assert_eq!(resumed.lines[index].ending(), "missing_api_key"),
            _ => assert_eq!(resumed.lines[index].0, recorded[index]),
        }
    }

    write_files(copy.path(), [("recording", lines.concat())]);
    let replayed = bridge("--replay", "recording").feed(requests.clone());
    assert_eq!(replayed.lines.len(), recorded.len());
    for (line, recorded) in replayed.lines.iter().zip(recorded.map(Line)) {
        assert_eq!(line.ends(recorded.ending())["outcome"]["patch_ref"], recorded["outcome"]["patch_ref"]);
        assert_eq!(line["usage"]["requests"], recorded["usage"]["requests"], "{}", line.subject());
    }
}

/// A live trial that gets these responses ends otherwise today.
#[test]
fn the_first_releases_recordings_keep_their_rules() {
    need!(docker::engine());
    let recordings = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/formats/1/recordings");
    for ending in ["binary_payload", "conversation_limit", "cost_limit", "response_limit"] {
        let request = std::fs::read(recordings.join(format!("{ending}.request.jsonl"))).unwrap();
        let replay = Bridge::offline().path("--replay", recordings.join(format!("{ending}.result.jsonl")));
        assert_eq!(replay.feed(request).endings(), [ending]);
    }
}

#[test]
fn what_the_second_release_stored_still_resumes_continues_and_replays() {
    need!(docker::engine());
    let (stored, copy) = copy_of("");
    docker::try_docker(&["load"], &stored["1/repository/image.tar"]).unwrap();
    let run = |option, path| {
        let bridge = Bridge::offline().path("--routes", copy.path().join("2/routes.toml"));
        let bridge = bridge.env("OPENROUTER_API_KEY", KEY).image("pier-test-format:1");
        bridge.path(option, copy.path().join(path)).feed(stored["2/requests.jsonl"].clone()).by_subject()
    };
    let line_of = |subject: &str| &stored[&format!("2/out/{subject}-a-w0/trial-result.json")][..];
    let recorded = |subject: &str| Line(serde_json::from_slice(line_of(subject)).unwrap());

    // Nothing listens on the route's port, so every edit comes from a journal.
    let resumed = run("--output-dir", "2/out");
    for subject in ["edit", "inplace"] {
        assert_eq!(resumed[subject].ends("candidate").0, recorded(subject).0);
    }
    for (subject, ending) in [("halfway", "transport_failure"), ("graded", "verifier_failure")] {
        assert_eq!(resumed[subject].ends(ending).json("result.json")["continued"], true);
        assert!(resumed[subject].artifact("stopped/candidate.patch").contains("+new\n"));
    }
    let cell = "2/out/graded-a-w0/cell.json";
    assert_eq!(std::fs::read(copy.path().join(cell)).unwrap(), stored[cell], "the verifier's fingerprint has changed");

    write_files(copy.path(), [("recording", ["edit", "inplace", "halfway", "graded"].map(line_of).concat())]);
    for (subject, line) in run("--replay", "recording") {
        let recorded = recorded(&subject);
        assert_eq!(line.ends(recorded.ending())["outcome"]["patch_ref"], recorded["outcome"]["patch_ref"]);
    }
}
