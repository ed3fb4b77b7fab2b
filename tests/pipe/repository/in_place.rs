//! The agents on an image's own repository.

use super::messages_of;
use crate::support::*;

fn image() -> String {
    let files = [("app/a.txt", "one\r\ntwo\r\n"), ("opt/library.py", "old\n")];
    docker::import("agent-in-place", &files, &["WORKDIR /app"])
}

fn in_place(request: Request, user: &str) -> Request {
    request.files(&Tree::new()).set("environment", json!({"repository": "image", "user": user}))
}

#[test]
fn the_file_tools_reach_what_the_user_may_touch_and_never_the_guest() {
    need!(docker::engine());
    let write = |path: &str| call("write_file", json!({"path": path, "content": "x"}));
    let read = |path: &str| call("read_file", json!({"path": path}));
    let replace = |path: &str, old: &str| call("replace_in_file", json!({"path": path, "old": old, "new": "new"}));
    // Whether each works as root, and as another user.
    let cases = [
        (replace("a.txt", "one\ntwo"), true, true),
        (replace("/opt/library.py", "old"), true, true),
        (write("/etc/new/file"), true, false),
        (read("/opt/library.py"), true, true),
        (read("/.package/instruction.md"), true, true),
        (write("/scratch/repro.py"), true, true),
        (call("run_command", json!({"command": "echo more >> /scratch/repro.py"})), true, true),
        (write("/.package/instruction.md"), false, false),
        (write("/.pier/guest"), false, false),
        (write("/dev/stdout"), false, false),
        (write("/proc/1/fd/1"), false, false),
        (read("/proc/self/environ"), false, false),
    ];
    let turn = completion(cases.iter().map(|case| case.0.clone()));
    let mock = Mock::scripted([("root", vec![turn.clone()]), ("other", vec![turn])]);
    let requests = [in_place(Request::repository("root"), "0"), in_place(Request::repository("other"), "1234:1234")];
    let lines = Bridge::new(&mock).image(&image()).run(&requests).by_subject();

    let [as_root, as_other] = ["root", "other"].map(|subject| lines[subject].ends("candidate").tool_replies());
    for (index, (call, works_as_root, works_as_other)) in cases.iter().enumerate() {
        assert_eq!(as_root[index].starts_with("exit=0"), *works_as_root, "{call}: {}", as_root[index]);
        assert_eq!(as_other[index].starts_with("exit=0"), *works_as_other, "{call}: {}", as_other[index]);
    }
    assert_eq!(lines["root"].artifact("candidate_files/a.txt"), "new\r\n");
    let prompt = messages_of(&mock.calls()[0])[0]["content"].to_string();
    assert!(prompt.contains("working copy is /app:") && !prompt.contains("read-only"), "{prompt}");
}

#[test]
fn a_command_agent_finds_its_task_and_its_directories() {
    need!(docker::engine());
    let script =
        r#"cat "$PIER_TASK_FILE" "$CODEX_HOME/config.toml" && mkdir -p "$CODEX_SQLITE_HOME" "$CLAUDE_CONFIG_DIR""#;
    let requests =
        [("root", "0"), ("other", "1234")].map(|(name, user)| in_place(Request::command(name, script), user));
    let lines = Bridge::offline().image(&image()).run(&requests).by_subject();
    for subject in ["root", "other"] {
        assert!(lines[subject].ends("candidate").log("bash.txt").starts_with(&format!("{subject}model_provider")));
    }
}

#[test]
fn grading_again_costs_no_call() {
    need!(docker::engine());
    let out = tempfile::tempdir().unwrap();
    let mock = Mock::scripted([("a", vec![run("echo three >> a.txt")])]);
    let verifier = json!({"files": {"test.sh": "#!/bin/sh\necho This gives no reward."}, "timeout_s": 60});
    let request = in_place(Request::repository("a"), "0").set("verify", true).set("verifier", verifier);
    let bridge = || Bridge::new(&mock).image(&image()).path("--output-dir", &out);
    let [first, second] = [(); 2].map(|()| bridge().one(&request));

    assert_eq!((first.ending(), second.ending(), mock.count()), ("verifier_failure", "verifier_failure", 2));
    assert!(second.artifact("stopped/candidate.patch").contains("+three"));
    assert_eq!((&second["usage"], &second.json("result.json")["continued"]), (&first["usage"], &json!(true)));
    assert_eq!(read_tree(&out.path().join("a-a-w0/verifier"))["test-stdout.txt"], b"This gives no reward.\n");

    let rewarding = |reward| {
        let script = format!("#!/bin/sh\necho {reward} > /logs/verifier/reward.txt");
        bridge().one(&request.clone().set("verifier.files", json!({"test.sh": script})))
    };
    assert_eq!(rewarding(1).ends("candidate").json("reward.json")["reward"], 1.0);
    assert!(rewarding(0).ends("duplicate_cell").detail().contains("under another verifier"));
    assert_eq!(mock.count(), 2);
}
