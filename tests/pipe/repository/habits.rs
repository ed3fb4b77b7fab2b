//! A model's harmless habits cost it nothing, unless the request is bound.

use super::{bound, messages_of, says, tool};
use crate::support::*;

#[test]
fn sloppy_tool_calls_work_unless_the_request_is_bound() {
    let image = need!(docker::shell());
    let cases = [
        ("write_file", json!({"path": "/tmp/repro.py", "content": "x"}), "exit=0\n", "error: the path is outside"),
        ("write_file", json!({"path": "/scratch/a/b", "content": "x"}), "exit=0\n", "error: the path is outside"),
        ("read_file", json!({"path": "/scratch/a/b"}), "exit=0\nx", "error: the path is outside"),
        ("read_file", json!({"path": "dos", "start_line": "2", "end_line": "null"}), "exit=0\nb\r\n", "error: invalid"),
        (
            "replace_in_file",
            json!({"path": "dos", "old": "a\nb", "new": "1\n2\n3"}),
            "exit=0\n",
            "error: `old` occurs 0",
        ),
        ("read_file", json!({"path": "dos"}), "exit=0\n1\r\n2\r\n3\r\n", "exit=0\na\r\nb\r\n"),
    ];
    let turn = completion(cases.iter().map(|(name, arguments, ..)| call(name, arguments.clone())));
    let mock = Mock::scripted([("free", vec![turn.clone()]), ("bound", vec![turn])]);
    let request = |subject| Request::repository(subject).file("workspace/dos", "a\r\nb\r\n");
    let lines = Bridge::new(&mock).image(image).run(&[request("free"), bound(request("bound"), image)]).by_subject();

    assert_eq!(lines["free"].ends("candidate").tool_replies(), cases.each_ref().map(|case| case.2));
    let strict = lines["bound"].ends("candidate").tool_replies();
    assert!(cases.iter().enumerate().all(|(index, case)| strict[index].starts_with(case.3)), "{strict:?}");
}

#[test]
fn a_message_without_a_tool_call_is_answered_once_and_then_submits() {
    let image = need!(docker::shell());
    let script = vec![
        says("Let me look first."),
        run("echo two > a.txt"),
        says("I fixed it."),
        says("It is done."),
        run("rm a.txt"),
    ];
    let mock = Mock::scripted([("free", script.clone()), ("bound", script)]);
    let requests = [Request::repository("free"), bound(Request::repository("bound"), image)];
    let lines = Bridge::new(&mock).image(image).run(&requests).by_subject();

    assert_eq!(lines["bound"].ends("no_tool_call")["usage"]["requests"], 1);
    assert_eq!(lines["free"].ends("candidate").artifact("candidate_files/a.txt"), "two\n");
    assert_eq!(lines["free"].json("result.json")["summary"], "It is done.");
    let calls = mock.calls_of("free");
    let last_roles: Vec<_> = calls.iter().map(|call| messages_of(call).last().unwrap()["role"].clone()).collect();
    assert_eq!(last_roles, ["user", "user", "tool", "user"]);
    assert!(messages_of(&calls[1])[3]["content"].as_str().unwrap().contains("submit_output"));
}

#[test]
fn odd_tool_call_ids_are_mended_before_they_go_back() {
    let image = need!(docker::shell());
    let mut turn = completion((0..4).map(|number| call("run_command", json!({"command": format!("echo {number}")}))));
    for (index, id) in ["same", "same", "with space", ""].into_iter().enumerate() {
        turn = turn.with(&format!("choices.0.message.tool_calls.{index}.id"), id);
    }
    let mock = Mock::scripted([("a", vec![turn])]);
    Bridge::new(&mock).image(image).one(&Request::repository("a")).ends("candidate");

    let sent = &mock.calls()[1].body["messages"];
    for (index, id) in ["same", "call_0_1", "call_0_2", "call_0_3"].into_iter().enumerate() {
        assert_eq!(sent[2]["tool_calls"][index]["id"], id);
        assert_eq!(
            sent[3 + index],
            json!({"role": "tool", "tool_call_id": id, "content": format!("exit=0\n{index}\n")})
        );
    }
}

#[test]
fn submit_output_says_what_cannot_be_returned() {
    let image = need!(docker::shell());
    let litter = run("echo two > a.txt; seq 1500000 > dump; sleep 600 & echo $! > /scratch/job");
    let mend = tool("run_command", json!({"command": "rm dump; kill -0 $(cat /scratch/job)"}));
    let mock = Mock::scripted([
        ("mends", vec![litter.clone(), submit(), mend]),
        ("insists", vec![litter.clone()]),
        ("late", vec![litter]),
    ]);
    let late = Request::repository("late").set("agent.max_turns", 2);
    let requests = [Request::repository("mends"), Request::repository("insists"), late];
    let lines = Bridge::new(&mock).image(image).run(&requests).by_subject();

    let replies = lines["mends"].ends("candidate").tool_replies();
    assert!(replies[1].starts_with("error: not submitted") && replies[1].contains("dump"), "{replies:?}");
    assert_eq!(replies[2], "exit=0\n", "the model's job lives on");
    assert_eq!(lines["insists"].ends("oversized_artifact")["usage"]["requests"], 3);
    assert_eq!(lines["late"].ends("oversized_artifact")["usage"]["requests"], 2);
}

#[test]
fn a_full_disk_is_told_to_the_model() {
    let image = need!(docker::shell());
    let mock = Mock::scripted([("a", vec![run("cat /dev/zero > /scratch/full"), run("rm /scratch/full")])]);
    let line = Bridge::new(&mock).image(image).one(&Request::repository("a"));
    let replies = line.ends("candidate").tool_replies();
    assert!(replies[0].starts_with("exit=1\n[the disk is full") && replies[1] == "exit=0\n", "{replies:?}");
}
