//! A provider's trouble, whose failure it is, own keys, and the money.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use crate::support::mock::{COST, Call, answer, thinking_message};
use crate::support::*;

const NOT_NOW: &str = "429 Too Many Requests\r\nRetry-After: 0";

fn read() -> Reply {
    completion([call("read_file", json!({"path": "a.txt", "start_line": null, "end_line": null}))])
}

fn attempts(line: &Line) -> Vec<Value> {
    line.json("trajectory.json")["responses"].as_array().unwrap().clone()
}

fn own_key(kind: &str) -> String {
    format!("kind = '{kind}'\napi_key_env = 'TEST_API_KEY'\nmax_prompt_price = 2\nmax_completion_price = 10")
}

fn replay(bridge: Bridge, recording: &str, requests: &[Request]) -> Vec<Line> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, recording).unwrap();
    bridge.args(["--keep-order"]).path("--replay", &file).run(requests).lines
}

fn outcomes(lines: &[Line]) -> Vec<&Value> {
    lines.iter().map(|line| &line["outcome"]).collect()
}

#[test]
fn what_gave_nothing_is_sent_again_and_every_attempt_is_recorded() {
    let image = need!(docker::shell());
    let no_tokens = json!({"prompt_tokens": 0, "completion_tokens": 0, "cost": 0});
    let in_flight = json!({"error": {"code": 402, "metadata": {"reason": "in_flight_budget_exhausted"}}});
    let cases = [
        (Reply::error(NOT_NOW, "slow down"), Some(COST)),
        (Reply::error("502 Bad Gateway", "upstream"), Some(COST)),
        (Reply::Raw("402 Payment Required", in_flight.to_string().into()), Some(COST)),
        (json!({"error": {"code": 429}}).into(), Some(COST)),
        (completion([]).with("choices.0.finish_reason", Value::Null).with("usage", no_tokens), Some(COST)),
        (submit().with("choices.0.finish_reason", "error"), Some(2.0 * COST)),
        (submit().with("choices", Value::Null), Some(2.0 * COST)),
        (Reply::Raw("200 OK", b" \n".into()), None),
        (Reply::Raw("504 Gateway Timeout", b"<html>".into()), None),
        (Reply::Cut, None),
        (Reply::Hangup, None),
    ];
    let mock = Mock::scripted(cases.iter().enumerate().map(|(index, case)| (index, vec![case.0.clone()])));
    let requests: Vec<_> =
        (0..cases.len()).map(|index| Request::repository(&index.to_string()).set("agent.max_turns", 1)).collect();
    let live = Bridge::new(&mock).image(image).args(["--keep-order"]).run(&requests);
    for (line, (_, cost)) in live.lines.iter().zip(&cases) {
        assert_eq!(
            (&line.ends("candidate")["usage"]["cost_usd"], &line["usage"]["requests"]),
            (&json!(cost), &json!(2))
        );
        let [failed, answered] = &attempts(line)[..] else { panic!("not two attempts") };
        assert_eq!((&failed["resent"], &failed["turn"], &answered["turn"]), (&json!(true), &json!(1), &json!(1)));
        assert_eq!(failed["request_digest"], answered["request_digest"]);
        assert_eq!(failed["reserved_usd"].is_string(), cost.is_none());
    }
    let replayed = replay(Bridge::new(&mock).image(image), &live.stdout, &requests);
    assert_eq!((outcomes(&replayed), mock.count()), (outcomes(&live.lines), 2 * cases.len()));
}

#[test]
fn a_bound_trial_and_a_completion_keep_one_attempt() {
    let image = need!(docker::shell());
    let mock = Mock::always(Reply::error(NOT_NOW, "slow down"));
    let image_id = docker::docker(&["image", "inspect", "--format", "{{.Id}}", image]);
    let requests = [Request::new("completion"), Request::repository("bound").bound(image_id.trim())];
    let finished = Bridge::new(&mock).image(image).run(&requests);
    assert_eq!((finished.endings(), mock.count()), (vec!["provider_error"; 2], 2));
}

#[test]
fn failing_calls_change_no_score() {
    let image = need!(docker::shell());
    let random = Mutex::new(fastrand::Rng::with_seed(12));
    // The long trials succeed, so dropping whichever trial meets an error would lower the score.
    let mock = Mock::new(move |call| {
        let is_long = call.subject.starts_with("long");
        match (random.lock().unwrap().u32(..200), call.replies()) {
            (0..3, _) => Reply::error(NOT_NOW, "slow down"),
            (3..6, _) => Reply::error("502 Bad Gateway", "upstream"),
            (_, 10) if !is_long => completion([]).with("choices.0.finish_reason", "length"),
            (_, 60) => submit(),
            _ => read(),
        }
    });
    let request = |name| Request::repository(name).set("agent.max_turns", 61);
    let names: Vec<_> = (0..15).flat_map(|index| [format!("long{index}"), format!("short{index}")]).collect();
    let requests: Vec<_> = names.iter().map(|name| request(name)).collect();
    let finished = Bridge::new(&mock).image(image).args(["--keep-order"]).run(&requests);
    assert_eq!(finished.endings(), ["candidate", "output_token_limit"].repeat(15));
    assert!(mock.count() > 15 * (61 + 11) + 10);
}

#[test]
fn failed_attempts_and_pauses_are_not_the_trials_time() {
    let image = need!(docker::shell());
    let slow = Reply::error("502 Bad Gateway", "upstream").after_ms(2000);
    let later = Reply::error("429 Too Many Requests\r\nRetry-After: 5", "slow down");
    let mock = Mock::scripted([("slow", vec![slow; 3]), ("later", vec![later])]);
    let started = std::time::Instant::now();
    let mut bridge = Bridge::new(&mock).image(image).spawn();
    for name in ["later", "slow"] {
        bridge.send(&Request::repository(name).set("limits.timeout_s", 4.5));
    }
    soon("the call after the pause", || mock.calls_of("later").len() == 2);
    assert!(started.elapsed().as_secs() >= 5);
    assert_eq!(bridge.finish().endings(), ["candidate"; 2]);
}

#[test]
fn a_deadline_that_a_failing_call_used_up_is_not_scored_when_the_trial_goes_on() {
    let image = need!(docker::shell());
    let stalled = Reply::error("504 Gateway Timeout", "stalled").after_ms(6000);
    let mock = Mock::scripted([("a", vec![run("echo two >> a.txt"), stalled])]);
    let directory = tempfile::tempdir().unwrap();
    let request = Request::repository("a").set("limits.timeout_s", 4);
    let attempt = || Bridge::new(&mock).image(image).path("--output-dir", directory.path()).one(&request);
    attempt().ends("provider_error");
    assert!(attempt().ends("candidate").artifact("candidate.patch").contains("+two"));
    assert_eq!(mock.count(), 3);
}

#[test]
fn an_outage_spends_nothing_of_the_cap() {
    let image = need!(docker::shell());
    let mock = Mock::scripted([("a", vec![Reply::error("503 Service Unavailable\r\nRetry-After: 0", "down"); 8])]);
    let line = Bridge::new(&mock).image(image).args(["--max-cost", "0.1"]).one(&Request::repository("a"));
    assert_eq!((&line.ends("candidate")["usage"]["cost_usd"], &line["usage"]["requests"]), (&json!(COST), &json!(9)));
}

#[test]
fn a_lasting_outage_a_bad_key_no_credit_or_a_plugin_closes_the_route() {
    let image = need!(docker::shell());
    let pipeline = json!({"pipeline": [{"type": "response_healing", "name": "response-healing"}]});
    let cases = [
        (Reply::error("503 Service Unavailable", "down"), "provider_error", "outage"),
        (Reply::error("401 Unauthorized", &format!("bad key {KEY}")), "provider_error", "API key"),
        (Reply::error("402 Payment Required", "credit"), "provider_error", "out of credit"),
        (submit().with("openrouter_metadata", pipeline), "provider_plugin", "response-healing"),
    ];
    for (reply, ending, cause) in cases {
        let mock = Mock::always(reply);
        let mut bridge = Bridge::new(&mock).route_option("resend_for_s = 1").image(image).spawn();
        bridge.send(&Request::repository("first"));
        bridge.next().ends(ending);
        assert_eq!(mock.count() > 1, cause == "outage");
        bridge.send(&Request::repository("queued"));
        assert!(bridge.next().ends("route_closed").detail().contains(cause));
        assert_eq!((bridge.finish().code, mock.calls_of("queued").len()), (Some(1), 0));
    }
}

#[test]
fn a_trial_whose_money_went_on_lost_calls_is_not_scored() {
    let image = need!(docker::shell());
    let mock = Mock::always(Reply::Cut);
    let line = Bridge::new(&mock).image(image).one(&Request::repository("a").set("agent.max_cost_usd", 0.06));
    assert_eq!((line.ending(), mock.count()), ("trial_budget", 2));
}

#[test]
fn the_model_is_scored_for_what_it_did_and_for_nothing_else() {
    let image = need!(docker::shell());
    let overflow = || Reply::error("400 Bad Request", "Input tokens exceed the configured limit");
    let filter = || Reply::typed_error("403 Forbidden", "content_policy_violation");
    let arguments = "choices.0.message.tool_calls.0.function.arguments";
    let cut = read().with(arguments, r#"{"path": "a"#).with("usage.completion_tokens", 8192);
    let large = completion([call("write_file", json!({"path": "b", "content": "x".repeat(138_000)}))]);
    let cases = [
        ("first_overflow", vec![overflow()], "provider_error"),
        ("first_filter", vec![filter()], "provider_error"),
        ("overflow", [vec![read()], vec![overflow(); 9]].concat(), "conversation_limit"),
        ("filter", vec![read(), filter()], "content_filter"),
        ("refusal", vec![read(), Reply::typed_error("400 Bad Request", "refusal")], "content_filter"),
        (
            "filtered_reply",
            vec![read(), completion([]).with("choices.0.finish_reason", "content_filter")],
            "content_filter",
        ),
        ("large", vec![large], "output_size_limit"),
        ("cut", vec![cut], "output_token_limit"),
        ("whole_at_the_cap", vec![read().with("usage.completion_tokens", 8192)], "candidate"),
    ];
    let mock = Mock::scripted(cases.iter().map(|(name, script, _)| (name, script.clone())));
    let requests: Vec<_> = cases.iter().map(|(name, ..)| Request::repository(name)).collect();
    let live = Bridge::new(&mock).image(image).args(["--keep-order"]).run(&requests);
    assert_eq!(live.endings(), cases.map(|(.., ending)| ending));
    assert!(live.lines.iter().all(|line| line["usage"]["cost_usd"].is_number()));
    assert_eq!(outcomes(&replay(Bridge::new(&mock).image(image), &live.stdout, &requests)), outcomes(&live.lines));
}

#[test]
fn arguments_that_no_parser_accepts_are_the_models_bad_call() {
    let image = need!(docker::shell());
    let cases = [
        ("deep", format!(r#"{{"command": {}{}}}"#, "[".repeat(130), "]".repeat(130)).into_bytes()),
        ("huge", format!(r#"{{"command": {}}}"#, "9".repeat(401)).into_bytes()),
        ("bytes", b"\"{\\\"command\\\": \\\"echo \xff > a.txt\\\"}\"".to_vec()),
    ];
    let marked = || run("").with("choices.0.message.tool_calls.0.function.arguments", "MARK");
    let mock = Mock::scripted(cases.iter().map(|(name, bytes)| (name, vec![marked().spliced(bytes)])));
    let finished = Bridge::new(&mock).image(image).run(&cases.map(|(name, _)| Request::repository(name)));
    assert_eq!(finished.endings(), ["candidate"; 3]);
    for line in &finished.lines {
        assert!(line.tool_replies()[0].starts_with("error: "), "{:?}", line.tool_replies());
        assert_eq!((&line["usage"]["cost_usd"], line.artifact("candidate.patch")), (&json!(2.0 * COST), ""));
    }
}

#[test]
fn a_first_call_that_cannot_be_sent_is_rejected_by_check_and_by_a_run() {
    let mock = Mock::always(submit());
    let priced = own_key("openai");
    let cases = [
        (
            priced.clone(),
            Request::repository("a").set("agent.max_cost_usd", 0.01),
            "unsupported_limits",
            "max_cost_usd",
        ),
        (
            "kind = 'openai'\napi_key_env = 'TEST_API_KEY'".into(),
            Request::new("a"),
            "unknown_route",
            "max_prompt_price",
        ),
        (
            format!("{priced}\nunsupported_parameters = ['temperature']"),
            Request::repository("a").set("agent.temperature", 0),
            "invalid_request",
            "temperature",
        ),
    ];
    for (route, request, cause, remedy) in cases {
        for command in [&["check"][..], &[]] {
            let line = Bridge::new(&mock).only_route_options(&route).args(command).one(&request);
            assert!(line.ends(cause).detail().contains(remedy), "{}", line.detail());
        }
    }
    assert_eq!(mock.count(), 0);
}

#[test]
fn an_own_keys_first_model_name_is_pinned_for_the_run() {
    need!(docker::engine());
    let mock = Mock::new(|call| answer("x").with("model", if call.subject == "swapped" { "other" } else { "dated" }));
    let requests = ["first", "same", "swapped", "later"].map(Request::new);
    let bridge = || Bridge::new(&mock).only_route_options(&own_key("openai"));
    let mut live = bridge().spawn();
    let mut lines = Vec::new();
    for (request, ending) in requests.iter().zip(["candidate", "candidate", "provider_identity", "route_closed"]) {
        live.send(request);
        lines.push(live.next().ends(ending).clone());
    }
    live.finish();
    assert_eq!(
        (&lines[0]["usage"]["cost_usd"], &attempts(&lines[0])[0]["cost_computed"]),
        (&json!(0.0003), &json!(true))
    );
    let recording: String = lines.iter().map(|line| format!("{}\n", line.0)).collect();
    assert_eq!(outcomes(&replay(bridge(), &recording, &requests)), outcomes(&lines));
}

#[test]
fn both_built_in_agents_speak_messages_to_anthropic() {
    let image = need!(docker::shell());
    let mock = Mock::scripted([
        ("one", vec![thinking_message("submit_output", json!({"source": "x"}))]),
        (
            "many",
            vec![
                thinking_message("run_command", json!({"command": "echo two >> a.txt"})),
                thinking_message("submit_output", json!({"summary": "done"})),
            ],
        ),
    ]);
    let requests =
        [Request::new("one"), Request::repository("many")].map(|it| it.set("agent.reasoning_effort", "high"));
    let results = Bridge::new(&mock).only_route_options(&own_key("anthropic")).image(image).run(&requests).by_subject();
    // 10 tokens at $2, 50 read at $0.20, 40 written at $2.50, and 10 at $10.
    let usage = json!({"prompt_tokens": 100, "completion_tokens": 10, "cost_usd": 0.00023, "requests": 1});
    assert_eq!(results["one"].ends("candidate")["usage"], usage);
    assert!(results["many"].ends("candidate").artifact("candidate.patch").contains("+two"));
    assert!(results["many"].artifact("transcript.json").contains("Scripted thought."));

    for Call { path, headers, body, .. } in mock.calls() {
        assert_eq!((path.as_str(), headers["x-api-key"].as_str()), ("/api/v1/messages", KEY));
        assert!(headers.contains_key("anthropic-version") && !headers.contains_key("authorization"));
        assert_eq!(body["output_config"], json!({"effort": "high"}));
    }
    let second = &mock.calls_of("many")[1].body;
    assert_eq!(second["cache_control"], json!({"type": "ephemeral"}));
    assert_eq!(second["messages"][1]["content"][0]["signature"], "scripted-signature");
    assert_eq!(second["messages"][2]["content"][0]["tool_use_id"], second["messages"][1]["content"][1]["id"]);
}

/// Bills as dearly as a provider can: a token for every three bytes, all written to the cache, and the whole cap.
fn dear_provider(kind: &'static str, bills: Arc<Mutex<HashMap<String, f64>>>) -> Mock {
    Mock::new(move |call| {
        let prompt = call.body["messages"].to_string().len() / 3 + 500;
        let completion = call.body["max_tokens"].as_u64().unwrap();
        let cost = (prompt as f64 * 2.5 + completion as f64 * 10.0) / 1e6;
        *bills.lock().unwrap().entry(call.subject.clone()).or_default() += cost;
        let command = "cat a.txt";
        let chat_usage = json!({
            "prompt_tokens": prompt, "completion_tokens": completion, "cost": cost,
            "prompt_tokens_details": {"cache_write_tokens": prompt},
        });
        let messages_usage =
            json!({"input_tokens": 0, "cache_creation_input_tokens": prompt, "output_tokens": completion});
        match kind {
            "anthropic" => thinking_message("run_command", json!({"command": command})).with("usage", messages_usage),
            _ => run(command).with("usage", chat_usage),
        }
    })
}

#[test]
fn on_every_kind_concurrent_trials_come_close_to_both_caps_and_pass_neither() {
    let image = need!(docker::shell());
    let request = |name| {
        let agent = json!({"kind": "repository", "max_cost_usd": 0.2, "max_output_tokens": 500, "max_turns": 99});
        Request::new(name).file("workspace/a.txt", "line\n".repeat(200)).set("agent", agent)
    };
    for kind in ["openrouter", "openai", "anthropic"] {
        let bills = Arc::default();
        let mock = dear_provider(kind, Arc::clone(&bills));
        let route = format!("{}\nprovider_name = 'Amazon Bedrock'", own_key(kind));
        let mut bridge = Bridge::new(&mock).only_route_options(&route).image(image).args(["--max-cost", "0.5"]).spawn();
        bridge.send(&request("alone"));
        let reported = bridge.next().ends("cost_limit")["usage"]["cost_usd"].as_f64().unwrap();
        for name in ["a", "b", "c", "d"] {
            bridge.send(&request(name));
        }
        assert!(bridge.finish().endings().contains(&"run_budget"));

        let bills = bills.lock().unwrap();
        let total: f64 = bills.values().sum();
        assert!((bills["alone"] - reported).abs() < 1e-9 && reported > 0.17, "{kind}: {reported} of {bills:?}");
        assert!(bills.values().all(|bill| *bill <= 0.2) && (0.47..=0.5).contains(&total), "{kind}: {bills:?}");
    }
}

#[test]
fn halt_stops_all_spending_at_an_exhausted_budget_or_an_uncertain_charge() {
    need!(docker::engine());
    let large = Request::new("first").set("agent", json!({"max_output_tokens": 100_000}));
    let cases = [
        (large, answer("x"), "budget_exhausted", "budget_exhausted"),
        (Request::new("first"), Reply::Cut, "transport_failure", "billing_uncertain"),
        (Request::new("first"), answer("x").with("usage.cost", 0.05), "billing_uncertain", "billing_uncertain"),
    ];
    for (first, reply, ending, halt) in cases {
        let mock = Mock::scripted([("first", vec![reply]), ("next", vec![answer("x")])]);
        let mut bridge = Bridge::new(&mock).args(["--halt", "--max-cost", "0.1"]).spawn();
        for (request, ending) in [(first, ending), (Request::new("next"), halt)] {
            bridge.send(&request);
            assert_eq!(bridge.next().ends(ending).json("result.json")["halt"], halt);
        }
        assert_eq!((bridge.finish().code, mock.calls_of("next").len()), (Some(1), 0));
    }
}

#[test]
fn a_trials_spend_has_its_discarded_attempts_and_keeps_reservations_apart() {
    need!(docker::engine());
    let mock = Mock::scripted([("a", vec![Reply::Cut, answer("x").with("choices", Value::Null), answer("x")])]);
    let directory = tempfile::tempdir().unwrap();
    let lines = [0, 1, 2].map(|_| Bridge::new(&mock).path("--output-dir", directory.path()).one(&Request::new("a")));
    let spend = json!({"booked_usd": "0.002", "reserved_usd": attempts(&lines[0])[0]["reserved_usd"]});
    assert_eq!(lines[2].ends("candidate").json("result.json")["spend"], spend);
}

/// A result line as the first release wrote it, with only what a replay reads.
fn first_release_line(subject: &str, replies: &[Reply], detail: &str) -> String {
    let responses = replies.iter().map(|reply| {
        let (status, body) = match reply {
            Reply::Json(body) => (200, body.to_string()),
            Reply::Raw(status, body) => (status[..3].parse().unwrap(), String::from_utf8(body.clone()).unwrap()),
            _ => panic!("no response"),
        };
        json!({"request_digest": request::reference(""), "kind": "http", "status": status, "body": body})
    });
    let trajectory = json!({"format": "pier-bridge-trajectory/1", "responses": responses.collect::<Vec<_>>()});
    let kind = if detail.starts_with("agent loop") { "infrastructure_failure" } else { "candidate_failure" };
    let line = json!({
        "cell_id": format!("{subject}:a:w0"),
        "outcome": {"kind": kind, "detail": detail},
        "artifacts": {"trajectory.json": trajectory.to_string()},
    });
    format!("{line}\n")
}

#[test]
fn what_the_first_release_ruled_still_stands_in_its_recordings() {
    let image = need!(docker::shell());
    let gave_up = |reason| format!("agent stopped without submitting: {reason}");
    let error = |words| format!("agent loop stopped: provider_error: {words}");
    let blank = completion([]).with("choices.0.finish_reason", Value::Null).with("usage.completion_tokens", 0);
    let cases = [
        ("limited", vec![read(), Reply::error(NOT_NOW, "wait")], error("HTTP 429: wait; try fewer --jobs")),
        ("first", vec![Reply::error("400 Bad Request", "maximum context length")], gave_up("conversation_limit")),
        ("words", vec![read(), Reply::error("400 Bad Request", "prompt too long")], error("HTTP 400: prompt too long")),
        ("filter", vec![read(), Reply::error("403 Forbidden", "it was flagged")], error("HTTP 403: it was flagged")),
        ("blank", vec![blank], gave_up("empty_reply")),
        ("costly", vec![read(), read()], gave_up("cost_limit")),
    ];
    let recording: String =
        cases.iter().map(|(name, replies, detail)| first_release_line(name, replies, detail)).collect();
    let requests: Vec<_> = cases.iter().map(|(name, ..)| Request::repository(name)).collect();
    let lines = replay(Bridge::offline().image(image), &recording, &requests);
    assert_eq!(lines.iter().map(Line::detail).collect::<Vec<_>>(), cases.map(|(.., detail)| detail));
}
