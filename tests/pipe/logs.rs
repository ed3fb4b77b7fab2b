//! What is kept of an installed agent's terminal and log files.

use crate::support::*;

const WRITE_LOGS: &str = r"[ -t 0 -a -t 1 ] && printf '\e[31mred\e[0m\n'; mkdir -p $CLAUDE_CONFIG_DIR; echo kept > $CLAUDE_CONFIG_DIR/s.jsonl; ";

#[test]
fn logs_survive_every_ending() {
    let image = need!(docker::shell());
    let hog = "head -c 400M /dev/zero | tail";
    let fill = "for d in /tmp /scratch /submission /dev/shm; do yes > $d/x; done; for i in 1 2 3 4; do yes >> /logs/agent/x; done";
    let cases = [
        ("prompt", "read x || exit 0".to_owned(), "candidate"),
        ("exit", "exit 137".into(), "container_start"),
        ("deadline", "sleep 99".into(), "agent_deadline"),
        ("oom-then-fine", format!("{hog}; true"), "candidate"),
        ("oom-then-failed", hog.into(), "memory_limit"),
        ("oom-of-the-sandbox", fill.into(), "memory_limit"),
    ];
    let requests = cases.each_ref().map(|(name, script, _)| {
        Request::command(name, &format!("{WRITE_LOGS}{script}"))
            .set("limits.timeout_s", if *name == "deadline" { 3 } else { 60 })
    });
    let mut bridge = Bridge::offline().image(image).spawn();
    bridge.send(&Request::command("cancel", &format!("{WRITE_LOGS}sleep 99")));
    soon("the agent runs", || {
        bridge.containers().iter().any(|id| {
            docker::try_docker(&["top", id], &[]).is_some_and(|top| top.ends_with("sleep 99") && !top.contains("bash"))
        })
    });
    bridge.cancel("cancel");
    requests.iter().for_each(|request| bridge.send(request));
    let results = bridge.finish().by_subject();
    for (name, ending) in cases.iter().map(|case| (case.0, case.2)).chain([("cancel", "cancelled")]) {
        let line = results[name].ends(ending);
        assert!(
            line.log("bash.txt").contains("\u{1b}[31mred\u{1b}[0m\r\n") && line.log("sessions/s.jsonl") == "kept\n",
            "{name}"
        );
    }
    assert!(results["exit"].log("session.json").contains(r#""exit_status":137"#));
}

#[test]
fn a_flood_is_cut_visibly_and_a_symlink_leads_nowhere() {
    let image = need!(docker::shell());
    let out = tempfile::tempdir().unwrap();
    let script = "cd $CODEX_HOME; ln -s /etc/hosts link; ln -s / root; mkfifo fifo; printf '\\377' > raw; echo > $'bad\\nname'; \
        truncate -s 1T sparse; yes | head -c 9M > long; echo first > rewritten; sleep 0.3; echo second, longer > rewritten; \
        echo start; yes 😀😀😀😀😀😀😀😀😀😀 | head -n 250000; echo end";
    let crowd = "mkdir -p $CODEX_HOME/many; cd $CODEX_HOME/many; touch $(seq 5000); echo kept > ../own";
    let late_crowd =
        "cd $CODEX_HOME; mkdir a many b; echo kept >a/own; cp a/own b; sleep 1; cd many; touch $(seq 5000)";
    let flood = Request::command("flood", script).set("limits.memory_mb", 256);
    let requests = [flood, Request::command("crowd", crowd), Request::command("late-crowd", late_crowd)];
    let results = Bridge::offline().image(image).path("--output-dir", &out).run(&requests).by_subject();
    let (flood, crowd) = (results["flood"].ends("candidate"), results["crowd"].ends("candidate"));
    assert!(
        ["bash.txt", "long", "sparse"]
            .iter()
            .all(|name| flood.log(name).contains("[pier-bridge cut") && flood.log(name).len() <= 8_000_000)
    );
    assert!(flood.log("bash.txt").starts_with("start") && flood.log("bash.txt").ends_with("end\r\n"));
    assert_eq!((flood.log("raw.base64"), flood.log("rewritten")), ("/w==", "second, longer\n"));
    assert!(crowd.log("own") == "kept\n" && crowd["artifacts"].as_object().unwrap().len() == 1024);
    assert!(
        crowd.json("result.json")["files_omitted"].as_u64() > Some(0)
            && crowd.log("session.json").contains(r#""logs_complete":false"#)
    );

    assert_eq!(["a/own", "b/own"].map(|name| results["late-crowd"].log(name)), ["kept\n"; 2]);

    let session = out.path().join("flood-a-w0/agent/exec").join(flood.json("result.json")["session"].as_str().unwrap());
    let mut names: Vec<_> = std::fs::read_dir(session).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    names.retain(|name| !name.to_string_lossy().starts_with("config"));
    names.sort();
    assert_eq!(names, ["bash.txt", "long", "raw", "rewritten", "session.json", "sparse"]);
}

/// These two programs are stand-ins: they only write where the real ones do.
#[test]
fn post_run_steps_collect_gemini_and_hermes_sessions() {
    need!(docker::engine());
    let gemini = "#!/bin/sh\ncd; mkdir -p .gemini/tmp/p/chats; cd .gemini/tmp/p/chats; echo new > session-1.jsonl; echo old > session-2.json; \
        touch -d @1 session-2.json; echo other > z.json; exit 1";
    let hermes = "#!/bin/sh\nif [ \"$1 $2\" = 'sessions export' ]; then cp ~/.hermes/db $3; else mkdir -p ~/.hermes; echo exported > ~/.hermes/db; sleep 99; fi";
    let image = docker::import("stand-ins", &[("bin/gemini", gemini), ("bin/hermes", hermes)], &[]);
    let request = |name: &str| {
        Request::command(name, "").set("agent.argv", json!([format!("/bin/{name}")])).set("limits.timeout_s", 3)
    };
    let results = Bridge::offline().image(&image).run(&["gemini", "hermes"].map(request)).by_subject();
    assert_eq!(results["gemini"].ends("container_start").log("gemini-cli.trajectory.json"), "new\n");
    assert_eq!(results["gemini"].log("gemini-cli.txt"), "");
    assert_eq!(results["hermes"].ends("agent_deadline").log("hermes-session.jsonl"), "exported\n");
}

#[test]
fn the_requests_env_wins_over_the_profiles() {
    let image = need!(docker::shell());
    let line = Bridge::offline()
        .image(image)
        .one(&Request::command("a", "echo $CODEX_HOME").set("agent.env.CODEX_HOME", "/scratch/x"));
    assert_eq!(line.log("bash.txt"), "/scratch/x\r\n");
}
