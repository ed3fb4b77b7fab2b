//! What the model still sees of a long conversation.

use super::{bound, messages_of};
use crate::support::*;

#[test]
fn a_bound_trial_drops_as_little_as_it_can_and_one_turns_replies_shrink() {
    let image = need!(docker::shell());
    let wide = completion((0..12).map(|_| call("run_command", json!({"command": "head -c 30000 /dev/zero"}))));
    let mut script = vec![run("seq 5000"); 4];
    script.extend([wide, run("true")]);
    let mock = Mock::scripted([("a", script)]);
    let line = Bridge::new(&mock).image(image).one(&bound(Request::repository("a"), image));
    assert_eq!(line.ends("candidate").tool_replies().len(), 17);

    let calls = mock.calls();
    let lengths: Vec<_> = calls.iter().map(|call| messages_of(call).len()).collect();
    assert_eq!(lengths[..6], [2, 4, 6, 6, 6, 15]);
    assert!(calls.iter().all(|call| call.body["messages"].to_string().len() <= 81_920));
    assert!(messages_of(&calls[5])[14]["content"].as_str().unwrap().contains("30000 bytes"));
}

#[test]
fn old_turns_are_dropped_in_bulk_and_the_model_is_told() {
    let image = need!(docker::shell());
    let mut script = vec![submit()];
    script.extend((0..60).map(|turn| run(&format!("echo turn {turn}; seq 700"))));
    let mock = Mock::scripted([("a", script)]);
    let request = Request::repository("a").set("agent.max_turns", 70).set("agent.follow_ups", json!(["Now read."]));
    let line = Bridge::new(&mock).image(image).one(&request);
    assert_eq!(line.ends("candidate").tool_replies().len(), 61);

    let calls = mock.calls();
    assert!(calls.iter().all(|call| call.body["messages"].to_string().len() <= 81_920));
    let new_prefixes = calls.windows(2).filter(|pair| !messages_of(&pair[1]).starts_with(messages_of(&pair[0])));
    assert_eq!(new_prefixes.count(), 4);

    let [_, task, follow_up, notice, kept @ ..] = messages_of(calls.last().unwrap()) else { panic!() };
    assert_eq!((&task["content"], &follow_up["content"]), (&json!("a"), &json!("Now read.")));
    let dropped = 61 - kept.len() / 2;
    assert!(notice["content"].as_str().unwrap().contains(&format!("first {dropped} turn")), "{notice}");
    assert!(kept[1]["content"].as_str().unwrap().contains(&format!("turn {}\n", dropped - 1)));
}

#[test]
fn a_context_that_is_smaller_than_the_window_is_no_failure() {
    let image = need!(docker::shell());
    let mock = Mock::new(|call| match call.turn {
        _ if call.body.to_string().len() > 100_000 => Reply::error("400 Bad Request", "The prompt is too long."),
        ..30 => run("seq 2000"),
        _ => submit(),
    });
    let options =
        json!({"kind": "repository", "max_turns": 40, "max_conversation_bytes": 1 << 20, "max_request_bytes": 2 << 20});
    let request = Request::new("a").set("agent", options);
    let live = Bridge::new(&mock).image(image).run([&request]);
    assert_eq!(live.lines[0].ends("candidate").tool_replies().len(), 29, "only one call is refused");

    let recording = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&recording, &live.stdout).unwrap();
    let replayed = Bridge::new(&mock).image(image).path("--replay", &recording).one(&request);
    assert_eq!(replayed.ends("candidate").json("result.json")["first_divergence"], Value::Null);
}

#[test]
fn reasoning_is_asked_for_recorded_and_sent_back() {
    let image = need!(docker::shell());
    let forms = [
        ("reasoning", json!("Hm.")),
        ("reasoning_content", json!("Hm.")),
        ("reasoning_details", json!([{"type": "reasoning.text", "text": "Hm.", "signature": "s"}])),
    ];
    let thinks = |(key, value): &(&str, Value)| run("true").with(&format!("choices.0.message.{key}"), value.clone());
    let mock = Mock::scripted([("a", forms.iter().map(thinks).collect()), ("b", vec![mock::answer("x")])]);
    let requests = [Request::repository("a"), Request::new("b")].map(|it| it.set("agent.reasoning_effort", "high"));
    let bridge = Bridge::new(&mock).image(image).route_option("extra_fields = ['reasoning_content']");
    let line = bridge.run(&requests).by_subject().remove("a").unwrap();

    assert!(mock.count() == 5 && mock.calls().iter().all(|call| call.body["reasoning"]["effort"] == "high"));
    let last_call = mock.calls_of("a").pop().unwrap();
    for (turn, (key, value)) in forms.iter().enumerate() {
        assert_eq!(messages_of(&last_call)[2 + 2 * turn][key], *value);
        assert_eq!(line.json("trajectory.json")["messages"][2 + 2 * turn][key], *value);
        assert_eq!(line.json("transcript.json")["steps"][2 + turn]["reasoning_content"], "Hm.");
    }
}
