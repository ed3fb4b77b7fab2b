//! The golden lines and schemas in `fixtures/`. `UPDATE_FIXTURES=1 cargo test fixtures` writes them anew.

use std::path::PathBuf;

use pier_bridge::contract::{CheckedLine, Identity, TrialRequest, TrialResult};

use crate::support::mock::answer;
use crate::support::request::reference;
use crate::support::*;

fn path(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("fixtures").join(name)
}

fn updating() -> bool {
    std::env::var_os("UPDATE_FIXTURES").is_some()
}

#[track_caller]
fn assert_current(name: &str, content: &str) {
    if updating() {
        write_files(&path(""), [(name, content)]);
    }
    let stored = std::fs::read_to_string(path(name)).unwrap_or_default();
    assert!(
        without_lock_digest(&stored) == without_lock_digest(content),
        "fixtures/{name} has drifted; run `UPDATE_FIXTURES=1 cargo test fixtures`. Now:\n{content}"
    );
}

/// A result names the lock files that the bridge was built from, and its manifest has a checksum over that.
fn without_lock_digest(lines: &str) -> String {
    let mut masked = lines.to_owned();
    for line in lines.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok()) {
        let Some(configuration) = line["artifacts"]["configuration.json"].as_str() else { continue };
        masked = masked.replace(&reference(configuration), "");
        if let Some(digest) = Line(line.clone()).json("configuration.json")["identity"]["lock_digest"].as_str() {
            masked = masked.replace(digest, "");
        }
    }
    masked
}

/// The binary with no key and no `--routes`, as a caller would run it.
fn replay(recording: &std::path::Path) -> assert_cmd::Command {
    let mut bridge = assert_cmd::cargo::cargo_bin_cmd!("pier-bridge");
    bridge.env_remove("OPENROUTER_API_KEY").arg("--keep-order").arg("--replay").arg(recording);
    bridge
}

fn stdout(bridge: &mut assert_cmd::Command, input: impl Into<Vec<u8>>) -> String {
    String::from_utf8(bridge.write_stdin(input).output().unwrap().stdout).unwrap()
}

fn last_ending(lines: &str) -> String {
    Line(serde_json::from_str(lines.lines().last().unwrap()).unwrap()).ending().to_owned()
}

/// Records the requests against the script, if updating, and replays them from the stored lines.
fn replayed(results: &str, requests: &[Request], mock: &Mock, options: &[&str]) -> String {
    let input: String = requests.iter().map(Request::to_string).collect();
    if updating() {
        let live = Bridge::new(mock).args(["--jobs", "1", "--keep-order"]).args(options).run(requests);
        write_files(&path(""), [(results, live.stdout)]);
    }
    let lines = stdout(&mut replay(&path(results)), input);
    assert_current(results, &lines);
    lines
}

#[test]
fn schemas() {
    let schemas = [
        ("trial-request", schemars::schema_for!(TrialRequest)),
        ("trial-result", schemars::schema_for!(TrialResult)),
        ("checked-line", schemars::schema_for!(CheckedLine)),
        ("bridge-identity", schemars::schema_for!(Identity)),
    ];
    for (name, schema) in schemas {
        assert_current(&format!("schema/{name}.schema.json"), &format!("{:#}\n", schema.as_value()));
    }
}

#[test]
fn demo() {
    need!(docker::engine());
    let broken = "def merge(intervals):\n    \"\"\"Merge overlapping or touching (start, end) pairs into a sorted list.\"\"\"\n    \
        merged = []\n    for start, end in intervals:\n        if merged and start < merged[-1][1]:\n            \
        merged[-1] = (merged[-1][0], end)\n        else:\n            merged.append((start, end))\n    return merged\n";
    let tests = "from intervals import merge\n\nassert merge([(5, 6), (1, 2)]) == [(1, 2), (5, 6)]\n\
        assert merge([(1, 2), (2, 3)]) == [(1, 3)]\nassert merge([(1, 9), (2, 3)]) == [(1, 9)]\n";
    let fixed = broken.replace("in intervals:", "in sorted(intervals):").replace("start <", "start <=");
    let fixed = fixed.replace("[0], end)", "[0], max(end, merged[-1][1]))");
    let repository = [("intervals.py".into(), broken.into()), ("test_intervals.py".into(), tests.into())].into();
    let task = Request::new("intervals")
        .files(&repository)
        .file("instruction.md", "`merge` in intervals.py fails test_intervals.py. Fix it.\n")
        .file("submission/CONTRACT.md", "Submit the whole corrected intervals.py.\n");
    let requests = [0, 1].map(|repeat| task.clone().set("cell_id", format!("intervals:scripted:w{repeat}")));
    let mock =
        Mock::always(answer(&fixed).with("choices.0.message.content", "Scripted for the demo; no provider sent this."));

    assert_current("demo/requests.jsonl", &requests.iter().map(Request::to_string).collect::<String>());
    let lines = replayed("demo/recording.jsonl", &requests, &mock, &[]);
    assert_eq!(lines.lines().map(last_ending).collect::<Vec<_>>(), ["candidate"; 2]);
}

#[test]
fn outcomes() {
    need!(docker::engine());
    let image = stdout(&mut replay("/dev/null".as_ref()), Request::new("x").to_string());
    let image =
        Line(serde_json::from_str(&image).unwrap()).json("configuration.json")["identity"]["bridge_image_digest"]
            .clone();
    let good = || answer("answer = 42\n");
    let plain = || Request::new("task");
    let bound = || plain().bound(image.as_str().unwrap());
    let text = |content: &str| completion([]).with("choices.0.message.content", content);
    let cases = [
        ("candidate", plain(), good()),
        ("candidate.bound", bound(), good()),
        ("no_tool_call", plain(), text("Here is my answer.")),
        ("empty_reply", plain(), text("")),
        ("invalid_tool_call", plain(), answer("")),
        ("output_token_limit", plain(), good().with("choices.0.native_finish_reason", "max_output_tokens")),
        ("conversation_limit", bound(), Reply::error("400 Bad Request", "The maximum context length is 8192 tokens.")),
        ("cost_limit", bound().set("agent", json!({"max_cost_usd": 0.001})), good()),
        ("binary_payload", bound(), answer("a\0b")),
        ("harness_deadline", plain().set("limits.timeout_s", 1), good().after_ms(2000)),
        ("transport_failure", plain(), Reply::Cut),
        ("provider_response", plain(), good().with("choices", Value::Null)),
        ("provider_error", plain(), Reply::error("404 Not Found", "Scripted notice: this model is retired.")),
        ("provider_identity", plain(), good().with("provider", "Another Provider")),
        ("provider_usage", plain(), good().with("usage.cost", Value::Null)),
        ("unexpected_field", plain(), good().with("surprise", true)),
        ("response_limit", bound().set("agent", json!({"max_response_bytes": 100})), good()),
        ("route_closed", plain(), good().with("model", "another/model")),
        ("run_budget", plain(), good()),
    ];
    for (name, request, reply) in cases {
        let mut requests = vec![request];
        if name == "route_closed" {
            requests.push(Request::new("next"));
        }
        let options: &[&str] = if name == "run_budget" { &["--max-cost", "0.001"] } else { &[] };
        let input: String = requests.iter().map(Request::to_string).collect();
        assert_current(&format!("golden/{name}.request.jsonl"), &input);
        let lines = replayed(&format!("golden/{name}.result.jsonl"), &requests, &Mock::always(reply), options);
        assert_eq!(last_ending(&lines), name.trim_end_matches(".bound"));
    }
}

/// These responses are too large to keep in a result, so the lines are made from recordings that are not stored.
#[test]
fn outcomes_of_huge_answers() {
    need!(docker::engine());
    for (name, answer_bytes, storage_mb) in
        [("oversized_artifact", 8_000_001, 64), ("storage_exhausted", 8_500_000, 16)]
    {
        let request = Request::new("task").set("agent", json!({"max_response_bytes": 9_000_000}));
        let request = request.set("limits.storage_mb", storage_mb);
        let mut recorded: Value =
            serde_json::from_slice(&std::fs::read(path("golden/candidate.result.jsonl")).unwrap()).unwrap();
        let trajectory = recorded["artifacts"]["trajectory.json"].as_str().unwrap();
        recorded["artifacts"]["trajectory.json"] = trajectory.replace("answer = 42", &"x".repeat(answer_bytes)).into();
        let recording = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&recording, recorded.to_string()).unwrap();
        let lines = stdout(&mut replay(recording.path()), request.to_string());
        assert_current(&format!("golden/{name}.request.jsonl"), &request.to_string());
        assert_current(&format!("golden/{name}.result.jsonl"), &lines);
        assert_eq!(last_ending(&lines), name);
    }
}

#[test]
fn outcomes_without_a_call() {
    need!(docker::engine());
    let silent_engine = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let lax_engine = need!(proxy::Proxy::start(Some(("\"ReadonlyRootfs\"", "\"ReadonlyRootfx\""))));
    let request = Request::new("task").to_string();
    let mut cases = vec![
        ("sandbox_failure", request.clone(), ("DOCKER_HOST", lax_engine.host.clone())),
        ("container_start", request.clone(), ("DOCKER_HOST", "unix:///no/docker.sock".into())),
        (
            "cancelled",
            format!("{request}{}\n", json!({"cancel": "task:a:w0"})),
            ("DOCKER_HOST", format!("tcp://{}", silent_engine.local_addr().unwrap())),
        ),
    ];
    if cfg!(debug_assertions) {
        cases.push(("unexpected_exception", request, ("PIER_BRIDGE_PANIC_IN", "task:a:w0".into())));
    }
    for (name, input, (variable, value)) in cases {
        assert_current(&format!("golden/{name}.request.jsonl"), &input);
        let lines = stdout(replay("/dev/null".as_ref()).env(variable, value), input);
        assert_current(&format!("golden/{name}.result.jsonl"), &lines);
        assert_eq!(last_ending(&lines), name);
    }
}

#[test]
fn rejections() {
    need!(docker::engine());
    let plain = || Request::new("task");
    let repeated = plain().to_string().repeat(2);
    let cases = [
        ("invalid_json", "{\"cell_id\": \"task:a:w0\",\n".into()),
        ("line_too_long", format!("\"{}\"\n", "x".repeat(256 << 20))),
        ("invalid_request", plain().set("limits.pids", 2.0).to_string()),
        ("invalid_package", plain().file("workspace/../escape", "").to_string()),
        ("package_digest_mismatch", plain().set("package_digest", reference("")).to_string()),
        ("package_too_large", plain().set("agent", json!({"max_request_bytes": 100})).to_string()),
        ("unknown_route", plain().set("model_route.model", "no/such-model").to_string()),
        ("missing_api_key", plain().set("model_route.endpoint", "http://127.0.0.1:9/api/v1").to_string()),
        ("image_mismatch", plain().bound(&reference("")).to_string()),
        ("duplicate_cell", repeated),
        ("unsupported_network_policy", plain().set("network_policy", "egress-lan-host-port").to_string()),
        ("unsupported_limits", plain().set("limits.cpu", 0.001).to_string()),
    ];
    for (name, input) in cases {
        if name != "line_too_long" {
            assert_current(&format!("golden/{name}.request.jsonl"), &input);
        }
        let lines = match name {
            "missing_api_key" => Bridge::offline().path("--routes", path("golden/routes.toml")).feed(input).stdout,
            _ => stdout(&mut replay("/dev/null".as_ref()), input),
        };
        assert_current(&format!("golden/{name}.result.jsonl"), &lines);
        assert_eq!(last_ending(&lines), name);
    }
}
