//! Misbehaving commands. None may hang the trial, or turn the model's failure into ours.

use crate::support::*;

pub struct Case {
    name: &'static str,
    /// Each command, and what its reply must contain.
    steps: Vec<(String, &'static str)>,
    ending: &'static str,
}

pub fn case<const N: usize>(name: &'static str, steps: [(&str, &'static str); N], ending: &'static str) -> Case {
    Case { name, steps: steps.map(|(command, expected)| (command.to_owned(), expected)).into(), ending }
}

pub const ALIVE: (&str, &str) = ("echo alive", "exit=0\nalive\n");
const COUNT_SLEEPS: &str = "echo sleeping: $(cat /proc/[0-9]*/comm 2>/dev/null | grep -c sleep)";
const HOG: &str = "head -c 400M /dev/zero | tail";
/// Whom the OOM killer picks is up to the kernel.
const ANY_SCORED: &str = "";
const FILL: &str = "for d in /tmp /scratch /dev/shm /logs/agent; do yes > $d/x; done";

/// Once as a user on a read-only root, and once as root in an image's own repository.
fn check_in_both_sandboxes(cases: &[Case], command_timeout_s: u32) {
    check(cases, command_timeout_s);
    check_as_root(cases, command_timeout_s);
}

pub fn check(cases: &[Case], command_timeout_s: u32) {
    let image = need!(docker::shell());
    check_requests(cases, command_timeout_s, |request| request.set("environment", json!({"image": image})));
}

fn check_as_root(cases: &[Case], command_timeout_s: u32) {
    let image = need!(docker::task());
    check_requests(cases, command_timeout_s, |request| request.in_place(image));
}

fn check_requests(cases: &[Case], command_timeout_s: u32, place: impl Fn(Request) -> Request) {
    let mock =
        Mock::scripted(cases.iter().map(|case| (case.name, case.steps.iter().map(|step| run(&step.0)).collect())));
    let options = json!({
        "kind": "repository", "command_timeout_s": command_timeout_s,
        "max_response_bytes": 200_000, "max_conversation_bytes": 300_000, "max_request_bytes": 400_000,
    });
    let requests: Vec<_> =
        cases.iter().map(|case| place(Request::new(case.name)).set("agent", options.clone())).collect();
    let results = Bridge::new(&mock).args(["--jobs", "3"]).run(&requests).by_subject();
    for Case { name, steps, ending } in cases {
        let line = if *ending == ANY_SCORED { &results[*name] } else { results[*name].ends(ending) };
        assert_ne!(line["outcome"]["kind"], "infrastructure_failure", "{name}: {}", line.detail());
        let replies = line.tool_replies();
        for (index, (command, expected)) in steps.iter().enumerate().filter(|(_, step)| !step.1.is_empty()) {
            let reply = &replies[index];
            assert!(reply.contains(expected) && reply.len() <= 32_768, "{name}: {command:.80}: {reply:.400}");
        }
    }
}

#[test]
fn processes_and_output() {
    let heredoc = format!("wc -c <<'EOF'\n{}\nEOF", "x".repeat(140_000));
    let cases = [
        case(
            "server",
            [("sleep 999 & echo started", "exit=0\nstarted\n"), ("sleep 0.2", ""), (COUNT_SLEEPS, "sleeping: 1")],
            "candidate",
        ),
        case(
            "chatty-server",
            [("yes & sleep 0.1", "exit=0\ny\n"), ALIVE, ("cat /proc/[0-9]*/comm | grep -c yes", "\n1\n")],
            "candidate",
        ),
        case("stdin", [("cat; read x; echo $?", "exit=0\n1\n"), ("cat /dev/tty", "No such device")], "candidate"),
        case("long-output", [("seq 1000000", "6888896 bytes"), ("seq 1000000", "\n999999\n1000000\n")], "candidate"),
        case(
            "non-utf8",
            [(r"printf 'a\377\0b'", "a\u{fffd}\0b"), ("head -c 99999 /dev/urandom", "99999 bytes")],
            "candidate",
        ),
        case("heredoc", [(&heredoc, "exit=0\n140001\n")], "candidate"),
        case("pkill-f", [("grep -l server /proc/$$/cmdline; echo ok", "exit=0\nok\n")], "candidate"),
        case("nproc", [("nproc", "exit=0\n1\n")], "candidate"),
        case("exit-137", [("exit 137", "exit=137\n"), ("kill -9 $$", "exit=137\n")], "candidate"),
        case(
            "kill-all",
            [("sleep 99 & kill -9 -1", ""), ("for s in $(seq 64); do kill -$s 1; done; kill -9 0", "exit=137"), ALIVE],
            "candidate",
        ),
        case("zombies", [("for i in $(seq 300); do (: &); done; echo done", "done"), ALIVE], "candidate"),
        case("writer-at-the-end", [("while :; do echo x > a.txt; done &", "exit=0")], "candidate"),
        case(
            "stream",
            [
                ("echo junk > /proc/1/fd/1", "Permission denied"),
                ("cat /proc/1/mem", "Permission denied"),
                ("echo /proc/$$/fd/*", "/3\n"),
                ALIVE,
            ],
            "candidate",
        ),
        case(
            "guest-files",
            [("rm /.pier/guest", "Read-only"), ("echo 1000 > /proc/1/oom_score_adj", "exit=1")],
            "candidate",
        ),
        case(
            "guest-limits",
            [
                ("prlimit --pid $$ --nofile=99:99 && taskset -p 1 $$ && chrt -i -p 0 $$ && renice 19 $$", "exit=0"),
                ("prlimit --pid 1 --nofile=3:3", "not permitted"),
                ("renice 19 1", "not permitted"),
                ("renice 19 -u $UID", "not permitted"),
                ("chrt -i -p 0 1", "not permitted"),
                ("taskset -p 1 1", "not permitted"),
                ALIVE,
            ],
            "candidate",
        ),
    ];
    check_in_both_sandboxes(&cases, 60);
}

#[test]
fn timeouts() {
    let escaped = "echo before; setsid sleep 999 & (nohup sleep 999 >/dev/null 2>&1 &); trap '' TERM; sleep 999";
    let cases = [
        case("endless", [("yes", "error: the command timed out"), ALIVE], "candidate"),
        case(
            "escaped",
            [("sleep 998 &", ""), (escaped, "killed\nbefore\n"), ("sleep 0.3", ""), (COUNT_SLEEPS, "sleeping: 1")],
            "candidate",
        ),
        case("closed-output", [("exec >&- 2>&-; sleep 999", "error: "), ALIVE], "candidate"),
        case("stopped", [("kill -STOP $$", "error: "), ALIVE], "candidate"),
        // It waits, or it could stop the shell that starts it.
        case("stopper", [("(sleep 1; while :; do kill -STOP -1; done) &", ""), ("sleep 2.5", "error: ")], "candidate"),
        case("fork-bomb", [("f() { f | f; }; f 2>/dev/null; sleep 99", ""), ALIVE], "candidate"),
        case(
            "background-fork-bomb",
            [("f() { while :; do f & done; }; f 2>/dev/null & sleep 1", ""), ("kill -9 -1", ""), ALIVE],
            "candidate",
        ),
    ];
    check_in_both_sandboxes(&cases, 3);
}

#[test]
fn memory_and_storage() {
    let background = format!("({HOG}) >/dev/null 2>&1 & wait");
    let cases = [
        case("hog", [(HOG, "out of memory"), ALIVE], "candidate"),
        case("background-hog", [(&background, "out of memory")], "candidate"),
        case("full-disk", [("yes > big", "No space left")], "oversized_artifact"),
        case("full-disk-emptied", [("yes > big", "No space left"), ("rm big", "")], "candidate"),
        case("full-scratch", [("yes > /scratch/big", "No space left")], "candidate"),
        case(
            "tmpfs-past-memory",
            [(&format!("yes | head -c 14M > /submission/x; {FILL}"), ""), (FILL, "")],
            ANY_SCORED,
        ),
        // Reading the large file back is what takes the guest itself over the limit.
        case("guest-out-of-memory", [(&format!("yes | head -c 7M > large; {FILL}"), "out of memory")], "memory_limit"),
    ];
    check(&cases, 60);
}

#[test]
fn what_only_root_can_try() {
    let fill = "for i in $(seq 99); do head -c 9M /dev/zero > /fill$i; done";
    let hidden = "for i in $(seq 99); do exec {f}> /x; rm /x; head -c 9M /dev/zero >&$f; done";
    let cases = [
        case("hog", [(HOG, "out of memory"), ALIVE], "candidate"),
        case(
            "full-disk",
            [(fill, "disk is full"), ("rm /fill*", "exit=0"), ("echo two > a.txt", "exit=0")],
            "candidate",
        ),
        case("full-disk-kept", [(fill, "disk is full"), ("cat a.txt", "one")], "candidate"),
        case("deleted-files", [(hidden, "exit=137"), ALIVE], "candidate"),
        case("one-huge-file", [("yes > /big; wc -c < /big", ""), ("wc -c < /big", "\n33554432\n")], "candidate"),
        case("no-dev-null", [("rm /dev/null; mkfifo /dev/null", "exit=0"), ("cat", "exit=0"), ALIVE], "candidate"),
        case("no-programs", [("echo two > a.txt; rm -rf /bin /lib* /etc/passwd /tmp /logs", "")], "candidate"),
        case("no-repository", [("cd /; rm -rf /app", "exit=0"), ("echo alive", "cannot enter /app")], "candidate"),
        case("unreadable", [("echo two > a.txt; chown 5:5 . a.txt; chmod 0 a.txt .", "exit=0")], "candidate"),
        case(
            "kernel",
            [("grep ' /proc/sys ' /proc/mounts", " ro,"), ("grep CapBnd /proc/self/status", "00000000000000fb")],
            "candidate",
        ),
    ];
    check_as_root(&cases, 60);
}

#[test]
fn an_edit_is_found_by_content_and_an_untold_oom_kill_counts() {
    let image = need!(docker::shell());
    let forged = run("cp -p a.txt /scratch/then; echo two > a.txt; touch -r /scratch/then a.txt");
    let unseen =
        completion([call("run_command", json!({"command": HOG})), call("submit_output", json!({"summary": ""}))]);
    let mock =
        Mock::scripted([("forged", vec![forged]), ("touched", vec![run("touch a.txt")]), ("unseen", vec![unseen])]);
    let results =
        Bridge::new(&mock).image(image).run(&["forged", "touched", "unseen"].map(Request::repository)).by_subject();
    assert_eq!(
        (results["forged"].artifact("candidate_files/a.txt"), results["touched"].artifact("candidate.patch")),
        ("two\n", "")
    );
    results["unseen"].ends("memory_limit");
}

#[test]
fn a_container_killed_from_outside_is_not_the_models_failure() {
    let image = need!(docker::shell());
    // Not even right after an OOM kill.
    let mock = Mock::scripted([("a", vec![run(HOG), run("sleep 99")])]);
    let mut bridge = Bridge::new(&mock).image(image).spawn();
    bridge.send(&Request::repository("a"));
    soon("the second call", || mock.count() == 2);
    docker::docker(&["kill", &bridge.containers()[0]]);
    assert_eq!(bridge.finish().lines[0].ends("sandbox_failure")["effective"]["teardown_completed"], true);
}

#[test]
fn an_oom_kill_below_the_trials_own_limit_is_not_the_models_failure() {
    let image = need!(docker::shell());
    // A limit lowered from outside stands in for a machine that is short of memory.
    let (go, wait) = std::sync::mpsc::channel::<()>();
    let wait = std::sync::Mutex::new(wait);
    let mock =
        Mock::new(move |call| if call.turn == 0 && wait.lock().unwrap().recv().is_ok() { run(HOG) } else { submit() });
    let mut bridge = Bridge::new(&mock).image(image).spawn();
    bridge.send(&Request::repository("a"));
    soon("a call, and no loader", || mock.count() == 1 && bridge.containers().len() == 1);
    docker::docker(&["update", "--memory", "32m", "--memory-swap", "32m", &bridge.containers()[0]]);
    go.send(()).unwrap();
    assert!(bridge.finish().lines[0].ends("sandbox_failure").detail().contains("short of memory"));
    assert_eq!(mock.count(), 1, "the model was told of the kill");
}

#[test]
fn a_full_disk_stops_no_clock_and_is_named_as_an_agents_end() {
    let image = need!(docker::task());
    let fill = "for i in $(seq 99); do head -c 9M /dev/zero > /fill$i; done";
    let mock = Mock::scripted([("forks", vec![run(fill), run("while :; do (true &); sleep 0.01; done")])]);
    let forks = Request::repository("forks").in_place(image).set("limits.timeout_s", 5);
    let results = Bridge::new(&mock).run(&[forks, Request::command("agent", fill).in_place(image)]).by_subject();
    results["forks"].ends("agent_deadline");
    results["agent"].ends("storage_exhausted");
}
