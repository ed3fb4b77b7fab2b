//! What a result proves: Assay's own checks, done again here, and real `git apply`.

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::support::mock::answer;
use crate::support::request::{reference, tree_digest};
use crate::support::*;

fn keys(object: &Value) -> Vec<&str> {
    object.as_object().unwrap().keys().map(String::as_str).collect()
}

fn assert_within_limits(line: &Line) {
    let artifacts = line["artifacts"].as_object().unwrap();
    let size = |(_, content): (&String, &Value)| content.as_str().unwrap().len();
    assert!(artifacts.iter().map(size).all(|size| size <= 8_000_000));
    let counted = || artifacts.iter().filter(|(path, _)| *path != "manifest.json");
    assert!(counted().count() <= 1024 && counted().map(size).sum::<usize>() <= 32_000_000);
    for name in ["result.json", "configuration.json", "trajectory.json", "transcript.json"] {
        assert!(line.json(name).is_object());
    }
}

/// Returns the final tree.
fn assert_assay_accepts(request: &Request, line: &Line) -> Tree {
    assert_eq!(keys(&line.ends("candidate").0), ["cell_id", "outcome", "usage", "effective", "artifacts"]);
    assert_within_limits(line);
    let manifest = line.json("manifest.json");
    assert_eq!(keys(&manifest), ["schema_version", "exchange", "entries", "aggregate_bytes"]);
    assert_eq!(
        (&manifest["schema_version"], &manifest["exchange"]),
        (&json!("assay-pier-artifact-manifest/0.2.0"), &request.to_json()["exchange"])
    );
    let entries = manifest["entries"].as_array().unwrap();
    assert!(entries.is_sorted_by_key(|entry| entry["path"].as_str()));
    for entry in entries {
        let content = line.artifact(entry["path"].as_str().unwrap());
        let expected = json!({"path": entry["path"], "kind": entry["kind"], "size_bytes": content.len(), "checksum": reference(content), "utf8": true});
        assert_eq!(*entry, expected);
    }
    assert_eq!(
        manifest["aggregate_bytes"],
        entries.iter().map(|entry| entry["size_bytes"].as_u64().unwrap()).sum::<u64>()
    );
    let once: Vec<_> =
        entries.iter().map(|entry| entry["kind"].as_str().unwrap()).filter(|kind| *kind != "candidate").collect();
    assert_eq!(once, ["patch", "configuration", "result", "raw_trajectory", "transcript", "tree_digest"]);

    let files = entries.iter().filter_map(|entry| entry["path"].as_str().unwrap().strip_prefix("candidate_files/"));
    let tree: Tree =
        files.map(|path| (path.into(), line.artifact(&format!("candidate_files/{path}")).into())).collect();
    assert_eq!(line.json("candidate-index.json"), json!(tree.keys().collect::<Vec<_>>()));
    assert_eq!(line.artifact("tree-digest.txt"), tree_digest(&tree));
    let patch = line.artifact("candidate.patch");
    let outcome = json!({
        "kind": "candidate",
        "patch_ref": reference(patch),
        "tree_digest": tree_digest(&tree),
        "baseline_tree_digest": tree_digest(&request.baseline()),
    });
    assert_eq!((&line["outcome"], &line.json("result.json")["exit_status"]), (&outcome, &json!("Submitted")));
    assert_eq!(git_apply(&request.baseline(), patch), tree);
    tree
}

pub fn image_id(options: &[&str]) -> String {
    Bridge::offline().args(["identity"]).args(options).feed("").lines[0]["bridge_image_digest"].as_str().unwrap().into()
}

#[test]
fn a_bound_completion_passes_assays_checks() {
    need!(docker::engine());
    let request = Request::new("x-y")
        .file("workspace/a-b", "")
        .file("workspace/a/b", "é")
        .file("submission/CONTRACT.md", "Once.");
    let request = request.bound(&image_id(&[])).set("limits.cpu", 0.29).set("limits.storage_mb", 33);
    let line = Bridge::new(&Mock::always(answer("#!/bin/sh\necho 42"))).one(&request);
    let tree = assert_assay_accepts(&request, &line);
    assert_eq!(tree.keys().collect::<Vec<_>>(), ["a-b", "a.txt", "a/b", "output"]);
    assert!(
        line.artifact("output") == "#!/bin/sh\necho 42"
            && line.artifact("candidate.patch").contains("new file mode 100755")
    );
    let effective = json!({
        "uid": 1000, "gid": 1000, "workspace_read_only": true, "root_read_only": true,
        "submission_mount": "/submission", "scratch_mount": "/scratch", "scratch_mount_kind": "tmpfs", "scratch_quota_mb": 16,
        "network_policy": "network-none-no-egress-allowlist", "cpu_limit": 0.29, "memory_limit_mb": 128, "pids_limit": 64,
        "storage_limit_mb": 33, "containers_remaining": 0, "child_processes_remaining": 0, "teardown_completed": true,
    });
    assert_eq!(line["effective"], effective);
}

#[test]
fn a_completions_answer_is_never_ignored() {
    need!(docker::engine());
    let line =
        Bridge::new(&Mock::always(answer("42"))).one(&Request::new("a").file("workspace/.gitignore", "output\n"));
    assert_eq!(line.artifact("candidate_files/output"), "42");
}

#[test]
fn only_an_unbound_request_follows_gitignore() {
    let image = need!(docker::shell());
    let script = "mkdir -p build/x sub/keep __pycache__ .git; ln -s / build/link; echo 2 > build/tracked; echo >.git/HEAD; \
        for f in build/x/new a.log sub/b.log sub/keep/c.tmp top.tmp __pycache__/m.pyc mine; do echo > $f; done; \
        echo mine >> .gitignore; [ $BOUND ] && rm build/link; true";
    let request = Request::command("a", script)
        .file("workspace/.gitignore", "build/\r\n*.log\r\n")
        .file("workspace/sub/.gitignore", "!b.log\n/keep/*.tmp\n")
        .file("workspace/build/tracked", "1\n");
    let line = Bridge::offline().image(image).one(&request);
    assert_eq!(
        line.ends("candidate").json("candidate-index.json"),
        json!([".gitignore", "build/tracked", "sub/b.log", "top.tmp"])
    );
    assert_eq!(
        line.json("result.json")["left_out"],
        json!([".git/", "__pycache__/", "a.log", "build/link", "build/x/", "mine", "sub/keep/c.tmp"])
    );

    let request = request.set("agent.env.BOUND", "1").bound(&image_id(&["--image", image]));
    let line = Bridge::offline().image(image).one(&request);
    assert!(assert_assay_accepts(&request, &line).contains_key("build/x/new"));
    assert_eq!(line.json("result.json")["left_out"], json!([".git/", "__pycache__/"]));
}

#[test]
fn patches_of_long_files_apply_and_stay_small() {
    let image = need!(docker::shell());
    let mut random = fastrand::Rng::with_seed(0);
    let mut text =
        |kinds: u32| (0..60_000).map(|_| format!("{}\n", random.u32(..kinds))).collect::<String>().into_bytes();
    let before: Tree = [("edited", 50), ("rewritten", 3), ("other", 3), ("deleted", 9)]
        .map(|(path, kinds)| (path.into(), text(kinds)))
        .into();
    let script = "f=/workspace/edited; (echo first; head -n 9 $f; seq 9000; tail -n +10 $f | head -n 40000; tail -n 19000 $f; printf last) > edited; \
        head -n 45000 other > rewritten; rm deleted";
    let line = Bridge::offline().image(image).one(&Request::command("a", script).files(&before));
    let patch = line.artifact("candidate.patch");
    assert_eq!(line["outcome"]["tree_digest"], tree_digest(&git_apply(&before, patch)));
    let edited = patch.split("diff --git ").find(|part| part.starts_with("a/edited")).unwrap();
    assert!(edited.lines().count() < 10_500, "{}", edited.lines().count());
}

#[test]
fn scope_rules_name_the_first_offender_and_return_it() {
    let image = need!(docker::shell());
    let cases = [
        ("echo > src/new; rm src/old", "candidate"),
        ("echo > src/package.json", "tampering"),
        ("rm tests/t", "tampering"),
        ("echo > a.txt; echo > tests/t", "out_of_scope_edit"),
        ("echo > tests/t; echo > z", "tampering"),
        ("echo > a.txt; printf '\\377' > src/z", "binary_payload"),
    ];
    let id = image_id(&["--image", image]);
    let request = |(index, (script, _)): (usize, &(&str, &str))| {
        let request = Request::command(&index.to_string(), script).set("agent.writable_prefixes", json!(["src/"]));
        request.file("workspace/src/old", "").file("workspace/tests/t", "").bound(&id)
    };
    let finished = Bridge::offline()
        .image(image)
        .args(["--keep-order"])
        .run(&cases.iter().enumerate().map(request).collect::<Vec<_>>());
    assert_eq!((finished.endings(), finished.code), (cases.map(|case| case.1).to_vec(), Some(0)));
    let last = &finished.lines[5];
    assert_eq!(
        (last.artifact("rejected_worktree/a.txt"), last.artifact("rejected_worktree/src/z.base64")),
        ("\n", &*BASE64_STANDARD.encode([0xff]))
    );
    assert!(
        last.artifact("stopped/candidate.patch").contains("a.txt")
            && last["artifacts"].get("candidate.patch").is_none()
    );
}

#[test]
fn a_trajectory_that_does_not_fit_is_cut_visibly_and_costs_no_success() {
    let image = need!(docker::shell());
    let flood = completion((0..10).map(|_| call("run_command", json!({"command": "yes | head -c 400000"}))));
    let mock = Mock::scripted([("a", vec![flood.clone(), flood])]);
    let options = json!({"kind": "repository", "max_tool_output_bytes": 500_000, "max_conversation_bytes": 7_000_000, "max_request_bytes": 8_000_000, "max_cost_usd": 100});
    let line = Bridge::new(&mock).image(image).one(&Request::new("a").set("agent", options));
    assert_within_limits(line.ends("candidate"));
    let trajectory = line.json("trajectory.json");
    assert!(trajectory["cut"].is_string() && line.json("transcript.json")["notes"].is_string());
    assert!(
        line.tool_replies()[0].contains("[pier-bridge cut") && trajectory["responses"].as_array().unwrap().len() == 3
    );
}
