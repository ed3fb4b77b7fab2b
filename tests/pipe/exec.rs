//! What needs a terminal, driven through tmux: `exec`, `capture` and the status line.

use std::process::Command;

use crate::support::*;

struct Tmux {
    directory: tempfile::TempDir,
}

impl Tmux {
    /// A shell in a fresh directory, where `bridge` is the binary on the mock's route.
    fn start(bridge: &Bridge, requests: &[Request]) -> Option<Self> {
        if Command::new("tmux").arg("-V").output().is_err() {
            return docker::skip("tmux is not installed");
        }
        let tmux = Self { directory: tempfile::tempdir().unwrap() };
        let program = bridge.command.get_program().to_str().unwrap();
        let profile =
            format!("PS1='host> '; export TEST_API_KEY={KEY}; bridge() {{ '{program}' --routes routes.toml \"$@\"; }}");
        let requests = requests.iter().map(|request| bridge.line(request)).collect();
        let routes = std::fs::read_to_string(bridge.routes_file()).unwrap();
        write_files(
            tmux.directory.path(),
            [("profile", profile), ("requests.jsonl", requests), ("routes.toml", routes)],
        );
        tmux.run(&["new-session", "-d", "-x", "150", "-y", "40", "bash --rcfile profile"]);
        tmux.wait_for("host>");
        Some(tmux)
    }

    fn run(&self, args: &[&str]) -> String {
        let output = Command::new("tmux")
            .args(["-S", "socket", "-f", "/dev/null"])
            .args(args)
            .current_dir(&self.directory)
            .output();
        String::from_utf8_lossy(&output.unwrap().stdout).into()
    }

    fn wait_for(&self, text: &str) {
        soon(text, || self.run(&["capture-pane", "-p", "-e", "-J"]).contains(text));
    }

    fn enter(&self, line: &str, expected: &str) {
        self.run(&["send-keys", "-l", line]);
        self.run(&["send-keys", "Enter"]);
        self.wait_for(expected);
    }
}

impl Drop for Tmux {
    fn drop(&mut self) {
        self.run(&["kill-server"]);
    }
}

#[test]
fn exec_has_colours_resize_and_ctrl_c_and_restores_the_terminal() {
    let image = need!(docker::shell());
    let tmux = need!(Tmux::start(&Bridge::offline(), &[Request::repository("a").set("agent.env.PS1", "box> ")]));
    tmux.enter(
        &format!("before=$(stty -g); bridge exec requests.jsonl --image {image} --output-dir out -- bash --norc"),
        "box>",
    );
    tmux.enter(r"printf '\e[32m%s\e[0m\n' green; echo two >> a.txt", "\u{1b}[32mgreen");
    tmux.run(&["resize-window", "-x", "131", "-y", "37"]);
    tmux.enter("until [ $(stty size | tr -d ' ') = 37131 ]; do sleep 0.1; done; stty size", "37 131");
    tmux.enter("echo $((6 * 7))nd; sleep 99", "42nd");
    tmux.run(&["send-keys", "C-c"]);
    tmux.wait_for("^C");
    tmux.enter("echo status=$?", "status=130");
    tmux.enter("exit 0", "pier-bridge: candidate");
    tmux.enter(r#"[ "$(stty -g)" = "$before" ] && echo restored=$?"#, "restored=0");

    let stored = read_tree(&tmux.directory.path().join("out/a-a-w0"));
    let recording =
        stored.iter().find(|(path, _)| path.starts_with("agent/exec/") && path.ends_with("/bash.txt")).unwrap().1;
    assert!(String::from_utf8_lossy(recording).contains("\u{1b}[32mgreen"));
    assert_eq!(stored["artifacts/candidate_files/a.txt"], b"one\ntwo\n");
}

#[test]
fn capture_picks_the_right_session_and_exec_leaves_a_served_result_alone() {
    need!(docker::engine());
    let claude = "#!/bin/sh\nmkdir -p $CLAUDE_CONFIG_DIR/projects/p; echo > $CLAUDE_CONFIG_DIR/projects/p/s.jsonl";
    let codex = "#!/bin/sh\nmkdir -p $CODEX_HOME/sessions/2027; echo > $CODEX_HOME/sessions/2027/rollout-1.jsonl";
    let image = docker::import("sessions", &[("bin/claude", claude), ("bin/codex", codex)], &[]);
    let (out, mock) = (tempfile::tempdir().unwrap(), Mock::always(submit()));
    let bridge = || Bridge::new(&mock).image(&image).path("--output-dir", &out);
    let served = bridge().run([&Request::repository("a")]).stdout;
    let (file, trial) = (out.path().join("request.json"), out.path().join("a-a-w0"));
    std::fs::write(
        &file,
        format!("{:#}", serde_json::from_str::<Value>(&bridge().line(&Request::repository("a"))).unwrap()),
    )
    .unwrap();

    let sessions = [&["claude"][..], &["codex"], &["bash", "-c", "claude"], &["bash"]].map(|argv| {
        let bridge = bridge();
        let routes = bridge.routes_file().to_owned();
        let finished = bridge.path("--routes", routes).path("exec", &file).args(["--"]).args(argv).feed("exit\n");
        finished.lines[0].ends("candidate").json("result.json")["session"].as_str().unwrap().to_owned()
    });
    let capture = |options: &[&str]| Bridge::offline().path("capture", &trial).args(options).feed("");
    let cases =
        [(&[][..], 3), (&["--agent", "codex"], 1), (&["--agent", "claude-code"], 2), (&["--session", &sessions[0]], 0)];
    for (options, index) in cases {
        assert!(capture(options).lines[0]["session_id"].as_str().unwrap().ends_with(&sessions[index]), "{options:?}");
    }
    let missing = capture(&["--agent", "hermes"]);
    assert!(missing.code == Some(1) && missing.stderr.contains(&sessions[1]));
    assert_eq!(std::fs::read_dir(trial.join("agent/exec")).unwrap().count(), 4);
    assert_eq!((bridge().run([&Request::repository("a")]).stdout, mock.count()), (served, 1));
}

#[test]
fn a_failing_command_is_not_blamed_on_the_image_and_only_work_is_printed() {
    let image = need!(docker::shell());
    let tmux = need!(Tmux::start(&Bridge::offline(), &[Request::repository("a")]));
    let exec = |script| format!("bridge exec requests.jsonl --image {image} -- sh -c '{script}'; echo ended=$?");
    tmux.enter(&exec("exit 3"), "ended=1");
    let screen = tmux.run(&["capture-pane", "-p", "-J"]);
    assert!(screen.contains("the program exited with status 3, and called no model"), "{screen}");
    assert!(!screen.contains("artifacts") && !screen.contains("container_start"), "{screen}");

    tmux.enter(&exec("echo two >> a.txt"), "ended=0");
    assert!(tmux.run(&["capture-pane", "-p", "-J", "-S", "-"]).contains("candidate.patch"));
}

#[test]
fn what_is_piped_into_exec_arrives_whole() {
    let image = need!(docker::shell());
    let bridge = Bridge::offline();
    let directory = tempfile::tempdir().unwrap();
    write_files(directory.path(), [("request", bridge.line(&Request::repository("a")))]);
    let routes = bridge.routes_file().to_owned();
    let bridge = bridge.image(image).path("--routes", routes).path("exec", directory.path().join("request"));
    // A terminal would cut the long line, and act on the control characters.
    let piped = format!("{}\n\u{3}\u{4}\u{13}\u{7f}\r\n{}", "x".repeat(10_000), "y".repeat(300_000));
    let finished = bridge.args(["--", "sh", "-c", "cat > piped"]).feed(piped.as_str());
    let arrived = finished.lines[0].ends("candidate").artifact("candidate_files/piped");
    assert!(arrived == piped, "{} of {} bytes", arrived.len(), piped.len());
}

#[test]
fn a_terminal_shows_progress_and_a_summary() {
    need!(docker::engine());
    let mock = Mock::new(|call| if call.subject == "stalled" { Reply::Stall } else { mock::answer("x") });
    let tmux = need!(Tmux::start(&Bridge::new(&mock), &["a", "b", "stalled"].map(Request::new)));
    tmux.enter("bridge < requests.jsonl > results.jsonl", "2/3 done, 1 running, 0 failed, $0.002 spent and $0.00");
    tmux.run(&["send-keys", "C-c"]);
    tmux.wait_for("3 done in");
    tmux.wait_for("reserved");
    tmux.wait_for("2 candidate");
    tmux.wait_for("1 infrastructure_failure (cancelled)");
}

#[test]
fn a_terminal_shows_the_rewards_so_far() {
    let image = need!(docker::shell());
    let graded = |subject, reward| {
        let script = format!("#!/bin/bash\necho {reward} > /logs/verifier/reward.txt");
        Request::repository(subject)
            .files(&Tree::new())
            .set("environment", json!({"image": image, "repository": "image", "workdir": "/bin"}))
            .set("verify", true)
            .set("verifier", json!({"files": {"test.sh": script}}))
    };
    let mock = Mock::new(|call| if call.subject == "stalled" { Reply::Stall } else { submit() });
    let requests = [graded("a", 1.0), graded("b", 0.5), graded("stalled", 0.0)];
    let tmux = need!(Tmux::start(&Bridge::new(&mock), &requests));
    tmux.enter("bridge < requests.jsonl > results.jsonl", "0 failed, mean reward 0.750 of 2 graded, $");
    tmux.run(&["send-keys", "C-c"]);
    tmux.wait_for("mean reward 0.750 of 2 graded, over all arms");
}
