//! Framing, the closed request and every rejection. `check` needs no engine.

use std::io::Write;

use crate::support::bridge::Finished;
use crate::support::request::reference;
use crate::support::*;

fn check(input: impl Into<Vec<u8>>) -> Finished {
    Bridge::offline().args(["check"]).env("DOCKER_HOST", "unix:///no/docker.sock").feed(input)
}

#[test]
fn digests_match_the_contracts_vectors() {
    let vectors = [
        (
            json!({"instruction.md": "Add two numbers.\n"}),
            "80e7d68aca27a316c01179e8c03ac7237eb0eb9844208b51761c909c9fd21e55",
        ),
        (
            json!({"instruction.md": "Résumé ✓\n", "submission/CONTRACT.md": "Submit once.\n", "workspace/pkg/__init__.py": ""}),
            "38d18eca97b367e510d3205d708ce7fae185e92d6079d8feb0bcdf56b0689450",
        ),
        (
            json!({"instruction.md": "x", "workspace/a/b": "1", "workspace/a.b": "2", "workspace/a-b": "3"}),
            "ee5a131ee0fde5ed98b7349a169b3f8e695e8763b25dc65689d049ec01203729",
        ),
        (
            json!({"instruction.md": "x", "workspace/～": "a", "workspace/😀": "b", "workspace/q\"uote": "c"}),
            "1127cb7758972a1e9f6fcbca5d9b1878f5a66fad803818197a87e01a4e634f63",
        ),
    ];
    for (package, digest) in vectors {
        let request = Request::new("task").set("package", package).set("package_digest", format!("sha256:{digest}"));
        assert_eq!(check(request.to_string()).endings(), ["accepted"]);
    }
    let tree = [("a/b", "1"), ("a.b", "2"), ("a-b", "3")].map(|(path, text)| (path.into(), text.into())).into();
    assert_eq!(request::tree_digest(&tree), "sha256:10aaf57bff7bd61a24646efdec0f82c56b14a15e7fe2ea8254a05785b003516b");
}

#[test]
fn framing_changes_nothing_and_a_bad_line_never_stops_the_stream() {
    let [a, b, c] = ["a", "b", "c"].map(|subject| Request::new(subject).to_json());
    let mut input = format!("\u{feff}{a}\r\n\r\n \t\n{{\"cancel\":\"a:a:w0\"}}\nnonsense\n\u{feff}{b}\n").into_bytes();
    input.extend(b"\"\xff\"\n");
    input.extend(format!("{a}\n{c}").bytes());
    let checked = check(input);
    assert_eq!(
        checked.endings(),
        ["accepted", "invalid_json", "accepted", "invalid_json", "duplicate_cell", "accepted"]
    );
    assert_eq!(checked.lines.iter().map(|line| line["line"].clone()).collect::<Vec<_>>(), [1, 5, 6, 7, 8, 9]);
    assert_eq!((checked.code, check("").code, check(format!("{a}")).code), (Some(1), Some(0), Some(0)));
    assert!(check(format!("{a:#}")).lines[0].detail().contains("jq -c"));
}

#[test]
fn each_mistake_is_named() {
    let new = || Request::new("x-y");
    let bound = || new().bound(&reference("image"));
    let agent = |options: Value| new().set("agent", options);
    let many = |count: usize| (0..count).map(|index| (format!("f{index}"), Vec::new())).collect();
    let mut cases = vec![
        (new().set("surprise", 1), "invalid_request", "surprise"),
        (new().set("schema_version", "assay-pier-trial/0.3.0"), "invalid_request", "0.4.0"),
        (new().set("cell_id", "a:b:0"), "invalid_request", "cell_id"),
        (new().set("cell_id", "-a:b:w0"), "invalid_request", "cell_id"),
        (new().set("package_digest", "sha256:ABC"), "invalid_request", "package_digest"),
        (new().set("limits", json!([1, 128, 64, 60, 32])), "invalid_request", "limits"),
        (new().set("limits.memory_mb", 128.0), "invalid_request", "limits.memory_mb"),
        (new().set("limits.memory_mb", 63), "invalid_request", "from 64 to 16777216"),
        (bound().set("limits.memory_mb", 8193), "invalid_request", "from 64 to 8192"),
        (new().set("limits.cpu", "1"), "invalid_request", "limits.cpu"),
        (new().set("limits.cpu", 0), "invalid_request", "limits.cpu"),
        (bound().set("limits.pids", 257), "invalid_request", "limits.pids"),
        (bound().set("limits.timeout_s", 1800.5), "invalid_request", "limits.timeout_s"),
        (new().set("limits.storage_mb", 128), "invalid_request", "below memory_mb"),
        (new().set("verify", true), "invalid_request", "verify"),
        (new().set("network_policy", "open"), "invalid_request", "toolchain-only"),
        (new().set("egress_port", 80), "invalid_request", "egress_port"),
        (new().set("model_route.model", "x/y"), "unknown_route", "anthropic/claude-sonnet-5.5"),
        (new().set("model_route.endpoint", "http://127.0.0.1:1"), "unknown_route", "--routes"),
        (agent(json!({"kind": "chat"})), "invalid_request", "repository"),
        (agent(json!({"max_turns": 3})), "invalid_request", "agent.max_turns"),
        (agent(json!({"kind": "repository", "max_turns": 0})), "invalid_request", "from 1 to "),
        (agent(json!({"kind": "repository", "writable_prefixes": ["src"]})), "invalid_request", "ends in `/`"),
        (agent(json!({"kind": "repository", "env": {"A=B": ""}})), "invalid_request", "agent.env"),
        (agent(json!({"kind": "command"})), "invalid_request", "agent.argv"),
        (agent(json!({"kind": "command", "argv": ["a\0"]})), "invalid_request", "NUL"),
        (bound().set("exchange.trial_name", "x-y-a-w0"), "invalid_request", "x--y-a-w0"),
        (bound().set("exchange.coordinate.worker_repeat", 1), "invalid_request", "exchange.coordinate"),
        (bound().set("exchange.binding.package_digest", reference("")), "invalid_request", "binding.package_digest"),
        (bound().file("workspace/b", [0xff]), "invalid_package", "base64"),
        (bound().files(&many(1017)), "package_too_large", "every file"),
        (new().file("instruction.md", " \n"), "invalid_package", "blank"),
        (new().file("README.md", ""), "invalid_package", "workspace/"),
        (new().file("workspace/a.txt/b", ""), "invalid_package", "directory"),
        (bound().file("workspace/instruction.md", ""), "invalid_package", "stripped"),
        (bound().file("submission/CONTRACT.md", "").file("workspace/submission", ""), "invalid_package", "stripped"),
        (new().file("workspace/output", ""), "invalid_package", "completion"),
        (new().file("workspace/big", "x".repeat(70_000)), "package_too_large", "max_request_bytes"),
        (Request::repository("x").files(&many(100_000)), "package_too_large", "100000"),
        (
            Request::repository("x").file("instruction.md", "x".repeat(90_000)),
            "package_too_large",
            "max_conversation_bytes",
        ),
        (Request::repository("x").set("limits.pids", 2), "unsupported_limits", "at least 3"),
        (new().file("workspace/big", vec![0xff; 16 << 20]), "unsupported_limits", "limits.storage_mb"),
    ];
    let long = ["x".repeat(256), "d/".repeat(2048) + "f"];
    let unsafe_paths =
        "a//b ./a a/ a\\b a\tb a\u{85}b .git/x .GIT a/.git. .git:x GIT~1/x hidden_tests/a a/reference_solutions";
    for path in unsafe_paths.split(' ').chain(long.iter().map(String::as_str)) {
        cases.push((new().file(&format!("workspace/{path}"), ""), "invalid_package", "the path"));
    }
    let checked = check(cases.iter().map(|case| case.0.to_string()).collect::<String>());
    assert_eq!(checked.lines.len(), cases.len());
    for (line, (_, cause, words)) in checked.lines.iter().zip(cases) {
        assert!(line.ending() == cause && line.detail().contains(words), "{cause}, {words}: {}", line["outcome"]);
    }

    let near_misses =
        new().file("workspace/.github/.gitignore", "").file("workspace/git~10", "").file("workspace/submission/x", "");
    let fine = [
        near_misses,
        Request::new("b").bound(&reference("")).files(&many(1014)),
        Request::new("c").set("limits.cpu", 0.5),
    ];
    assert_eq!(check(fine.iter().map(Request::to_string).collect::<String>()).endings(), ["accepted"; 3]);
}

#[test]
fn repeated_keys_are_refused() {
    let line = Request::repository("a").set("agent.env", json!({"A": "1"})).to_string();
    for member in
        [r#""cell_id":"a:a:w0""#, r#""pids":64"#, r#""instruction.md":"a""#, r#""A":"1""#, r#""kind":"repository""#]
    {
        let checked = check(line.replace(member, &format!("{member},{member}")));
        assert!(checked.lines[0].ends("invalid_request").detail().contains("duplicate"), "{member}");
    }
}

#[test]
fn huge_and_deep_lines_are_refused_under_a_memory_cap() {
    use rustix::process::{Pid, Resource, Rlimit, prlimit};
    need!(docker::engine());
    let mock = Mock::always(mock::answer("x"));
    let mut bridge = Bridge::new(&mock).args(["--keep-order"]).spawn();
    let cap = Rlimit { current: Some(400 << 20), maximum: Some(400 << 20) };
    prlimit(Pid::from_raw(bridge.pid() as i32), Resource::Data, cap).unwrap();
    let next = Bridge::new(&mock).line(&Request::new("next"));
    let mut stdin = bridge.take_stdin();
    let piece = vec![b'x'; 1 << 20];
    (0..1024).for_each(|_| stdin.write_all(&piece).unwrap());
    let deep = "[".repeat(100_000) + &"]".repeat(100_000);
    write!(stdin, "\n{deep}\n{{\"limits\":{deep}}}\n{{\"package\":{{\"a\":{}\n{next}", "{\"base64\":".repeat(100_000))
        .unwrap();
    drop(stdin);
    assert_eq!(
        bridge.finish().endings(),
        ["line_too_long", "invalid_request", "invalid_request", "invalid_json", "candidate"]
    );
}

#[test]
fn bad_configuration_exits_with_2_and_names_the_cause() {
    let cases = [
        (Bridge::with_endpoint("http://example.invalid/v1"), "only to loopback"),
        (Bridge::with_endpoint("https://me:secret@example.invalid/v1"), "no user"),
        (Bridge::offline().route_option("proxy = 'http://example.invalid'"), "only to loopback"),
        (Bridge::offline().route_option("max_price = 1"), "max_price"),
        (Bridge::offline().only_route_options("provider_name = 'P'"), "max_prompt_price"),
        (Bridge::offline().args(["--routes", "/no/routes.toml"]), "/no/routes.toml"),
        (Bridge::offline().args(["--replay", "/no/results"]), "/no/results"),
        (
            Bridge::offline().args(["--replay", concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/demo/requests.jsonl")]),
            "line 1",
        ),
        (Bridge::offline().args(["--max-cost", "$5"]), "dollars"),
        (Bridge::offline().args(["--jobs", "0"]), "--jobs"),
        (Bridge::offline().args(["check", "Cargo.toml"]), "< Cargo.toml"),
        (Bridge::offline().args(["--output-dir", "/dev/null/x"]), "--output-dir"),
    ];
    for (bridge, words) in cases {
        let finished = bridge.feed("");
        assert!(finished.code == Some(2) && finished.stderr.contains(words), "{words}: {}", finished.stderr);
    }
}

#[test]
fn text_from_a_request_does_not_drive_the_terminal() {
    let finished = Bridge::offline().run([&Request::new("a").set("\u{1b}[2J", 1)]);
    assert!(finished.stderr.contains("[2J") && !finished.stderr.contains('\u{1b}'), "{}", finished.stderr);
}
