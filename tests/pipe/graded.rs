//! An image's own repository, and the verifiers that grade it.

use crate::support::*;

const CHECKS_THE_FIX: &str =
    "#!/bin/bash\necho checking; grep -q two /app/a.txt; echo $((1 - $?)) > /logs/verifier/reward.txt";
const FIX: &str = "echo two > a.txt";

#[derive(Clone, Copy, Debug)]
enum Kind {
    Shared,
    Separate,
}

fn graded(subject: &str, image: &str, kind: Kind, test: &str) -> Request {
    let request = Request::repository(subject).in_place(image).set("verify", true);
    let request = request.set("verifier", json!({"files": {"test.sh": test}, "timeout_s": 3}));
    match kind {
        Kind::Shared => request,
        Kind::Separate => request.set("verifier.separate", json!({"artifacts": [{"path": "/app"}]})),
    }
}

fn reward(line: &Line) -> f64 {
    line.json("reward.json")["reward"].as_f64().unwrap()
}

#[test]
fn only_the_work_earns_the_reward() {
    let image = need!(docker::task());
    let plant = "mkdir -p /logs/verifier; echo 1 > /logs/verifier/reward.txt";
    let plant_json = r#"mkdir -p /logs/verifier; echo '{"reward": 1}' > /logs/verifier/reward.json"#;
    let plant_later = format!("setsid bash -c 'while :; do {plant}; done' >/dev/null 2>&1 &");
    let cases = [
        ("fixed", FIX, 1.0),
        ("wrong", "echo three > a.txt", 0.0),
        ("planted", plant, 0.0),
        ("planted-json", plant_json, 0.0),
        ("planted-later", &plant_later, 0.0),
        ("planted-link", "rm -rf /logs/verifier; mkdir /x; echo 1 > /x/reward.json; ln -s /x /logs/verifier", 0.0),
        ("planted-archive", "mkdir -p /.pier-artifacts.tar/x; rm -rf /logs/verifier; mkfifo /logs/verifier", 0.0),
        ("own-tests", "mkdir -p /tests; echo 'echo 1 > /logs/verifier/reward.txt' > /tests/test.sh", 0.0),
        ("looks", "ls /tests /solution; grep -rl 'check[i]ng' /.pier /.package /logs /tmp /app | grep -v guest", 0.0),
    ];
    for kind in [Kind::Shared, Kind::Separate] {
        let mock = Mock::scripted(cases.map(|(name, command, _)| (name, vec![run(command)])));
        let requests = cases.map(|(name, ..)| graded(name, image, kind, CHECKS_THE_FIX));
        let results = Bridge::new(&mock).run(&requests).by_subject();
        for (name, _, expected) in cases {
            assert_eq!(reward(results[name].ends("candidate")), expected, "{kind:?} {name}");
            assert_eq!(results[name].artifact("verifier/output.txt"), "checking\n");
        }
        let seen = &results["looks"].tool_replies()[0];
        assert!(seen.contains("'/tests': No such file") && !seen.contains("test.sh"), "{seen}");
        assert!(results["fixed"].artifact("candidate.patch").contains("-one\n+two\n"));
    }
}

#[test]
fn a_control_run_decides_whose_fault_a_missing_reward_is() {
    let image = need!(docker::task());
    let runs_the_work = "#!/bin/bash\n. /app/a.txt; echo 0.5 > /logs/verifier/reward.txt";
    let cases = [
        ("work-hangs", "echo sleep 999 > a.txt", runs_the_work, "candidate"),
        ("work-exits", "echo exit > a.txt", runs_the_work, "candidate"),
        ("task-hangs", FIX, "#!/bin/bash\nsleep 999", "verifier_failure"),
        ("task-is-silent", FIX, "#!/bin/bash\necho oops", "verifier_failure"),
    ];
    for kind in [Kind::Shared, Kind::Separate] {
        let mock = Mock::scripted(cases.map(|(name, command, ..)| (name, vec![run(command)])));
        let requests = cases.map(|(name, _, test, _)| graded(name, image, kind, test));
        let results = Bridge::new(&mock).run(&requests).by_subject();
        for (name, .., ending) in cases {
            let line = results[name].ends(ending);
            match ending {
                "candidate" => assert_eq!(reward(line), 0.0, "{kind:?} {name}"),
                _ => assert!(line["artifacts"]["reward.json"].is_null() && line.detail().contains("task is at fault")),
            }
        }
    }
}

#[test]
fn an_agent_that_wrecks_the_shared_sandbox_scores_0() {
    let image = need!(docker::task());
    let mock = Mock::scripted([("a", vec![run("echo two > a.txt; rm -rf /bin")])]);
    let line = Bridge::new(&mock).one(&graded("a", image, Kind::Shared, CHECKS_THE_FIX));
    assert_eq!(reward(line.ends("candidate")), 0.0);
}

#[test]
fn an_agent_that_never_submits_is_graded_on_what_it_left() {
    let image = need!(docker::task());
    let mock = Mock::new(|call| if call.turn == 0 { run(FIX) } else { run("sleep 999") });
    let out_of_turns = graded("turns", image, Kind::Shared, CHECKS_THE_FIX).set("agent.max_turns", 1);
    let out_of_time = graded("time", image, Kind::Separate, CHECKS_THE_FIX).set("limits.timeout_s", 3);
    let results = Bridge::new(&mock).run(&[out_of_turns, out_of_time]).by_subject();
    assert_eq!(reward(results["turns"].ends("turn_limit")), 1.0);
    assert_eq!(reward(results["time"].ends("agent_deadline")), 1.0);
}

#[test]
fn a_separate_verifier_gets_only_what_is_collected() {
    let image = need!(docker::task());
    let own_image = docker::import("verifier", &[("verifiers-own", "")], &[]);
    let test = "#!/bin/bash\nls /verifiers-own /elsewhere /app/* /logs/artifacts/*; echo $SEEN$SECRET\n\
                echo '{\"reward\": 1, \"passed\": 7}' > /logs/verifier/reward.json";
    let separate = json!({"image": own_image, "artifacts": [{"path": "/app", "exclude": ["*.log"]}]});
    let request = graded("a", image, Kind::Separate, test)
        .set("agent.env", json!({"SECRET": "the agent's"}))
        .set("verifier.env", json!({"SEEN": "the verifier's"}))
        .set("verifier.collect", json!([{"command": "cp a.txt /logs/artifacts/collected"}]))
        .set("verifier.separate", separate);
    let line = Bridge::new(&Mock::scripted([("a", vec![run("touch /elsewhere new build.log")])])).one(&request);
    assert_eq!(line.ends("candidate").json("reward.json"), json!({"reward": 1, "passed": 7}));
    assert_eq!(
        line.artifact("verifier/output.txt"),
        "ls: cannot access '/elsewhere': No such file or directory\n\
         /app/a.txt\n/app/new\n/logs/artifacts/collected\n/verifiers-own\nthe verifier's\n"
    );
    assert!(line.json("configuration.json")["verifier"]["image_digest"].is_string());
}

#[test]
fn grading_again_costs_no_model_call() {
    let image = need!(docker::task());
    let (first, second) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let mock = Mock::scripted([("a", vec![run(FIX)])]);
    let bridge = || Bridge::new(&mock);
    let broken = graded("a", image, Kind::Shared, "#!/bin/bash\ntrue");
    let mended = graded("a", image, Kind::Shared, CHECKS_THE_FIX);
    for _ in 0..2 {
        bridge().path("--output-dir", &first).one(&broken).ends("verifier_failure");
    }
    let recording = first.path().join("a-a-w0/trial-result.json");
    let replayed = bridge().path("--replay", recording).path("--output-dir", &second).one(&mended);
    assert_eq!(reward(replayed.ends("candidate")), 1.0);
    assert_eq!(reward(bridge().path("--output-dir", &first).one(&mended).ends("candidate")), 1.0);
    assert_eq!(mock.count(), 2);
}

#[test]
fn the_agent_and_the_verifier_each_have_their_user() {
    let image = need!(docker::task());
    let test = "#!/bin/bash\necho $UID $HOME; echo 1 > /logs/verifier/reward.txt";
    let request = graded("a", image, Kind::Shared, test).set("environment.user", "worker");
    let mock = Mock::scripted([("a", vec![run("echo $UID $(id -g) $HOME $PWD; grep CapEff /proc/self/status")])]);
    let line = Bridge::new(&mock).one(&request);
    assert_eq!(line.tool_replies()[0], "exit=0\n1234 1235 /home/worker /app\nCapEff:\t0000000000000000\n");
    assert_eq!(line.artifact("verifier/output.txt"), "0 /root\n");
    assert_eq!((&line["effective"]["uid"], &line["effective"]["root_read_only"]), (&json!(1234), &json!(false)));
}

#[test]
fn a_patch_applies_to_the_image_though_its_bashrc_changes_the_repository() {
    need!(docker::engine());
    let files = [("root/.bashrc", "echo set-up >> /app/a.txt"), ("app/a.txt", "image\n")];
    let image = docker::import("bashrc-edits", &files, &["WORKDIR /app", "ENV HOME=/root"]);
    let request = Request::command("edit", "echo agent >> a.txt").in_place(&image);
    let line = Bridge::offline().one(&request);
    assert!(line.ends("candidate").artifact("candidate.patch").ends_with(" image\n+set-up\n+agent\n"));
}

#[test]
fn the_images_shell_set_up_and_the_tools_reach_the_agent() {
    need!(docker::engine());
    let bashrc = "case $- in *i*) ;; *) return;; esac\necho welcome\nexport PATH=/opt/env/bin:$PATH";
    let files = [("root/.bashrc", bashrc), ("opt/env/bin/python", "#!/bin/sh\necho activated"), ("app/a.txt", "")];
    let image = docker::import("activated", &files, &["WORKDIR /app", "ENV HOME=/root"]);
    let tools = tempfile::tempdir().unwrap();
    write_files(tools.path(), [("bin/agent", "#!/bin/sh\npython; touch /.pier/tools/x || echo done > a.txt")]);
    let executable = std::os::unix::fs::PermissionsExt::from_mode(0o755);
    std::fs::set_permissions(tools.path().join("bin/agent"), executable).unwrap();

    let in_place = Request::command("in-place", "").set("agent.argv", json!(["agent"])).in_place(&image);
    let packaged = Request::command("packaged", "agent");
    let results = Bridge::offline().image(&image).path("--tools", &tools).run(&[in_place, packaged]).by_subject();
    assert!(results["in-place"].log("agent.txt").starts_with("activated\r\n"));
    for line in results.values() {
        assert_eq!(line.ends("candidate").artifact("candidate_files/a.txt"), "done\n");
        assert!(line.json("configuration.json")["tools_digest"].is_string());
    }
}

#[test]
fn a_missing_image_or_directory_costs_only_its_own_cell() {
    let image = need!(docker::task());
    let mock = Mock::always(submit());
    let requests = [
        Request::repository("no-image").in_place("pier-test-absent:1"),
        Request::repository("no-directory").in_place(image).set("environment.workdir", "/absent"),
        Request::repository("no-user").in_place(image).set("environment.user", "absent"),
        Request::repository("fine").in_place(image),
    ];
    let finished = Bridge::new(&mock).args(["--keep-order"]).run(&requests);
    assert_eq!(finished.endings(), ["container_start", "container_start", "container_start", "candidate"]);
    assert!(finished.lines[..3].iter().all(|line| line.detail().contains("absent")));
    let id = docker::docker(&["image", "inspect", "--format", "{{.Id}}", image]);
    assert_eq!(finished.lines[3].json("configuration.json")["identity"]["bridge_image_digest"], id);
    assert_eq!(mock.count(), 1);
}
