//! `seal`, `identity` and `qualify`.

use crate::support::bridge::Finished;
use crate::support::request::{MODEL, reference};
use crate::support::*;

fn seal(directory: &std::path::Path, options: &[&str]) -> Finished {
    let mut all = options.to_vec();
    for default in [["--task", "Fix it"], ["--cell-id", "demo:a:w3"], ["--model", MODEL]] {
        if !options.iter().any(|option| option.starts_with(default[0])) {
            all.extend(default);
        }
    }
    Bridge::offline().path("seal", directory).args(all).feed("")
}

fn sealed_paths(sealed: &Finished) -> Vec<&str> {
    sealed.lines[0]["package"].as_object().unwrap().keys().filter_map(|path| path.strip_prefix("workspace/")).collect()
}

#[test]
fn seal_takes_an_ordinary_repository_and_says_what_it_skips() {
    let repository = tempfile::tempdir().unwrap();
    let root = repository.path();
    assert!(std::process::Command::new("git").args(["init", "-q"]).current_dir(root).status().unwrap().success());
    let empty =
        [".env", "app/.env.local", ".env.example", ".github/ci.yml", "target/x", "app/a.log", "hidden_tests/t", "a\\b"];
    write_files(root, empty.map(|path| (path, "")));
    write_files(
        root,
        [(".gitignore", &b"/target\n*.log\n"[..]), ("app/logo.png", &[0x89, 0xff, 0]), ("app/é.py", b"x = 1\r\n")],
    );
    let result = r#"{"cell_id":"a:b:w0","outcome":{"kind":"candidate"}}"#;
    write_files(
        root,
        [("runs/pier-bridge.json", ""), ("runs/a/artifacts/candidate.patch", ""), ("results.jsonl", result)],
    );
    std::os::unix::fs::symlink("/etc/passwd", root.join("link")).unwrap();

    let sealed = seal(root, &["--repeats", "2", "--agent", "repository"]);
    assert_eq!(
        sealed_paths(&sealed),
        [".env.example", ".github/ci.yml", ".gitignore", "app/logo.png", "app/é.py", "link"]
    );
    assert_eq!(sealed.lines[0]["package"]["workspace/link"], json!({"symlink": "/etc/passwd"}));
    assert_eq!(sealed.lines[0]["package"]["workspace/app/logo.png"], json!({"base64": "if8A"}));
    for skipped in [".env: ", "app/.env.local", "hidden_tests", "backslash", ".gitignore"] {
        assert!(sealed.stderr.contains(skipped), "{skipped}: {}", sealed.stderr);
    }
    let checked = Bridge::offline().args(["check"]).feed(sealed.stdout);
    assert_eq!((checked.endings(), &checked.lines[1]["cell_id"]), (vec!["accepted"; 2], &json!("demo:a:w4")));
    assert_eq!(sealed_paths(&seal(&root.join("app"), &[])), ["logo.png", "é.py"]);
}

#[test]
fn seal_keeps_a_tracked_file_that_gitignore_matches() {
    let repository = tempfile::tempdir().unwrap();
    write_files(
        repository.path(),
        [
            (".gitignore", "*.log\nbuild/\n"),
            ("new.log", ""),
            ("tracked.log", ""),
            ("build/tracked", ""),
            ("build/.env", ""),
        ],
    );
    for arguments in [&["init", "-q"][..], &["add", "-f", "tracked.log", "build"]] {
        assert!(std::process::Command::new("git").args(arguments).current_dir(&repository).status().unwrap().success());
    }
    assert_eq!(sealed_paths(&seal(repository.path(), &[])), [".gitignore", "build/tracked", "tracked.log"]);
}

#[test]
fn seal_picks_limits_that_fit() {
    let repository = tempfile::tempdir().unwrap();
    write_files(repository.path(), [("text", "x".repeat(200_000)), ("task", "y".repeat(100_000))]);
    let task = repository.path().join("task");
    for agent in ["completion", "repository"] {
        let sealed =
            seal(repository.path(), &["--agent", agent, "--task-file", task.to_str().unwrap(), "--memory-mb", "256"]);
        assert_eq!(Bridge::offline().args(["check"]).feed(sealed.stdout).endings(), ["accepted"], "{}", sealed.stderr);
    }
}

#[test]
fn seal_leaves_room_for_hundreds_of_turns_and_a_build() {
    let repository = tempfile::tempdir().unwrap();
    let line = seal(repository.path(), &["--agent", "repository"]).lines.remove(0);
    let least = [
        ("agent", "max_turns", 500),
        ("agent", "max_output_tokens", 32_000),
        ("agent", "max_conversation_bytes", 1_000_000),
        ("agent", "max_request_bytes", 1_500_000),
        ("limits", "storage_mb", 2 * 1000),
        ("limits", "memory_mb", 3000),
        ("limits", "timeout_s", 3600),
    ];
    for (object, member, least) in least {
        assert!(line[object][member].as_f64().unwrap() >= least.into(), "{member}: {}", line[object]);
    }
}

#[test]
fn a_build_of_600_mb_fits_the_limits_that_seal_writes() {
    let image = need!(docker::shell());
    let repository = tempfile::tempdir().unwrap();
    write_files(repository.path(), [(".gitignore", "/target\n")]);
    let build = "mkdir target && dd if=/dev/zero of=target/big bs=1M count=600 && echo built > done";
    let mock = Mock::scripted([("Fix it", vec![run(build)])]);
    let options = ["--task", "Fix it", "--cell-id", "a:a:w0", "--model", MODEL, "--agent", "repository"];
    let sealed = Bridge::new(&mock).path("seal", &repository).args(options).feed("");
    let finished = Bridge::new(&mock).image(image).feed(sealed.stdout);
    assert!(finished.lines[0].ends("candidate").artifact("candidate.patch").contains("+built"));
}

#[test]
fn seal_has_a_flag_for_each_of_the_agents_options() {
    let repository = tempfile::tempdir().unwrap();
    write_files(repository.path(), [("src/a", "")]);
    let flags = "--agent repository --max-turns 7 --max-cost-usd 0.5 --max-output-tokens 99 --temperature 0.25 \
        --system-prompt Hello --command-timeout-s 5 --request-timeout-s 6 --max-conversation-bytes 3000000 \
        --max-tool-output-bytes 100 --max-response-bytes 2000 --writable-prefix src/ --env A=b=c --image base:1 \
        --reasoning-effort high --tool-choice required --follow-up Again --follow-up More \
        --message-prefix [{\"role\":\"user\",\"content\":\"Hi\"}] --submit-fields {\"sure\":{\"type\":\"boolean\"}}";
    let sealed = seal(repository.path(), &flags.split(' ').collect::<Vec<_>>());
    let expected = json!({
        "kind": "repository", "max_turns": 7, "max_cost_usd": 0.5, "max_output_tokens": 99, "temperature": 0.25,
        "system_prompt": "Hello", "command_timeout_s": 5.0, "request_timeout_s": 6.0,
        "max_conversation_bytes": 3_000_000, "max_request_bytes": 3_500_000, "max_tool_output_bytes": 100,
        "max_response_bytes": 2000, "writable_prefixes": ["src/"], "env": {"A": "b=c"},
        "reasoning_effort": "high", "tool_choice": "required", "follow_ups": ["Again", "More"],
        "message_prefix": [{"role": "user", "content": "Hi"}], "submit_fields": {"sure": {"type": "boolean"}},
    });
    assert_eq!(sealed.code, Some(0), "{}", sealed.stderr);
    assert_eq!(sealed.lines[0]["agent"], expected);
    assert_eq!(sealed.lines[0]["environment"]["image"], "base:1");
}

#[test]
fn seal_names_each_mistake() {
    let repository = tempfile::tempdir().unwrap();
    let cases: [(&[&str], &str); 14] = [
        (&["--task", "README.md"], "--task-file README.md"),
        (&["--max-cost", "1"], "not to seal"),
        (&["--model", "gpt"], "openai/gpt-6-luna"),
        (&["--model", "openai/gpt-6.1-sol"], "--provider azure/us or azure/eu"),
        (&["--cell-id", "demo"], "task:base:w0"),
        (&["--task", " "], "blank"),
        (&["--pids", "99999"], "limits.pids"),
        (&["--agent", "command"], "-- PROGRAM"),
        (&["--agent", "oracle"], "benchmark task"),
        (&["--arm", "a"], "not with --task"),
        (&["--max-turns", "5"], "agent.max_turns"),
        (&["--max-cost-usd", "inf"], "expected a number"),
        (&["--max-cost-usd", "0.0001"], "max_cost_usd"),
        (&["--env", "A"], "NAME=VALUE"),
    ];
    for (options, words) in cases {
        let sealed = seal(repository.path(), options);
        assert!(
            sealed.code == Some(2) && sealed.stdout.is_empty() && sealed.stderr.contains(words),
            "{words}: {}",
            sealed.stderr
        );
    }
    assert!(seal("/no/repository".as_ref(), &[]).stderr.contains("/no/repository"));
}

#[test]
fn qualify_prints_the_inventory_with_the_identity() {
    need!(docker::engine());
    let identity = Bridge::offline().args(["identity"]).feed("").lines.remove(0);
    let lock =
        |path: &str| json!([path, reference(std::fs::read(format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))).unwrap())]);
    assert_eq!(
        identity["lock_digest"],
        reference(json!([lock("Cargo.lock"), lock("uv-compat/requirements.lock")]).to_string())
    );

    let qualified = Bridge::offline().args(["qualify", "-v"]).feed("");
    let inventory = qualified.lines.first().unwrap_or_else(|| panic!("{}", qualified.stderr));
    let version = docker::docker(&["version", "--format", "{{.Server.Version}}"]);
    assert_eq!((&inventory["bridge"], &inventory["outcome"]), (&identity.0, &json!("succeeded")));
    assert_eq!(
        inventory["measured"],
        json!({"docker_version": version, "network_none_verified": true, "uid": 1000, "gid": 1000})
    );
    for probe in ["network", "read-only mounts", "uid", "memory", "pids", "cpu", "storage", "teardown"] {
        assert!(qualified.stderr.contains(&format!("{probe}: ok")), "{probe}");
    }
}

#[test]
fn how_a_task_file_was_saved_does_not_change_the_package() {
    let (repository, tasks) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    for saved in ["a\nb\n", "\u{feff}a\r\nb\r\n", "a\rb", "a\nb\n\n \n"] {
        write_files(tasks.path(), [("task", saved)]);
        let sealed = seal(repository.path(), &["--task-file", tasks.path().join("task").to_str().unwrap()]);
        assert_eq!(sealed.lines[0]["package"], json!({"instruction.md": "a\nb\n"}));
    }
}
