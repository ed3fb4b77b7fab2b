//! The `repository` agent's loop and tools, and the images that it runs in.

use crate::support::*;

fn tool(name: &str, arguments: Value) -> Reply {
    completion([call(name, arguments)])
}

#[test]
fn the_tools_work_and_mistakes_get_an_error_reply() {
    let image = need!(docker::shell());
    let replace = |old: &str| call("replace_in_file", json!({"path": "new/dir/f", "old": old, "new": "2"}));
    let read = |path: &str, start: Value, end: Value| {
        call("read_file", json!({"path": path, "start_line": start, "end_line": end}))
    };
    let cases = [
        (call("write_file", json!({"path": "new/dir/f", "content": "one\r\ntwo\r\naaa\r\n"})), "exit=0\n"),
        (replace("two"), "exit=0\n"),
        (replace("\r\n"), "error: `old` occurs 3 times"),
        (replace("aa"), "error: `old` occurs 2 times"),
        (replace("missing"), "error: `old` occurs 0 times"),
        (replace(""), "error: "),
        (read("/submission/worktree/new/dir/f", json!(2), json!(2)), "exit=0\n2\r\n"),
        (call("read_file", json!({"path": "./new/../a.txt"})), "exit=0\none\n"),
        (read("a.txt", json!(3), Value::Null), "error: start_line is past the end; the file has 1 lines"),
        (read("a.txt", json!(0), Value::Null), "error: "),
        (read("nothing", Value::Null, Value::Null), "error: No such file"),
        (read("new", Value::Null, Value::Null), "error: not a regular file"),
        (read("/workspace/a.txt", Value::Null, Value::Null), "error: the path is outside"),
        (call("write_file", json!({"path": "../output", "content": ""})), "error: the path is outside"),
        (call("write_file", json!({"path": "missing/../../x", "content": ""})), "error: the path is outside"),
        (
            call("run_command", json!({"command": "echo out; echo err >&2; pwd; echo $A; exit 3"})),
            "exit=3\nout\nerr\n/submission/worktree\nb\n",
        ),
        (call("run_command", json!({"command": "--version"})), "exit=127\n"),
        (call("run_command", json!({"command": "a\0b"})), "error: the arguments must not contain a NUL"),
        (call("run_command", json!({"cmd": "ls"})), "error: invalid arguments: unknown field `cmd`"),
        (call("run_command", json!("{\"command\": ")), "error: invalid arguments"),
        (call("run_command", json!("")), "error: the arguments must be a JSON object"),
        (call("no such tool", json!({})), "error: there is no tool"),
        (call("submit_output", json!({"summary": "early"})), "error: submit_output must be the last"),
        (call("run_command", json!({"command": "cat /workspace/a.txt /workspace/instruction.md"})), "exit=0\none\na"),
    ];
    let details = json!([{"type": "reasoning.encrypted", "data": "opaque", "weight": 0.1}]);
    let turn = completion(cases.iter().map(|case| case.0.clone()))
        .with("choices.0.message.reasoning_details", details.clone());
    let mock = Mock::scripted([("a", vec![turn])]);
    let line = Bridge::new(&mock)
        .image(image)
        .one(&Request::repository("a").set("agent.env.A", "b").set("agent.temperature", 0));
    assert_eq!(line.ends("candidate").tool_replies().len(), cases.len());
    for (reply, (call, expected)) in line.tool_replies().iter().zip(&cases) {
        assert!(reply.starts_with(expected), "{call}: {reply}");
    }
    assert_eq!(
        (line.artifact("candidate_files/new/dir/f"), &line.json("result.json")["summary"]),
        ("one\r\n2\r\naaa\r\n", &json!("done"))
    );

    let body = &mock.calls()[1].body;
    assert_eq!((&body["messages"][2]["reasoning_details"], &body["temperature"]), (&details, &json!(0.0)));
    assert_eq!(body["cache_control"], json!({"type": "ephemeral"}));
    for call in body["messages"][2]["tool_calls"].as_array().unwrap() {
        assert!(serde_json::from_str::<Value>(call["function"]["arguments"].as_str().unwrap()).unwrap().is_object());
    }
    for tool in body["tools"].as_array().unwrap() {
        let schema = &tool["function"]["parameters"];
        assert_eq!(schema["required"], json!(schema["properties"].as_object().unwrap().keys().collect::<Vec<_>>()));
        assert_eq!((&tool["function"]["strict"], &schema["additionalProperties"]), (&json!(true), &json!(false)));
    }
    let steps = &line.json("transcript.json")["steps"];
    assert_eq!(
        (steps[2]["observation"]["results"].as_array().unwrap().len(), &steps[2]["metrics"]["prompt_tokens"]),
        (cases.len(), &json!(100))
    );
}

#[test]
fn following_the_pages_rebuilds_the_file() {
    let image = need!(docker::shell());
    let text = (0..400).map(|number| format!("line {number} é\r\n")).collect::<String>() + "no newline";
    let mock = Mock::new(|call| {
        let last = call.body["messages"].as_array().unwrap().last().unwrap()["content"].as_str().unwrap();
        match last.rsplit_once("next start_line=").map(|(_, next)| next.parse::<u32>().unwrap()) {
            None if call.turn > 0 => submit(),
            next => tool("read_file", json!({"path": "long", "start_line": next, "end_line": null})),
        }
    });
    let request = Request::repository("a").file("workspace/long", &text).set("agent.max_tool_output_bytes", 1000);
    let replies = Bridge::new(&mock).image(image).one(&request).tool_replies();
    assert!(replies.len() > 5 && replies.iter().all(|reply| reply.len() <= 1000));
    let pages =
        replies.iter().map(|reply| reply.strip_prefix("exit=0\n").unwrap().split("[partial page").next().unwrap());
    assert_eq!(pages.collect::<String>(), text);
}

#[test]
fn old_turns_are_dropped_and_one_turns_replies_shrink() {
    let image = need!(docker::shell());
    let wide = completion((0..12).map(|_| call("run_command", json!({"command": "head -c 30000 /dev/zero"}))));
    let mock = Mock::scripted([(
        "a",
        vec![run("seq 5000"), run("seq 5000"), run("seq 5000"), run("seq 5000"), wide, run("true")],
    )]);
    let line = Bridge::new(&mock).image(image).one(&Request::repository("a"));
    assert_eq!(line.ends("candidate").tool_replies().len(), 17);
    for call in mock.calls() {
        let messages = call.body["messages"].as_array().unwrap();
        assert!(call.body["messages"].to_string().len() <= 81_920);
        assert!(messages[1]["content"] == "a" && messages.get(2).is_none_or(|message| message["role"] == "assistant"));
    }
    let after_wide = mock.calls()[5].body["messages"].as_array().unwrap().clone();
    assert!(after_wide.len() == 15 && after_wide[14]["content"].as_str().unwrap().contains("30000 bytes"));
}

#[test]
fn a_limit_ends_the_trial_and_returns_the_work_so_far() {
    let image = need!(docker::shell());
    let cut_off = run("rm a.txt").with("choices.0.native_finish_reason", "length");
    let cases = [
        ("turn_limit", "agent.max_turns", json!(2), run("true")),
        ("cost_limit", "agent.max_cost_usd", json!(0.5), run("true").with("usage.cost", 0.49)),
        ("request_limit", "agent.max_request_bytes", json!(6000), run("seq 2000")),
        ("conversation_limit", "agent.max_turns", json!(9), run(&format!(": {}", "x".repeat(90_000)))),
        ("agent_deadline", "limits.timeout_s", json!(3), run("sleep 60")),
        (
            "no_tool_call",
            "agent.max_turns",
            json!(9),
            completion([]).with("choices.0.message.content", json!([{"type": "text", "text": "Done."}])),
        ),
        ("empty_reply", "agent.max_turns", json!(9), completion([])),
        ("output_token_limit", "agent.max_turns", json!(9), cut_off),
        ("provider_error", "agent.max_turns", json!(9), Reply::error("503 Service Unavailable", "busy")),
    ];
    let mock = Mock::scripted(cases.iter().map(|case| (case.0, vec![run("echo two >> a.txt"), case.3.clone()])));
    let requests =
        cases.each_ref().map(|(name, option, value, _)| Request::repository(name).set(option, value.clone()));
    let results = Bridge::new(&mock).image(image).run(&requests).by_subject();
    for (name, ..) in cases {
        assert!(results[name].ends(name).artifact("stopped/candidate.patch").ends_with(" one\n+two\n"));
        assert_eq!(results[name]["usage"]["requests"], 2, "{name}");
    }
}

#[test]
fn an_images_own_settings_have_no_effect_but_its_env() {
    need!(docker::engine());
    let files = [
        ("workspace/own", "x"),
        ("scratch/own", "x"),
        ("data/kept", "kept\n"),
        ("tmp/own", "x"),
        ("workspace/cache/own", "x"),
    ];
    let instructions = [
        r#"ENTRYPOINT ["/bin/sh", "-c", "exit 9"]"#,
        r#"CMD ["nonsense"]"#,
        "VOLUME /data/ /scratch /workspace/cache /tmp/nested",
        "USER 0:0",
        "WORKDIR /nowhere",
        "ENV FROM_IMAGE=yes HOME=/root",
    ];
    let image = docker::import("odd", &files, &instructions);
    let script = "echo $FROM_IMAGE $HOME $(id -u):$(id -g); ls -A . /scratch /workspace /workspace/cache; cat /data/kept; \
        for f in /data/kept /workspace/cache/x /tmp/nested/x; do (echo > $f) 2>&1 | grep -c Read-only; done; \
        for d in /tmp /scratch /submission; do cp /bin/id $d/id && $d/id -u; done";
    let mock = Mock::scripted([("a", vec![run(script)])]);
    let line = Bridge::new(&mock).image(&image).one(&Request::repository("a"));
    let expected = "exit=0\nyes /scratch 1000:1000\n.:\na.txt\n\n/scratch:\n\n/workspace:\na.txt\ncache\ninstruction.md\n\n\
        /workspace/cache:\nkept\n1\n1\n1\n1000\n1000\n1000\n";
    assert_eq!((line.ends("candidate").tool_replies()[0].as_str(), line.artifact("candidate.patch")), (expected, ""));
}

#[test]
fn busybox_needs_no_bash() {
    let image = need!(docker::prebuilt("busybox"));
    let mock = Mock::scripted([(
        "a",
        vec![run("echo $0; sed -i s/one/two/ a.txt"), run(&format!("wc -c <<EOF\n{}\nEOF", "x".repeat(140_000)))],
    )]);
    let options = json!({"kind": "repository", "max_response_bytes": 200_000, "max_conversation_bytes": 200_000, "max_request_bytes": 300_000});
    let line = Bridge::new(&mock).image(&image).one(&Request::new("a").set("agent", options));
    assert_eq!(line.tool_replies(), ["exit=0\nsh\n", "exit=0\n140001\n"]);
    assert_eq!(line.artifact("candidate_files/a.txt"), "two\n");
}

#[test]
fn an_image_that_cannot_serve_is_refused_before_any_spend() {
    let shell = need!(docker::shell());
    let mock = Mock::always(submit());
    let cases = [
        (Bridge::new(&mock), Request::repository("a")),
        (Bridge::new(&mock).image("pier-test-absent:1"), Request::new("a")),
        (Bridge::new(&mock).image(shell), Request::command("a", "").set("agent.argv", json!(["claude"]))),
        (
            Bridge::new(&mock).image(shell),
            Request::command("a", "").file("workspace/run", "#!/no/python").set("agent.argv", json!(["./run"])),
        ),
    ];
    for (bridge, request) in cases {
        let line = bridge.one(&request);
        assert!(
            line.ends("container_start").detail().contains("--image") && line["usage"].is_null(),
            "{}",
            line.detail()
        );
    }
    assert_eq!(mock.count(), 0);
}

#[test]
fn a_python_project_is_sealed_fixed_and_replayed() {
    let image = need!(docker::prebuilt("debian"));
    let project = tempfile::tempdir().unwrap();
    let tests = "import unittest\nfrom stats.core import median\n\nclass Median(unittest.TestCase):\n    def test_even(self):\n        self.assertEqual(median([4, 1, 3, 2]), 2.5)\n";
    let core = "def median(values):\n    ordered = sorted(values)\n    return ordered[len(ordered) // 2]\n";
    write_files(project.path(), [("stats/__init__.py", ""), ("stats/core.py", core), ("test_stats.py", tests)]);
    let fix = "(ordered[(len(ordered) - 1) // 2] + ordered[len(ordered) // 2]) / 2";
    let niceties = "git init -q && git add . && git commit -qm fix && \
        python3 -c 'import getpass, socket; print(getpass.getuser(), socket.gethostbyname(\"localhost\"))'";
    let script = vec![
        tool("read_file", json!({"path": "stats/core.py"})),
        run("python3 -m unittest"),
        tool("replace_in_file", json!({"path": "stats/core.py", "old": "ordered[len(ordered) // 2]", "new": fix})),
        run("python3 -m unittest"),
        run(niceties),
    ];
    let mock = Mock::scripted([("Fix the test", script)]);
    let options =
        ["--task", "Fix the test", "--cell-id", "stats:a:w0", "--model", request::MODEL, "--agent", "repository"];
    let sealed = Bridge::new(&mock).path("seal", &project).args(options).feed("").stdout;
    let live = Bridge::new(&mock).image(&image).feed(&*sealed);
    let (line, replies) = (&live.lines[0], live.lines[0].tool_replies());
    assert!(
        replies[1].starts_with("exit=1\n") && replies[1].contains("3 != 2.5") && replies[3].ends_with("OK\n"),
        "{replies:?}"
    );
    assert_eq!(replies[4], "exit=0\nagent 127.0.0.1\n");
    let patched = git_apply(&read_tree(project.path()), line.artifact("candidate.patch"));
    assert!(patched.len() == 3 && String::from_utf8_lossy(&patched["stats/core.py"]).contains(fix));

    write_files(project.path(), [("recording", &live.stdout)]);
    let replayed = Bridge::new(&mock).image(&image).path("--replay", project.path().join("recording")).feed(sealed);
    assert_eq!((&replayed.lines[0]["outcome"], mock.count()), (&line["outcome"], 6));
}

#[test]
fn file_tools_cannot_be_led_out_of_the_working_copy_or_blocked() {
    let image = need!(docker::shell());
    let traps = "ln -s /proc/self/fd/1 stream; ln -s /scratch out; ln -s /scratch/new dangling; mkfifo fifo; truncate -s 1T sparse";
    let write = |path: &str| call("write_file", json!({"path": path, "content": "x"}));
    let mut calls = vec![call("run_command", json!({"command": traps}))];
    calls.extend(["stream", "out/file", "dangling", "fifo"].map(write));
    calls.extend(["stream", "fifo", "sparse"].map(|path| call("read_file", json!({"path": path, "start_line": 2}))));
    calls.push(call("replace_in_file", json!({"path": "sparse", "old": "a", "new": "b"})));
    calls.push(call("run_command", json!({"command": "rm stream out dangling fifo sparse; ls -A /scratch"})));
    let line =
        Bridge::new(&Mock::scripted([("a", vec![completion(calls)])])).image(image).one(&Request::repository("a"));
    let replies = line.ends("candidate").tool_replies();
    assert!(replies[1..9].iter().all(|reply| reply.starts_with("error: ")) && replies[9] == "exit=0\n", "{replies:?}");
}
