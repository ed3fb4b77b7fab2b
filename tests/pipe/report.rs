//! `report`, on files of made-up result lines and on real output directories.

use std::path::Path;

use crate::support::bridge::Finished;
use crate::support::*;

fn report(path: &Path, options: &[&str]) -> Finished {
    Bridge::offline().path("report", path).args(options).feed("")
}

fn report_on(lines: &[Value], options: &[&str]) -> Finished {
    report_on_text(&lines.iter().map(|line| format!("{line}\n")).collect::<String>(), options)
}

fn report_on_text(text: &str, options: &[&str]) -> Finished {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    report(file.path(), options)
}

#[track_caller]
fn figures(finished: Finished) -> Value {
    assert_eq!(finished.code, Some(0), "{}", finished.stderr);
    finished.lines[0].0.clone()
}

#[track_caller]
fn assert_has(found: &Value, expected: Value) {
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&found[key], value, "{key} of {found:#}");
    }
}

fn line(cell: &str, outcome: Value, cost: impl Into<Value>) -> Value {
    json!({"cell_id": cell, "outcome": outcome, "usage": {"cost_usd": cost.into()}, "artifacts": {}})
}

fn with(mut line: Value, artifact: &str, content: impl ToString) -> Value {
    line["artifacts"][artifact] = content.to_string().into();
    line
}

fn candidate(cell: &str) -> Value {
    with(line(cell, json!({"kind": "candidate", "patch_ref": "sha256:0"}), 0.25), "candidate.patch", cell)
}

fn graded(cell: &str, reward: f64) -> Value {
    with(candidate(cell), "reward.json", json!({"reward": reward}))
}

fn gave_up(cell: &str) -> Value {
    let detail = "agent stopped without submitting: turn_limit";
    line(cell, json!({"kind": "candidate_failure", "cause": "no_submission", "detail": detail}), 0.25)
}

fn outage(cell: &str, cost: impl Into<Value>) -> Value {
    let detail = "agent loop stopped: provider_error: 503";
    line(cell, json!({"kind": "infrastructure_failure", "cause": "enforcement", "detail": detail}), cost)
}

fn rejection(cell: impl Into<Value>, cause: &str) -> Value {
    json!({"cell_id": cell.into(), "line": 1, "outcome": {"kind": "rejected", "cause": cause, "detail": ""}})
}

#[test]
fn each_task_weighs_the_same_and_what_is_unscored_is_in_no_mean() {
    let lines = [
        graded("x:old:w0", 1.0),
        graded("x:old:w1", 1.0),
        graded("x:old:w2", 1.0),
        with(gave_up("y:old:w0"), "reward.json", json!({"reward": 0})),
        outage("y:old:w1", 0.5),
        outage("z:old:w0", 0.5),
        graded("x:new:w0", 1.0),
        graded("y:new:w0", 0.5),
        graded("z:new:w0", 0.0),
        candidate("x:plain:w0"),
        gave_up("y:plain:w0"),
        rejection("z:plain:w0", "unknown_route"),
        rejection(Value::Null, "invalid_json"),
    ];
    let found = figures(report_on(&lines, &["--json"]));
    assert_has(&found["arms"][0], json!({"arm": "new", "mean_reward": 0.5, "scored": 3, "cost_per_solved_usd": 0.75}));
    let old = json!({
        "arm": "old", "mean_reward": 0.5, "tasks": 2, "tasks_missing": 1, "scored": 4, "solved": 3, "unscored": 2,
        "cost_usd": 2.0, "failures": {"no_submission: turn_limit": 1},
        "unscored_causes": {"enforcement: provider_error": 2},
    });
    assert_has(&found["arms"][1], old);
    let plain =
        json!({"mean_reward": null, "scored": 0, "ungraded": 2, "unscored_causes": {"rejected: unknown_route": 1}});
    assert_has(&found["arms"][2], plain);
    assert_eq!(found["differences"].as_array().unwrap().len(), 1);
    assert_has(
        &found["differences"][0],
        json!({"arm": "old", "baseline": "new", "tasks": 2, "mean_difference": -0.25}),
    );
    assert_has(&found, json!({"cost_usd": 3.25, "stray_rejections": 1}));

    let table = report_on(&lines, &[]).stdout;
    let words = table.split_whitespace().collect::<Vec<_>>().join(" ");
    let expected = [
        "old 0.500 0.000 to 1.000 2 4 0 2 $2.00 $0.6667",
        "old - new -0.250",
        "old no_submission: turn_limit 1",
        "old enforcement: provider_error 2",
        "plain - - 0 0 2 1 $0.5000 -",
        "$3.25 billed",
    ];
    for row in expected {
        assert!(words.contains(row), "no {row:?} in\n{table}");
    }
}

#[test]
fn repeats_that_agree_do_not_narrow_the_interval() {
    let interval = |repeats: usize| {
        let cells = (0..20).flat_map(|task| (0..repeats).map(move |repeat| (task, repeat)));
        let lines: Vec<_> =
            cells.map(|(task, repeat)| graded(&format!("t{task}:a:w{repeat}"), f64::from(task % 2))).collect();
        figures(report_on(&lines, &["--json"]))["arms"][0]["interval"].clone()
    };
    assert_eq!(interval(1), interval(10));
    assert!((0.25..0.3).contains(&interval(1)["low"].as_f64().unwrap()));
}

#[test]
fn a_cell_with_several_lines_counts_once_and_each_payment_once() {
    let spend = json!({"booked_usd": "0.25", "reserved_usd": "0"});
    let continued = with(graded("x:a:w0", 1.0), "result.json", json!({"continued": true, "spend": spend}));
    let spend = json!({"booked_usd": "3", "reserved_usd": "1"});
    let after_a_kill = with(graded("x:a:w0", 1.0), "result.json", json!({"spend": spend}));
    let charges = json!({"responses": [{"cost_usd": "0.5"}, {"cost_usd": null, "reserved_usd": "2"}]});
    let cases = [
        // A discarded attempt is paid for.
        (vec![outage("x:a:w0", 0.5), graded("x:a:w0", 1.0)], json!({"cost_usd": 0.75, "unscored": 0})),
        // A resumed run prints what it stored.
        (vec![graded("x:a:w0", 1.0), graded("x:a:w0", 1.0)], json!({"cost_usd": 0.25, "replaced_verdicts": 0})),
        (vec![outage("x:a:w0", 0.125), outage("x:a:w0", 0), continued], json!({"cost_usd": 0.25})),
        (vec![graded("x:a:w0", 0.0), graded("x:a:w0", 1.0)], json!({"cost_usd": 0.5, "replaced_verdicts": 1})),
        (
            vec![graded("x:a:w0", 1.0), outage("x:a:w0", 0.5), rejection("x:a:w0", "duplicate_cell")],
            json!({"cost_usd": 0.75}),
        ),
        (vec![outage("x:a:w0", Value::Null), graded("x:a:w0", 1.0)], json!({"attempts_of_unknown_cost": 1})),
        (
            vec![with(outage("x:a:w0", Value::Null), "trajectory.json", charges), graded("x:a:w0", 1.0)],
            json!({"cost_usd": 0.75, "reserved_usd": 2.0, "attempts_of_unknown_cost": 0}),
        ),
        // An attempt that was killed printed no line, but the next one knows of it.
        (vec![outage("x:a:w0", 0.5), after_a_kill], json!({"cost_usd": 3.0, "reserved_usd": 1.0})),
    ];
    for (lines, expected) in cases {
        let found = figures(report_on(&lines, &["--json"]));
        assert_has(&found["arms"][0], json!({"scored": 1, "mean_reward": 1.0}));
        assert_has(&found["arms"][0], expected);
    }
}

#[test]
fn predictions_have_one_line_a_task_and_name_what_is_left_out() {
    let lines = [
        candidate("org__x-1:a:w10"),
        candidate("org__x-1:a:w2"),
        outage("org__x-1:a:w0", 0),
        with(gave_up("org__y-2:a:w0"), "stopped/candidate.patch", "so far"),
        outage("org__z-3:a:w0", 0),
        candidate("org__x-1:b:w0"),
    ];
    let ambiguous = report_on(&lines, &["--predictions"]);
    assert!(ambiguous.code == Some(2) && ambiguous.stderr.contains("--arm with one of a, b"), "{}", ambiguous.stderr);

    let chosen = report_on(&lines, &["--predictions", "--arm", "a"]);
    let prediction = |id, patch| json!({"instance_id": id, "model_name_or_path": "a", "model_patch": patch});
    let printed: Vec<_> = chosen.lines.iter().map(|line| line.0.clone()).collect();
    assert_eq!(printed, [prediction("org__x-1", "org__x-1:a:w2"), prediction("org__y-2", "so far")]);
    assert!(chosen.stderr.contains("org__z-3"));
    let later = figures(report_on(&lines[..5], &["--predictions", "--repeat", "10"]));
    assert_eq!(later, prediction("org__x-1", "org__x-1:a:w10"));
}

#[test]
fn only_a_last_line_may_be_cut_short() {
    let whole = format!("{}\n", graded("x:a:w0", 1.0));
    for length in (1..whole.len() - 1).step_by(3) {
        let growing = report_on_text(&format!("\u{feff}{whole}\r\n{}", &whole[..length]), &["--json"]);
        assert!(growing.stderr.contains("line 3 is left out"), "{}", growing.stderr);
        assert_eq!(figures(growing)["arms"][0]["scored"], 1);
    }
    let empty = tempfile::tempdir().unwrap();
    let refused = [
        (report_on_text(&format!("{}\n{whole}", &whole[..20]), &[]), "line 1 is not a result"),
        (report_on_text(&Request::new("a").to_string(), &[]), "missing field `outcome`"),
        (report_on_text(&whole, &["--arm", "b"]), "no arm \"b\"; it has a"),
        (report(empty.path(), &[]), "pass the --output-dir"),
    ];
    for (finished, message) in refused {
        assert!(finished.code == Some(2) && finished.stderr.contains(message), "{message}: {}", finished.stderr);
    }
}

#[test]
fn a_running_directory_shows_discarded_and_reserved_money() {
    need!(docker::engine());
    let mock = Mock::new(|call| match (call.subject.as_str(), call.turn) {
        ("stalled", _) => Reply::Stall,
        ("re-run", 0) => mock::answer("x").with("choices", json!([])),
        _ => mock::answer("x"),
    });
    let out = tempfile::tempdir().unwrap();
    let mut bridge = Bridge::new(&mock).path("--output-dir", &out).spawn();
    let mut lines = Vec::new();
    for ending in ["provider_response", "candidate"] {
        bridge.send(&Request::new("re-run"));
        lines.push(bridge.next().ends(ending).0.clone());
    }
    bridge.send(&Request::new("stalled"));
    soon("the stalled call", || mock.count() == 3);

    let running = figures(report(out.path(), &["--json"]));
    let expected = json!({"arm": "a", "ungraded": 1, "unscored_causes": {"unfinished": 1}, "cost_usd": 0.002});
    assert_has(&running["arms"][0], expected);
    assert!(running["reserved_usd"].as_f64().unwrap() > 0.0);
    assert!(figures(report(out.path(), &["--predictions"]))["model_patch"].as_str().unwrap().contains("+x"));
    let capture = |cell| Bridge::offline().path("capture", out.path().join(cell)).feed("");
    assert!(capture("stalled:a:w0").stderr.contains("has ended yet"));
    // A full disk, or a crash, can leave the viewer's file like this.
    std::fs::write(out.path().join("re--run-a-w0/result.json"), "").unwrap();
    assert_eq!(figures(report(out.path(), &["--json"])), running);

    bridge.cancel("stalled");
    lines.push(bridge.next().ends("cancelled").0.clone());
    bridge.finish();
    let ended = figures(report(out.path(), &["--json"]));
    assert_has(
        &ended["arms"][0],
        json!({"unscored_causes": {"cancelled": 1}, "reserved_usd": running["reserved_usd"]}),
    );
    assert_eq!(figures(report_on(&lines, &["--json"])), ended);
    assert!(capture("re-run:a:w0").lines[0]["steps"].is_array());
}

#[test]
fn the_first_stored_format_can_be_reported_on() {
    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/formats/1/out");
    let found = figures(report(&stored, &["--json"]));
    assert!(found["arms"][0]["ungraded"].as_u64() >= Some(1) && found["cost_usd"].as_f64() > Some(0.0), "{found}");
}
