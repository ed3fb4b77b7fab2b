//! What Assay's studies set, and what its metrics read.

use super::{bound, messages_of, tool};
use crate::support::*;

fn pick(items: &Value, keys: &[&str]) -> Value {
    let pick_from = |item: &Value| keys.iter().map(|key| item[key].clone()).collect::<Value>();
    items.as_array().unwrap().iter().map(pick_from).collect()
}

#[test]
fn the_trajectory_and_the_result_count_tools_and_cost() {
    let image = need!(docker::shell());
    let calls = [
        call("read_file", json!({"path": "long"})),
        call("read_file", json!({"path": "/workspace/a.txt"})),
        call("run_command", json!({"command": "pwd; exit 3"})),
        call("run_command", json!("[")),
    ];
    let mock = Mock::scripted([("a", vec![completion(calls), run("seq 100000")])]);
    let request = bound(Request::repository("a").file("workspace/long", "line\n".repeat(9000)), image);
    let line = Bridge::new(&mock).image(image).one(&request);
    let trajectory = line.ends("candidate").json("trajectory.json");

    let tools = json!([
        ["read_file", {"path": "long"}, 0, true],
        ["read_file", {"path": "/workspace/a.txt"}, 0, false],
        ["run_command", {"command": "pwd; exit 3"}, 3, false],
        ["run_command", null, null, false],
        ["run_command", {"command": "seq 100000"}, 0, true],
        ["submit_output", {"summary": "done"}, 0, false],
    ]);
    let turn = &trajectory["turns"][0];
    assert_eq!(pick(&turn["tool_calls"], &["name", "arguments", "exit_code", "truncated"]), tools);
    assert_eq!(turn["tool_calls"][2]["returned_text"], "exit=3\n/workspace\n");
    assert_eq!(
        pick(&trajectory["turns"], &["turn", "submission", "usage"]),
        json!([["T1", {"summary": "done"}, line["usage"]]])
    );
    let events = json!([
        ["model_request", 1],
        ["tool_output_truncated", 1],
        ["model_request", 2],
        ["tool_output_truncated", 2],
        ["model_request", 3],
        ["submitted", 3],
    ]);
    assert_eq!(pick(&trajectory["events"], &["kind", "turn"]), events);
    let usage = json!({
        "prompt_tokens": 300, "completion_tokens": 30, "cost_usd": 0.003, "requests": 3, "tool_calls": 6, "codeintel_queries": 0,
    });
    assert_eq!(trajectory["actual_usage"], usage);

    let facts = json!({
        "submissions": [{"summary": "done"}], "run_command_calls": 3, "run_command_scope_unclassified": 3,
        "run_command_scope_unclassified_rate": 1.0, "read_calls": 2, "truncated_reads": 1, "truncated_read_rate": 0.5,
    });
    for (name, value) in facts.as_object().unwrap() {
        assert_eq!(line.json("result.json")[name], *value, "{name}");
    }
    let prompt = trajectory["messages"][0]["content"].as_str().unwrap();
    assert!(prompt.contains("copy is /workspace:") && prompt.contains("/cache") && !prompt.contains("/submission"));
}

#[test]
fn a_study_can_force_tools_seed_messages_add_fields_and_follow_up() {
    let image = need!(docker::shell());
    let mut seeded_call = call("read_file", json!({"path": "index"}));
    seeded_call["id"] = "seed".into();
    let prefix = json!([
        {"role": "assistant", "content": null, "tool_calls": [seeded_call]},
        {"role": "tool", "tool_call_id": "seed", "content": "An index."},
    ]);
    let verdict = json!({"type": ["string", "null"], "enum": ["complete", "unsure", null]});
    let options = json!({
        "kind": "repository", "tool_choice": "required", "message_prefix": prefix,
        "submit_fields": {"verdict": verdict}, "follow_ups": ["Are you sure?"],
    });
    let submissions = [json!({"summary": "first", "verdict": null}), json!({"summary": "last", "verdict": "complete"})];
    let script = vec![
        tool("submit_output", json!({"summary": "", "verdict": "perfect"})),
        tool("submit_output", submissions[0].clone()),
        run("echo two > a.txt"),
        tool("submit_output", submissions[1].clone()),
    ];
    let mock = Mock::scripted([("a", script)]);
    let line = Bridge::new(&mock).image(image).one(&bound(Request::new("a").set("agent", options), image));
    assert_eq!(line.ends("candidate").artifact("candidate_files/a.txt"), "two\n");

    let calls = mock.calls();
    assert!(calls.iter().all(|call| call.body["tool_choice"] == "required"));
    assert_eq!(json!(messages_of(&calls[0])[2..]), prefix);
    let schema = &calls[0].body["tools"][4]["function"]["parameters"];
    assert_eq!((&schema["properties"]["verdict"], &schema["required"]), (&verdict, &json!(["summary", "verdict"])));
    assert!(line.tool_replies()[1].starts_with("error: invalid arguments: `verdict`"));
    assert_eq!(messages_of(&calls[2]).last().unwrap(), &json!({"role": "user", "content": "Are you sure?"}));

    let turns = &line.json("trajectory.json")["turns"];
    assert_eq!(pick(turns, &["turn", "submission"]), json!([["T1", submissions[0]], ["T2", submissions[1]]]));
    assert_eq!(
        pick(&turns[0]["tool_calls"], &["name", "exit_code"]),
        json!([["submit_output", null], ["submit_output", 0]])
    );
    assert_eq!(pick(&turns[1]["tool_calls"], &["name"]), json!([["run_command"], ["submit_output"]]));
    assert_eq!(turns[1]["usage"]["requests"], 2);
    assert_eq!(line.json("result.json")["submissions"], json!(submissions));
}

#[test]
fn an_empty_answer_is_a_candidate_that_changes_nothing_only_when_bound() {
    let image = need!(docker::shell());
    let requests = [Request::new("free"), bound(Request::new("bound"), image)];
    let lines = Bridge::new(&Mock::always(mock::answer(""))).image(image).run(&requests).by_subject();
    lines["free"].ends("invalid_tool_call");
    let line = lines["bound"].ends("candidate");
    assert_eq!((line.artifact("candidate.patch"), line.artifact("output")), ("", ""));
    assert_eq!(line["outcome"]["tree_digest"], line["outcome"]["baseline_tree_digest"]);
}

#[test]
fn a_trajectory_that_is_cut_to_fit_keeps_its_counts_and_replays() {
    let image = need!(docker::shell());
    let mock = Mock::scripted([("a", vec![run("seq 150000"); 9])]);
    let options = json!({
        "kind": "repository", "max_tool_output_bytes": 1 << 20, "max_conversation_bytes": 1_200_000,
        "max_request_bytes": 2 << 20, "max_cost_usd": 100,
    });
    let request = Request::new("a").set("agent", options);
    let live = Bridge::new(&mock).image(image).run([&request]);
    let line = live.lines[0].ends("candidate");
    let trajectory = line.json("trajectory.json");
    assert!(trajectory["cut"].is_string() && line.artifact("trajectory.json").len() <= 8_000_000);
    assert_eq!(trajectory["turns"][0]["tool_calls"].as_array().unwrap().len(), 10);
    assert_eq!(trajectory["actual_usage"]["requests"], 10);

    let recording = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&recording, &live.stdout).unwrap();
    assert_eq!(Bridge::new(&mock).image(image).path("--replay", &recording).one(&request)["outcome"], line["outcome"]);
}
