//! The `repository` agent's loop and tools, and the images that it runs in.

mod assay;
mod habits;
mod in_place;
mod window;

use crate::support::*;

fn tool(name: &str, arguments: Value) -> Reply {
    completion([call(name, arguments)])
}

fn says(words: &str) -> Reply {
    completion([]).with("choices.0.message.content", words).with("choices.0.finish_reason", "stop")
}

fn bound(request: Request, image: &str) -> Request {
    request.bound(docker::docker(&["image", "inspect", "--format", "{{.Id}}", image]).trim())
}

fn messages_of(call: &mock::Call) -> &[Value] {
    call.body["messages"].as_array().unwrap()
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
        (read("/workspace/a.txt", Value::Null, Value::Null), "exit=0\none\n"),
        (call("read_file", json!({"path": "a.txt", "start_byte": 4})), "error: start_byte is past the end"),
        (call("write_file", json!({"path": "/workspace/a.txt", "content": ""})), "error: /workspace is read-only"),
        (call("write_file", json!({"path": "/x", "content": ""})), "error: Read-only file system"),
        (call("write_file", json!({"path": "missing/../../x", "content": ""})), "error: No such file"),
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
    let lines: String = (0..200).map(|number| format!("line {number} é\r\n")).collect();
    let text = format!("{lines}{}\n{lines}{}", "aé".repeat(1500), "no newline ".repeat(200));
    let mock = Mock::new(|call| {
        let last = call.body["messages"].as_array().unwrap().last().unwrap()["content"].as_str().unwrap();
        let number =
            |name| last.rsplit_once(name).map(|(_, rest)| rest.split(']').next().unwrap().parse::<u32>().unwrap());
        match number("next start_line=") {
            None if call.turn > 0 => submit(),
            line => tool("read_file", json!({"path": "long", "start_line": line, "start_byte": number("start_byte=")})),
        }
    });
    let options = json!({"kind": "repository", "max_tool_output_bytes": 1000, "max_turns": 50});
    let request = Request::new("a").file("workspace/long", &text).set("agent", options);
    let replies = Bridge::new(&mock).image(image).one(&request).tool_replies();
    assert!(replies.len() > 10 && replies.iter().all(|reply| reply.len() <= 1000));
    let mut pages = String::new();
    for reply in &replies {
        let page = reply.strip_prefix("exit=0\n").unwrap();
        pages += page.split("[partial page").next().unwrap().split("\n[line cut").next().unwrap();
    }
    assert_eq!(pages, text);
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
        ("agent_deadline", "limits.timeout_s", json!(10), run("sleep 60")),
        ("empty_reply", "agent.max_turns", json!(9), completion([])),
        ("output_token_limit", "agent.max_turns", json!(9), cut_off),
        ("provider_error", "agent.max_turns", json!(9), Reply::error("400 Bad Request", "Scripted.")),
    ];
    let mock = Mock::scripted(cases.iter().map(|case| (case.0, vec![run("echo two >> a.txt"), case.3.clone()])));
    let requests =
        cases.each_ref().map(|(name, option, value, _)| Request::repository(name).set(option, value.clone()));
    let results = Bridge::new(&mock).image(image).run(&requests).by_subject();
    for (name, ..) in cases {
        assert!(results[name].ends(name).artifact("stopped/candidate.patch").ends_with(" one\n+two\n"));
        assert_eq!(results[name]["usage"]["requests"], 2, "{name}");
        let trajectory = results[name].json("trajectory.json");
        let stopped = json!({"kind": "stopped", "turn": 2, "cause": name, "requests": 2});
        assert_eq!(trajectory["events"].as_array().unwrap().last(), Some(&stopped));
        assert_eq!(trajectory["turns"][0]["tool_calls"][0]["exit_code"], 0, "{name}");
        assert_eq!(trajectory["actual_usage"]["cost_usd"], results[name]["usage"]["cost_usd"], "{name}");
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
        "ENV FROM_IMAGE=yes",
        "ENV HOME=/root",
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
fn file_tools_cannot_be_led_to_the_guest_or_blocked() {
    let image = need!(docker::shell());
    let traps = "ln -s /proc/self/fd/1 stream; ln -s /proc/self own; ln -s /scratch/new dangling; mkfifo fifo; \
        truncate -s 1T sparse";
    let targets = ["stream", "own/mem", "/proc/1/comm", "/dev/stdout", "/.pier/guest", "dangling", "fifo"];
    let mut calls = vec![call("run_command", json!({"command": traps}))];
    for path in targets {
        calls.push(call("write_file", json!({"path": path, "content": "x"})));
        calls.push(call("read_file", json!({"path": path})));
    }
    calls.push(call("read_file", json!({"path": "sparse", "start_line": 2})));
    calls.push(call("read_file", json!({"path": "sparse", "start_byte": 1u64 << 39})));
    calls.push(call("replace_in_file", json!({"path": "sparse", "old": "a", "new": "b"})));
    calls.push(call("run_command", json!({"command": "rm stream own dangling fifo sparse; ls -A /scratch"})));
    let mock = Mock::scripted([("a", vec![completion(calls)])]);
    let line = Bridge::new(&mock).image(image).one(&Request::repository("a"));
    let replies = line.ends("candidate").tool_replies();
    let [_, refused @ .., listed] = &replies[..] else { panic!("{replies:?}") };
    assert!(refused.iter().all(|reply| reply.starts_with("error: ")), "{replies:?}");
    assert_eq!((refused.len(), listed.as_str()), (2 * targets.len() + 3, "exit=0\n"));
}

#[test]
fn a_command_agent_that_dies_before_any_call_is_not_scored() {
    let image = need!(docker::shell());
    let mock = Mock::always(submit());
    let requests = [("absent", "exec claude"), ("broken", "echo ImportError; exit 1")];
    let requests = requests.map(|(subject, script)| Request::command(subject, script));
    for line in Bridge::new(&mock).image(image).run(&requests).by_subject().values() {
        assert_eq!(line["outcome"]["kind"], "infrastructure_failure", "{}", line["outcome"]);
    }
}

/// The way in which docs/agents.md hands over the task.
#[test]
fn a_command_agent_that_reads_its_task_from_stdin_survives_pkill() {
    let image = need!(docker::prebuilt("busybox"));
    let agent = "#!/bin/sh\ntask=$(cat)\npkill -f \"${task#Stop the }\"\necho \"$task\" > a.txt\n";
    let request = Request::command("a", "")
        .file("instruction.md", "Stop the server")
        .file("workspace/agent", agent)
        .set("agent.argv", json!(["sh", "-c", "exec ./agent < \"$PIER_TASK_FILE\""]));
    let line = Bridge::offline().image(&image).one(&request);
    assert_eq!(line.ends("candidate").artifact("candidate_files/a.txt"), "Stop the server\n");
}
