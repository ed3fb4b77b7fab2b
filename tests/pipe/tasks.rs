//! `seal` on published tasks: Harbor's and Pier's directories, and SWE-bench's rows.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use crate::support::bridge::Finished;
use crate::support::request::MODEL;
use crate::support::*;

const OFFLINE: &str = "[environment]\ndocker_image = 'base:1'\nnetwork_mode = 'no-network'\n";
const ARM: &str = "repository-anthropic-claude-haiku-5.5";

/// A directory of tasks.
struct Set(tempfile::TempDir);

impl Set {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self) -> &Path {
        self.0.path()
    }

    /// Writes a sound task, and then `files` over it.
    fn task(&self, name: &str, files: &[(&str, &str)]) -> PathBuf {
        let root = self.path().join(name);
        let sound = [
            ("task.toml", OFFLINE),
            ("instruction.md", "Fix it\n"),
            ("tests/test.sh", "#!/bin/sh\nHIDDEN\n"),
            ("solution/solve.sh", "#!/bin/sh\nSOLVED\n"),
        ];
        write_files(&root, sound);
        write_files(&root, files.iter().copied());
        root
    }
}

fn seal(path: impl AsRef<Path>, options: &[&str]) -> Finished {
    Bridge::offline().path("seal", path).args(["--model", MODEL]).args(options).feed("")
}

#[track_caller]
fn only_line(path: impl AsRef<Path>, options: &[&str]) -> Line {
    let mut sealed = seal(path, options);
    assert_eq!((sealed.code, sealed.lines.len()), (Some(0), 1), "{}", sealed.stderr);
    sealed.lines.remove(0)
}

fn cells(sealed: &Finished) -> Vec<&str> {
    sealed.lines.iter().map(|line| line["cell_id"].as_str().unwrap()).collect()
}

fn subjects(sealed: &Finished) -> Vec<&str> {
    sealed.lines.iter().map(Line::subject).collect()
}

fn keys(object: &Value) -> Vec<&str> {
    object.as_object().unwrap().keys().map(String::as_str).collect()
}

#[test]
fn a_task_with_a_shared_verifier_becomes_a_graded_request() {
    let config = r#"
        version = "1.0"
        metadata = { difficulty = "HIDDEN" }
        agent = { timeout_sec = 5400, user = 1000 }
        verifier = { timeout_sec = 90.5, user = "root", env = { V = "v" } }
        [environment]
        docker_image = "base:1"
        workdir = "/app/"
        env = { A = "a" }
        cpus = "2"
        memory = "2G"
        storage_mb = 20480.0
        allow_internet = false
    "#;
    let set = Set::new();
    let files = [
        ("task.toml", config),
        ("instruction.md", "\u{feff}<!-- canary -->\r\n\r\nFix it\r\n"),
        ("tests/.env", "A=1"),
        ("tests/.gitignore", "*"),
        ("tests/.harborignore", "*.pyc"),
        ("tests/old.pyc", ""),
    ];
    let task = set.task("my task", &files);
    symlink("/app/data", task.join("tests/linked")).unwrap();
    std::fs::create_dir(task.join("tests/out")).unwrap();
    let line = only_line(&task, &[]);
    assert_eq!(line["cell_id"], format!("my-task:{ARM}:w0"));
    assert_eq!(line["package"], json!({"instruction.md": "Fix it\n"}));
    assert_eq!(
        line["environment"],
        json!({"image": "base:1", "repository": "image", "workdir": "/app", "user": "1000", "env": {"A": "a"}})
    );
    assert_eq!(
        line["limits"],
        json!({"cpu": 2.0, "memory_mb": 2048, "pids": 4096, "timeout_s": 5400.0, "storage_mb": 20480})
    );
    assert_eq!(line["verifier"]["files"]["linked"], json!({"symlink": "/app/data"}));
    let mut verifier = line["verifier"].clone();
    assert_eq!(keys(&verifier["files"].take()), [".env", ".gitignore", "linked", "out", "test.sh"]);
    assert_eq!(verifier, json!({"timeout_s": 90.5, "user": "root", "env": {"V": "v"}, "files": null}));
    assert!(!line.0.to_string().contains("SOLVED"));

    let changed = only_line(&task, &["--memory-mb", "512", "--image", "stand-in:1"]);
    assert_eq!(changed["limits"]["memory_mb"], 512);
    assert_eq!(changed["environment"]["image"], "stand-in:1");
}

#[test]
fn a_separate_verifier_gets_its_image_its_limits_and_what_is_collected() {
    let config = format!(
        "artifacts = ['/logs/artifacts/model.patch', {{source = '/app/out/', exclude = ['*.pyc']}}]\n{OFFLINE}\
         [[verifier.collect]]\ncommand = 'sync'\nuser = 0\n[verifier.environment]\nmemory_mb = 300\n"
    );
    let own_image = format!("{config}docker_image = 'grader:1'");
    let set = Set::new();
    let line = only_line(set.task("plain", &[("task.toml", &config), ("pre_artifacts.sh", "git diff\n")]), &[]);
    let collect = json!([
        {"command": "git diff\n", "timeout_s": 300.0, "user": null},
        {"command": "sync", "timeout_s": 60.0, "user": "0"},
    ]);
    let artifacts =
        json!([{"path": "/logs/artifacts/model.patch", "exclude": []}, {"path": "/app/out", "exclude": ["*.pyc"]}]);
    assert_eq!(line["verifier"]["collect"], collect);
    assert_eq!(line["verifier"]["separate"]["artifacts"], artifacts);
    assert_eq!(line["verifier"]["separate"]["limits"]["memory_mb"], 300);

    let cases: [(&str, &str, Value, &[&str]); 3] = [
        (&config, "FROM base:1\nCOPY test.sh /tests/\nRUN chmod +x /tests/test.sh", Value::Null, &["test.sh"]),
        (&config, "FROM other:1\nCOPY . /tests", json!("other:1"), &["Dockerfile", "test.sh"]),
        (&own_image, "FROM base:1\nRUN make", json!("grader:1"), &[]),
    ];
    for (config, dockerfile, image, files) in cases {
        let line = only_line(set.task("built", &[("task.toml", config), ("tests/Dockerfile", dockerfile)]), &[]);
        assert_eq!(line["verifier"]["separate"]["image"], image);
        assert_eq!(keys(&line["verifier"]["files"]), files);
    }
}

#[test]
fn oracle_and_nop_need_no_model_and_only_the_oracle_gets_the_solution() {
    let set = Set::new();
    let task = set.task("a", &[("task.toml", &format!("{OFFLINE}[solution.env]\nS = 's'"))]);
    for ignored in [&[][..], &["--model", "unknown", "--max-turns", "5"]] {
        let seal = |agent| Bridge::offline().path("seal", &task).args(["--agent", agent]).args(ignored).feed("");
        let oracle = seal("oracle");
        assert_eq!(cells(&oracle), ["a:oracle:w0"]);
        assert_eq!(oracle.lines[0]["agent"], json!({"kind": "oracle", "env": {"S": "s"}}));
        assert_eq!(keys(&oracle.lines[0]["solution"]), ["solve.sh"]);
        let nop = seal("nop");
        assert_eq!(cells(&nop), ["a:nop:w0"]);
        assert!(!nop.stdout.contains("SOLVED") && !nop.stdout.contains("model_route"));
    }
}

#[test]
fn a_set_is_sealed_in_order_and_can_be_picked_from() {
    let set = Set::new();
    for name in ["py-b", "go-a", "py-a"] {
        set.task(name, &[]);
    }
    write_files(set.path(), [("README.md", ""), ("assets/logo.svg", "")]);
    let all = seal(set.path(), &[]);
    assert_eq!((subjects(&all), all.code, all.stderr.as_str()), (vec!["go-a", "py-a", "py-b"], Some(0), ""));
    assert_eq!(Bridge::offline().args(["check"]).feed(all.stdout).endings(), ["accepted"; 3]);

    let picked = seal(set.path(), &["--only", "py-*", "--except", "*-b", "--arm", "base", "--repeats", "2"]);
    assert_eq!(cells(&picked), ["py-a:base:w0", "py-a:base:w1"]);
    let command = seal(set.path().join("go-a"), &["--", "/opt/bin/claude", "-p"]);
    assert_eq!(cells(&command), ["go-a:claude-anthropic-claude-haiku-5.5:w0"]);
    let twice = seal(set.path(), &["--only", "go-a", set.path().join("go-a").to_str().unwrap()]);
    assert!(twice.lines.len() == 1 && twice.stderr.contains("an earlier task has the name go-a"));

    let mistakes: [(&[&str], &str); 7] = [
        (&["--only", "py-*", "--only", "rust-*"], r#"--only "rust-*" matches no task"#),
        (&["--except", "go--a"], r#"--except "go--a" matches no task"#),
        (&["--only", "go-*", "--except", "*-a"], "leave no task"),
        (&["fixtures/tasks/shared-verifier/task.toml"], "the task's directory"),
        (&["--arm", "a b"], "--arm"),
        (&["--cell-id", "a:b:w0"], "--arm"),
        (&["--agent", "completion"], "--agent repository"),
    ];
    for (options, words) in mistakes {
        let sealed = seal(set.path(), options);
        assert!(sealed.code == Some(2) && sealed.stdout.is_empty() && sealed.stderr.contains(words), "{words}");
    }
}

#[test]
fn a_task_that_cannot_run_faithfully_is_named_and_the_rest_go_on() {
    let with = |more: &str| ("task.toml", format!("{OFFLINE}{more}"));
    let file = |path, content: &str| (path, content.to_owned());
    let separate = with("[verifier]\nenvironment_mode = 'separate'");
    let cases = [
        (vec![file("task.toml", "environment.docker_image = 'base:1'")], "--without-network --agent oracle"),
        (vec![with("[verifier]\nnetwork_mode = 'public'")], "its verifier wants a network"),
        (vec![file("task.toml", "environment.allow_internet = false")], "neither a docker_image"),
        (vec![file("task.toml", "environment.allow_internet = false"), file("environment/Dockerfile", "")], "--build"),
        (vec![file("environment/docker-compose.yaml", "")], "Compose"),
        (vec![with("[[verifier.collect]]\ncommand = 'dump'\nservice = 'db'")], "Compose service \"db\""),
        (vec![file("environment/data.csv", "")], "no Dockerfile"),
        (vec![with("gpus = 1")], "GPUs"),
        (vec![with("os = 'Windows'")], "Windows"),
        (vec![with("[[environment.mcp_servers]]\nname = 'a'")], "MCP servers"),
        (vec![with("healthcheck.command = 'true'")], "healthcheck"),
        (vec![with("[[steps]]\nname = 'a'")], "steps"),
        (vec![with("cpus = 'two'")], "task.toml: line 4 (cpus = 'two')"),
        (vec![with("memory = '2GB'")], "\"2GB\""),
        (vec![with("[agent]\ntimeout_sec = 1e6")], "limits.timeout_s"),
        (vec![file("instruction.md", "# canary\n")], "blank"),
        (vec![file("tests/test.sh", "#!/bin/sh\r\ntrue\r\n")], "CRLF"),
        (vec![file("tests/.harborignore", "*.sh")], "no tests/test.sh"),
        (vec![separate.clone(), file("tests/Dockerfile", "FROM base:1\nRUN make")], "`RUN make`; pass --build"),
        (vec![separate, file("tests/Dockerfile", "FROM base:1\nCOPY gone /tests/")], "copies gone"),
    ];
    let set = Set::new();
    set.task("z-sound", &[]);
    for (index, (files, _)) in cases.iter().enumerate() {
        write_files(&set.task(&format!("t{index}"), &[]), files.iter().map(|(path, content)| (path, content)));
    }
    std::fs::remove_file(set.task("lost", &[]).join("task.toml")).unwrap();

    let sealed = seal(set.path(), &[]);
    assert_eq!((subjects(&sealed), sealed.code), (vec!["z-sound"], Some(1)), "{}", sealed.stderr);
    for (index, (_, words)) in cases.iter().enumerate() {
        let refusal = sealed.stderr.lines().find(|line| line.contains(&format!("refused t{index}: "))).unwrap();
        assert!(refusal.contains(words), "{words}: {refusal}");
    }
    assert!(sealed.stderr.contains("refused lost: it has no task.toml"));
    assert!(sealed.stderr.contains("21 of 22 tasks are refused"));
    assert_eq!(subjects(&seal(set.path(), &["--only", "t{0,1}", "--without-network"])), ["t0", "t1"]);
}

#[test]
fn a_task_gets_nothing_from_the_host_unasked() {
    let set = Set::new();
    let secret = set.path().join("secret");
    std::fs::write(&secret, KEY).unwrap();
    for (name, table) in [("a", "environment"), ("b", "verifier"), ("c", "solution")] {
        set.task(name, &[("task.toml", &format!("{OFFLINE}[{table}.env]\nK = '${{TEST_API_KEY}}'"))]);
    }
    set.task("default", &[("task.toml", &format!("{OFFLINE}env.K = '${{TEST_API_KEY:-none}}'"))]);
    for (name, path) in
        [("d", "tests/link"), ("e", "instruction.md"), ("f", "pre_artifacts.sh"), ("g", "solution/link")]
    {
        let link = set.task(name, &[]).join(path);
        let _ = std::fs::remove_file(&link);
        symlink(&secret, link).unwrap();
    }
    // Every run is searched for the key.
    let sealed = seal(set.path(), &["--agent", "oracle"]);
    assert_eq!(subjects(&sealed), ["d", "default", "g"]);
    assert_eq!(sealed.lines[1]["environment"]["env"], json!({"K": "none"}));
    assert_eq!(sealed.stderr.matches("--task-var TEST_API_KEY=VALUE").count(), 3, "{}", sealed.stderr);
    assert_eq!(sealed.stderr.matches("is a symlink that leaves the task").count(), 2, "{}", sealed.stderr);
    let asked = only_line(set.path().join("b"), &["--task-var", "TEST_API_KEY=given"]);
    assert_eq!(asked["verifier"]["env"], json!({"K": "given"}));
}

#[test]
fn tests_and_solutions_are_never_packed_as_a_repository() {
    let parent = Set::new();
    let task = parent.task("tasks/a", &[("tests/data/b", "HIDDEN"), ("environment/repo/tests/open.py", "")]);
    let as_repository = |path: &Path| seal(path, &["--task", "Fix it", "--cell-id", "a:b:w0"]);
    for refused in ["", "tests", "tests/data", "solution"] {
        let sealed = as_repository(&task.join(refused));
        assert!(sealed.code == Some(2) && sealed.stderr.contains("no model may see"), "{refused}: {}", sealed.stderr);
    }
    for packed in [parent.path(), &parent.path().join("tasks"), &task.join("environment/repo")] {
        let sealed = as_repository(packed).stdout;
        assert!(sealed.contains("tests/open.py") && !sealed.contains("HIDDEN") && !sealed.contains("SOLVED"));
    }
    let too_high = seal(parent.path(), &[]);
    assert!(too_high.code == Some(2) && too_high.stderr.contains("/tasks is"), "{}", too_high.stderr);
}

#[test]
fn rows_give_an_image_and_a_statement_and_nothing_else() {
    let rows = [
        json!({"instance_id": "PyCQA__flake8-1", "problem_statement": "One", "patch": "HIDDEN", "hints_text": "HIDDEN"}),
        json!({"instance_id": "b", "problem_statement": "Two", "image": "b:1", "image_name": "older:1"}),
        json!({"instance_id": "c", "problem_statement": "Three", "image": null, "image_name": "c:1"}),
        json!({"instance_id": "d", "problem_statement": "Four", "docker_image": "d:1"}),
    ];
    let saved_as = [
        rows.iter().map(|row| format!("{row}\n")).collect(),
        rows.iter().map(|row| format!("\u{feff}{row:#}\r\n\r\n")).collect(),
        format!("\u{feff}{:#}", json!(rows)),
    ];
    for text in saved_as {
        let sealed = Bridge::offline().args(["seal", "-", "--model", MODEL]).feed(text);
        assert_eq!(subjects(&sealed), ["PyCQA__flake8-1", "b", "c", "d"], "{}", sealed.stderr);
        let images: Vec<_> = sealed.lines.iter().map(|line| line["environment"]["image"].as_str().unwrap()).collect();
        assert_eq!(images, ["swebench/sweb.eval.x86_64.pycqa_1776_flake8-1:latest", "b:1", "c:1", "d:1"]);
        assert_eq!(sealed.lines[0]["environment"]["workdir"], "/testbed");
        assert_eq!(sealed.lines[0]["package"], json!({"instruction.md": "One"}));
        assert!(!sealed.stdout.contains("HIDDEN") && !sealed.stdout.contains("verif"));
        assert_eq!(Bridge::offline().args(["check"]).feed(sealed.stdout).endings(), ["accepted"; 4]);
    }
}

#[test]
fn a_bad_row_is_named_by_its_line_and_the_rest_go_on() {
    let directory = tempfile::tempdir().unwrap();
    let rows = r#"{"instance_id": "cut", "problem_statement": "On
        {"instance_id": "a", "problem_statement": "One"}
        {"instance_id": "b"}
        {"instance_id": "a", "problem_statement": "Again"}
        {"instance_id": "c d", "problem_statement": "Two"}
        ["e", "Three"]
        {"instance_id": "f", "problem_statement": "Four"}"#;
    write_files(directory.path(), [("rows", rows.as_bytes()), ("parquet", b"PAR1\0\xff"), ("notes", b"Notes\n")]);
    let sealed = seal(directory.path().join("rows"), &[]);
    assert_eq!((subjects(&sealed), sealed.code), (vec!["a", "f"], Some(1)));
    for words in ["rows:1: ", "rows:3: missing field `problem_statement`", "an earlier task", "refused c d", "rows:6: "]
    {
        assert!(sealed.stderr.contains(words), "{words}: {}", sealed.stderr);
    }
    for other in ["parquet", "notes"] {
        let sealed = seal(directory.path().join(other), &[]);
        assert!(sealed.code == Some(2) && sealed.stderr.contains("JSON Lines"), "{}", sealed.stderr);
    }
}

#[test]
fn a_build_gives_a_tag_that_a_later_build_leaves_alone() {
    let base = need!(docker::shell());
    let set = Set::new();
    let build = |name: &str, last_line: &str| {
        let dockerfile = format!("FROM {base}\n{last_line}");
        let files = [("task.toml", "environment.allow_internet = false"), ("environment/Dockerfile", &dockerfile)];
        seal(set.task(name, &files), &["--build"])
    };
    let images = ["/first", "/second"].map(|workdir| {
        let sealed = build("a", &format!("WORKDIR {workdir}"));
        assert_eq!(sealed.code, Some(0), "{}", sealed.stderr);
        sealed.lines[0]["environment"]["image"].as_str().unwrap().to_owned()
    });
    let workdirs = images.map(|image| docker::docker(&["inspect", "--format", "{{.Config.WorkingDir}}", &image]));
    assert_eq!(workdirs, ["/first", "/second"]);
    let failed = build("b", "COPY absent.txt /");
    assert!(failed.stderr.contains("refused b: its build failed") && failed.stderr.contains("absent.txt"));
}

#[test]
fn the_fixture_tasks_score_1_for_the_oracle_and_0_for_nop() {
    need!(docker::prebuilt("debian"));
    let tasks = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/tasks");
    docker::docker(&["build", "--tag", "pier-test-median:1", &format!("{tasks}/separate-verifier/environment")]);
    let lines = ["oracle", "nop"].map(|agent| seal(tasks, &["--build", "--agent", agent]).stdout);
    let finished = Bridge::offline().args(["--keep-order"]).feed(lines.concat());
    let rewards: Vec<_> = finished.lines.iter().map(|line| line.json("reward.json")["reward"].as_f64()).collect();
    assert_eq!(rewards, [1.0, 1.0, 0.0, 0.0].map(Some));
}
