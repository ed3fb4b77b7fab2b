//! What depends on the engine. `.ci/vm` runs these on each one, under emulation, so they are few and never hurry.

use std::time::Duration;

use rustix::process::Signal;

use crate::hostile::{ALIVE, case, check};
use crate::registry::Registry;
use crate::support::*;

const PATIENCE: Duration = Duration::from_secs(240);
const HOG: &str = "head -c 400M /dev/zero | tail";
const COUNT_SLEEPS: &str = "echo sleeping: $(cat /proc/[0-9]*/comm 2>/dev/null | grep -c sleep)";
const FILL: &str = "for d in /tmp /scratch /dev/shm /logs/agent; do head -c 64M /dev/zero > $d/x; done";

#[test]
fn hostile_commands_are_contained_and_scored() {
    let writable = "for d in / /run /var/tmp /dev /etc /.pier; do : 2>/dev/null > $d/x && echo $d; done; echo end";
    let heredoc = format!("wc -c <<'EOF'\n{}\nEOF", "x".repeat(140_000));
    let steps = [
        (writable, "exit=0\nend\n"),
        ("grep 127.0.0.1 /etc/hosts", "sandbox"),
        ("[ $(ulimit -Sn) = $(ulimit -Hn) ] || [ $(ulimit -Sn) = 1048576 ]", "exit=0"),
        (&heredoc, "exit=0\n140001\n"),
        ("sleep 999 & kill -9 -1; kill -9 1; cat /proc/1/mem", "Permission denied"),
        (HOG, "out of memory"),
        ALIVE,
    ];
    let overflow = format!("yes | head -c 7M > large; {FILL}");
    let cases = [
        case("survivor", steps, "candidate"),
        // Reading the large file back is what takes the guest itself over the limit.
        case("guest-out-of-memory", [(&overflow, "out of memory")], "memory_limit"),
    ];
    check(&cases, 100);
}

#[test]
fn root_in_place_is_contained_and_a_timeout_kills_what_escaped() {
    let image = need!(docker::shell());
    let steps = [
        ("id -u && echo x > /new && cat /new", "exit=0\n0\nx\n"),
        (
            "for f in /proc/1/{,task/1/}oom_{,score_}adj; do echo 15 > $f; done 2>&-; grep -c '^15' /proc/1/oom_*adj",
            ":0\n/proc/1/oom_score_adj:0",
        ),
        ("setsid sleep 999 & trap '' TERM; sleep 999", "timed out"),
        (COUNT_SLEEPS, "sleeping: 0"),
    ];
    let mock = Mock::scripted([("a", steps.iter().map(|(command, _)| run(command)).collect())]);
    let request = Request::new("a")
        .files(&Tree::new())
        .set("agent", json!({"kind": "repository", "command_timeout_s": 5}))
        .set("environment", json!({"image": image, "repository": "image", "workdir": "/bin"}));
    let line = Bridge::new(&mock).one(&request);
    assert_ne!(line["outcome"]["kind"], "infrastructure_failure", "{}", line.detail());
    let replies = line.tool_replies();
    for (index, (command, expected)) in steps.iter().enumerate() {
        assert!(replies[index].contains(expected), "{command}: {}", replies[index]);
    }
}

#[test]
fn a_kill_from_outside_is_not_scored_and_a_killed_bridge_leaves_nothing() {
    let image = need!(docker::shell());
    // The kill is not taken for the OOM kill that came before it.
    let mock = Mock::scripted([("killed", vec![run(HOG), run("sleep 999")]), ("orphaned", vec![Reply::Stall])]);
    let mut bridge = Bridge::new(&mock).image(image).spawn();
    bridge.send(&Request::repository("killed").set("limits.timeout_s", 600));
    eventually("the second call", PATIENCE, || mock.count() == 2);
    eventually("no loader", PATIENCE, || bridge.containers().len() == 1);
    // Podman can answer that the container is gone, once the bridge has removed it.
    docker::try_docker(&["kill", &bridge.containers()[0]], &[]);
    assert!(bridge.next().ends("sandbox_failure").detail().contains("from outside"));

    bridge.send(&Request::repository("orphaned").set("limits.timeout_s", 600));
    eventually("its call", PATIENCE, || mock.count() == 3);
    // Its container, its package's volume and the guest's volume.
    assert!(docker::leftovers(bridge.pid()).len() >= 3);
    bridge.signal(Signal::KILL);
    eventually("nothing is left", PATIENCE, || docker::leftovers(bridge.pid()).is_empty());
}

#[test]
fn tools_reach_the_agent_and_its_work_reaches_a_separate_verifier() {
    let image = need!(docker::shell());
    let tools = tempfile::tempdir().unwrap();
    write_files(tools.path(), [("answer", "42\n")]);
    let test = "#!/bin/bash\ngrep -q 42 /bin/answer && [ ! -e /stray ] && echo 1 > /logs/verifier/reward.txt";
    let request = Request::command("a", "cp /.pier/tools/answer .; touch /stray")
        .in_place(image)
        .set("environment.workdir", "/bin")
        .set("verify", true)
        .set("verifier", json!({"files": {"test.sh": test}, "separate": {"artifacts": [{"path": "/bin/answer"}]}}));
    let line = Bridge::offline().path("--tools", &tools).one(&request);
    assert_eq!(line.ends("candidate").json("reward.json")["reward"], 1.0);
    assert_eq!(line.artifact("candidate_files/answer"), "42\n");
}

#[test]
fn a_pulled_image_is_removed_again() {
    let registry = need!(Registry::start());
    registry.publish("a", "1");
    let request = Request::new("a").set("environment.image", registry.name("a"));
    registry.bridge(&Mock::always(mock::answer("done"))).one(&request).ends("candidate");
    registry.assert_nothing_is_left();
}
