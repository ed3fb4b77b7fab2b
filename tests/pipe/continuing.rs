//! Interrupted trials go on from their journal.

use std::path::Path;

use rustix::process::Signal;

use crate::support::*;

/// Sends the request, and signals the bridge once the mock has had `calls` calls.
fn interrupt(bridge: Bridge, request: &Request, mock: &Mock, calls: usize, signal: Signal) {
    let mut live = bridge.spawn();
    live.send(request);
    soon("the call to interrupt", || mock.count() == calls);
    live.signal(signal);
    live.wait();
}

/// Whether the result says that it was continued, and whether that it was restarted.
fn marks(line: &Line) -> [bool; 2] {
    ["continued", "restarted"].map(|mark| line.json("result.json")[mark].as_bool().unwrap())
}

/// Makes the trial's directory what it was when the bridge died after its agent, and before its result.
fn forget_result(trial: &Path, attempt: u32) {
    for name in ["trial-result.json", "result.json", &format!("attempts/{attempt}/trial-result.json")] {
        std::fs::remove_file(trial.join(name)).unwrap();
    }
}

#[test]
fn a_killed_trial_goes_on_from_its_turn_and_pays_for_no_answer_twice() {
    let image = need!(docker::shell());
    let out = tempfile::tempdir().unwrap();
    let mock = Mock::new(|call| {
        let messages = call.body["messages"].as_array().unwrap();
        match messages.iter().filter(|message| message["role"] == "assistant").count() {
            _ if [25, 33].contains(&call.turn) => Reply::Stall,
            39 => submit(),
            turn => run(&format!("echo {turn} >> a.txt; echo $RANDOM $RANDOM")),
        }
    });
    let bridge = || Bridge::new(&mock).image(image).path("--output-dir", &out);
    let request = Request::repository("a").set("agent.max_turns", 40);
    interrupt(bridge(), &request, &mock, 26, Signal::KILL);
    interrupt(bridge(), &request, &mock, 34, Signal::KILL);
    let line = bridge().one(&request);

    let turns: String = (0..39).map(|turn| format!("{turn}\n")).collect();
    assert_eq!(line.ends("candidate").artifact("candidate_files/a.txt"), format!("one\n{turns}"));
    let calls = mock.calls();
    assert_eq!(calls.len(), 42, "only the two calls that were cut off are sent again");
    assert!(calls[25].body == calls[26].body && calls[33].body == calls[34].body);
    assert_eq!((&line["usage"]["requests"], &line["usage"]["cost_usd"]), (&json!(40), &json!(0.04)));
    assert_eq!(marks(&line), [true, false]);
    assert_eq!(line.json("result.json")["rebuild_divergences"], 0);
}

#[test]
fn every_kind_of_turn_is_gone_through_again_to_the_same_request() {
    let image = need!(docker::shell());
    let out = tempfile::tempdir().unwrap();
    let mixed = completion([
        call("write_file", json!({"path": "/scratch/kept", "content": "kept"})),
        call("replace_in_file", json!({"path": "a.txt", "old": "absent", "new": ""})),
        call("nonsense", json!({})),
        call("submit_output", json!({"summary": "first"})),
    ]);
    let mut script = vec![completion([]).with("choices.0.message.content", "Hm."), mixed];
    script.extend(vec![run("seq 20000"); 4]);
    script.extend([run("echo $RANDOM"), Reply::Stall, run("cp /scratch/kept a.txt")]);
    let mock = Mock::scripted([("a", script)]);
    let bridge = || Bridge::new(&mock).image(image).path("--output-dir", &out);
    let request = Request::repository("a").set("agent.follow_ups", json!(["Go on."]));
    interrupt(bridge(), &request, &mock, 8, Signal::TERM);
    let line = bridge().one(&request);

    assert_eq!(line.ends("candidate").artifact("candidate_files/a.txt"), "kept");
    assert_eq!(mock.calls()[7].body, mock.calls()[8].body);
    let tools = &line.json("trajectory.json")["turns"][1]["tool_calls"];
    assert_eq!((&tools[0]["truncated"], &tools[4]["truncated"]), (&json!(true), &json!(false)));
    assert_eq!(line.json("result.json")["submissions"], json!([{"summary": "first"}, {"summary": "done"}]));
}

#[test]
fn a_rebuild_that_goes_another_way_is_counted() {
    let image = need!(docker::shell());
    let out = tempfile::tempdir().unwrap();
    let mock = Mock::scripted([("a", vec![run("exit 3"), Reply::Stall])]);
    let bridge = || Bridge::new(&mock).image(image).path("--output-dir", &out);
    interrupt(bridge(), &Request::repository("a"), &mock, 2, Signal::KILL);
    let journal = out.path().join("a-a-w0/attempts/1/turns.jsonl");
    let edited = std::fs::read_to_string(&journal).unwrap().replace("exit=3", "exit=4");
    std::fs::write(journal, edited + r#"{"response":{"torn"#).unwrap();

    let line = bridge().one(&Request::repository("a"));
    assert_eq!(line.ends("candidate").tool_replies(), ["exit=4\n"]);
    assert_eq!(line.json("result.json")["rebuild_divergences"], 1);
}

#[test]
fn time_that_was_used_stays_used_and_the_rebuild_is_free() {
    let image = need!(docker::shell());
    // Twice the first sleep is too long, and so are the two sleeps of `slow`.
    for (subject, last_command, ending) in [("quick", "true", "candidate"), ("slow", "sleep 7", "agent_deadline")] {
        let out = tempfile::tempdir().unwrap();
        let mock = Mock::scripted([(subject, vec![run("sleep 7"), Reply::Stall, run(last_command)])]);
        let bridge = || Bridge::new(&mock).image(image).path("--output-dir", &out);
        let request = Request::repository(subject).set("limits.timeout_s", 11);
        interrupt(bridge(), &request, &mock, 2, Signal::KILL);
        bridge().one(&request).ends(ending);
    }
}

#[test]
fn a_changed_request_and_a_bound_trial_start_again_and_say_so() {
    let image = need!(docker::shell());
    let id = docker::docker(&["image", "inspect", "--format", "{{.Id}}", image]);
    let plain = Request::repository("a");
    let bound = plain.clone().bound(id.trim());
    for (first, second) in [(plain.clone(), plain.file("workspace/b.txt", "new")), (bound.clone(), bound)] {
        let out = tempfile::tempdir().unwrap();
        let mock = Mock::scripted([("a", vec![run("rm a.txt"), Reply::Stall])]);
        let bridge = || Bridge::new(&mock).image(image).path("--output-dir", &out);
        interrupt(bridge(), &first, &mock, 2, Signal::KILL);
        let line = bridge().one(&second);
        assert_eq!((line.ends("candidate").artifact("candidate.patch"), marks(&line)), ("", [false, true]));
    }
}

#[test]
fn a_trial_that_timed_out_is_repeated_without_a_call_or_a_second_chance() {
    let image = need!(docker::shell());
    let cases = [("in_a_command", run("sleep 600")), ("in_a_call", submit().after_ms(9000))];
    let out = tempfile::tempdir().unwrap();
    let mock = Mock::scripted(cases.clone().map(|(subject, last)| (subject, vec![run("echo two > a.txt"), last])));
    let requests = cases.map(|(subject, _)| Request::repository(subject).set("limits.timeout_s", 5));
    let bridge = || Bridge::new(&mock).image(image).args(["--keep-order"]).path("--output-dir", &out);
    let first = bridge().run(&requests);
    for line in &first.lines {
        forget_result(&out.path().join(format!("{}-a-w0", line.subject())), 1);
    }
    let second = bridge().run(&requests);

    assert_eq!((second.endings(), mock.count()), (vec!["agent_deadline"; 2], 4));
    for (first, second) in first.lines.iter().zip(&second.lines) {
        assert_eq!(first.artifact("stopped/candidate.patch"), second.artifact("stopped/candidate.patch"));
        assert_eq!((&first["usage"], marks(second)), (&second["usage"], [true, false]));
    }
}

/// Asks twice, each time with something random, and keeps the ids of the answers.
const INSTALLED_AGENT: &str = r#"address=${OPENAI_BASE_URL#http://}; address=${address%/v1}
for turn in 1 2; do
    body='{"messages":[{"role":"user","content":"a\n'$RANDOM'"}]}'
    exec 3<>/dev/tcp/${address/://}
    printf 'POST /v1/chat/completions HTTP/1.1\r\nHost: relay\r\nContent-Length: %d\r\n\r\n%s' ${#body} "$body" >&3
    grep -o 'answer-[0-9]*' <&3 >> a.txt
done"#;

#[test]
fn a_command_trial_restarts_unless_its_agent_had_ended() {
    let image = need!(docker::shell());
    let out = tempfile::tempdir().unwrap();
    let mock = Mock::new(|call| match call.turn {
        1 => Reply::Stall,
        turn => completion([]).with("choices.0.message.content", format!("answer-{turn}")),
    });
    let bridge = || Bridge::new(&mock).image(image).path("--output-dir", &out);
    let request = Request::command("a", INSTALLED_AGENT);
    interrupt(bridge(), &request, &mock, 2, Signal::KILL);
    let restarted = bridge().one(&request);
    assert_eq!(restarted.ends("candidate").artifact("candidate_files/a.txt"), "one\nanswer-2\nanswer-3\n");
    assert_eq!(marks(&restarted), [false, true]);

    forget_result(&out.path().join("a-a-w0"), 2);
    let repeated = bridge().one(&request);
    assert_eq!((&repeated["outcome"], &repeated["usage"]), (&restarted["outcome"], &restarted["usage"]));
    assert_eq!((marks(&repeated), mock.count()), ([true, false], 4));
}

#[test]
fn a_verdict_that_the_user_removes_is_drawn_anew() {
    need!(docker::engine());
    let out = tempfile::tempdir().unwrap();
    let mock = Mock::new(|call| mock::answer(&format!("answer {}", call.turn)));
    let bridge = || Bridge::new(&mock).path("--output-dir", &out);
    bridge().one(&Request::new("a")).ends("candidate");
    std::fs::remove_file(out.path().join("a-a-w0/trial-result.json")).unwrap();
    let line = bridge().one(&Request::new("a"));
    assert_eq!((line.artifact("output"), marks(&line)), ("answer 1", [false, false]));
}

#[cfg(target_arch = "x86_64")]
mod first_release {
    use super::*;

    /// A copy of `fixtures/formats/1`, whose `limited` trial had made one edit when a 429 ended it.
    fn stored() -> tempfile::TempDir {
        let files = read_tree(concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/formats/1").as_ref());
        docker::try_docker(&["load"], &files["repository/image.tar"]).unwrap();
        let copy = tempfile::tempdir().unwrap();
        write_files(copy.path(), &files);
        copy
    }

    /// Sends the subject's stored line, with the mock as its route if there is one.
    fn resume(root: &Path, subject: &str, mock: Option<&Mock>) -> Line {
        let read = |name| {
            let text = std::fs::read_to_string(root.join(name)).unwrap();
            mock.map_or(text.clone(), |mock| text.replace("http://127.0.0.1:18080/v1", &mock.endpoint))
        };
        write_files(root, [("own.toml", read("routes.toml"))]);
        let requests = read("repository/requests.jsonl");
        let request = requests.lines().find(|line| line.contains(&format!("{subject}:a:w0"))).unwrap();
        // Without a mock, nothing may be sent.
        let cap = if mock.is_some() { "1" } else { "0.000001" };
        let bridge = Bridge::offline().path("--routes", root.join("own.toml")).args(["--max-cost", cap]);
        let bridge = bridge.env("OPENROUTER_API_KEY", KEY).image("pier-test-format:1");
        bridge.path("--output-dir", root.join("repository/out")).feed(request).lines.remove(0)
    }

    #[test]
    fn a_trial_that_failed_goes_on_and_a_lost_fingerprint_is_derived() {
        need!(docker::engine());
        let copy = stored();
        let line = resume(copy.path(), "limited", None);
        assert!(line.ends("run_budget").artifact("stopped/candidate.patch").contains("b.txt"));
        assert_eq!(marks(&line), [true, false]);

        for subject in ["edit", "bound", "talk", "command"] {
            let cell = copy.path().join(format!("repository/out/{subject}-a-w0/cell.json"));
            let before = std::fs::read(&cell).unwrap();
            std::fs::remove_file(&cell).unwrap();
            assert!(resume(copy.path(), subject, None)["outcome"]["kind"].as_str().unwrap().starts_with("candidate"));
            assert_eq!(std::fs::read(&cell).unwrap(), before, "{subject}");
        }
    }

    #[test]
    fn a_trial_that_was_killed_goes_on_with_its_own_prompt() {
        need!(docker::engine());
        let copy = stored();
        let trial = copy.path().join("repository/out/limited-a-w0");
        for name in ["trial-result.json", "cell.json", "attempts/1/trial-result.json"] {
            std::fs::remove_file(trial.join(name)).unwrap();
        }
        let mock = Mock::always(submit().with("model", "m").with("provider", "P"));
        let line = resume(copy.path(), "limited", Some(&mock));
        assert_eq!(line.ends("candidate").artifact("candidate_files/b.txt"), "new\n");
        assert_eq!((marks(&line), mock.count()), ([true, false], 1));
        assert!(mock.calls()[0].body["messages"][0]["content"].as_str().unwrap().contains("no new binary file"));
    }
}
