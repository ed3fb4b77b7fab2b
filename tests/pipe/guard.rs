//! The model call: the pin, every refusal, honest usage, TLS and replay.

use std::sync::Arc;

use crate::support::mock::{COST, answer};
use crate::support::*;

#[test]
fn the_request_is_pinned_and_the_key_goes_only_to_the_route() {
    need!(docker::engine());
    let (mock, proxy) = (Mock::always(answer("x")), Mock::always(answer("x")));
    let bridge = Bridge::new(&mock).env("TEST_API_KEY", format!("{KEY}\n"));
    let bridge =
        ["http_proxy", "HTTP_PROXY", "ALL_PROXY"].iter().fold(bridge, |bridge, name| bridge.env(name, &proxy.endpoint));
    let request = Request::new("task").file("submission/CONTRACT.md", "Submit once.").file("workspace/b.bin", [0xff]);
    let line = bridge.env("NO_PROXY", "").env("no_proxy", "").one(&request);
    assert_eq!(
        line.ends("candidate")["usage"],
        json!({"prompt_tokens": 100, "completion_tokens": 10, "cost_usd": COST, "requests": 1})
    );

    let [call] = &mock.calls()[..] else { panic!("not one call") };
    assert_eq!((call.path.as_str(), proxy.count()), ("/api/v1/chat/completions", 0));
    assert_eq!(call.headers["authorization"], format!("Bearer {KEY}"));
    assert_eq!(call.headers["x-openrouter-cache"], "false");
    let pin = json!({
        "only": ["amazon-bedrock"], "order": ["amazon-bedrock"], "allow_fallbacks": false, "require_parameters": true,
        "data_collection": "deny", "zdr": true, "max_price": {"prompt": 0.5, "completion": 2.5, "request": 0},
    });
    assert_eq!(call.body["provider"], pin);
    assert_eq!(call.headers["x-openrouter-metadata"], "enabled");
    let plugins = ["context-compression", "web", "response-healing", "file-parser"];
    assert_eq!(call.body["plugins"], json!(plugins.map(|id| json!({"id": id, "enabled": false}))));
    let keys: Vec<_> = call.body.as_object().unwrap().keys().collect();
    assert_eq!(keys, ["messages", "tools", "model", "max_tokens", "provider", "plugins"]);
    let task = call.body["messages"][1]["content"].as_str().unwrap();
    assert!(
        task.contains("Submit once.") && task.contains("a.txt") && task.contains("one\n") && !task.contains("b.bin")
    );
}

#[test]
fn each_fault_ends_the_trial_after_one_request_with_its_cost_booked_or_null() {
    need!(docker::engine());
    let good = || answer("x");
    let (billed, free, unknown) = (Some(COST), Some(0.0), None);
    let raw = |body: &[u8]| Reply::Raw("200 OK", body.into());
    let half_a_pair = good().with("choices.0.message.content", "MARK").spliced(r#""\ud83d\ude00 \udc00 \ud83d""#);
    let two_calls = completion([0, 1].map(|_| call("submit_output", json!({"source": "x"}))));
    let cases = [
        (Reply::Stall, "transport_failure", unknown),
        (Reply::Cut, "transport_failure", unknown),
        (Reply::Hangup, "transport_failure", unknown),
        (
            Reply::Raw("307 Temporary Redirect\r\nLocation: /api/v1/chat/completions", vec![]),
            "provider_response",
            unknown,
        ),
        (Reply::error("403 Forbidden", &format!("not for the key {KEY}")), "provider_error", free),
        (Reply::error("503 Service Unavailable", "down"), "provider_error", free),
        (Reply::Raw("408 Request Timeout", vec![]), "provider_error", unknown),
        (Reply::error("429 Too Many Requests\r\nRetry-After: 0", "slow down"), "provider_error", free),
        (Reply::Raw("502 Bad Gateway", b"<html>\xff".into()), "provider_error", unknown),
        (Reply::error("400 Bad Request", "This endpoint's maximum context length is 8 tokens"), "provider_error", free),
        (json!({"error": {"code": 502}, "user_id": "user_account"}).into(), "provider_error", free),
        (good().with("error", json!({})), "provider_error", billed),
        (good().with("choices.0.error", json!({"message": "upstream"})), "provider_error", billed),
        (good().with("choices.0.finish_reason", "error"), "provider_error", billed),
        (raw(b"\n   \n"), "provider_response", unknown),
        (raw(b"{\"id\": \"\xff\"}"), "provider_response", unknown),
        (good().with("choices", Value::Null), "provider_response", billed),
        (good().with("choices", json!([{"message": {}}, {"message": {}}])), "provider_response", billed),
        (good().with("choices.0.message", "text"), "provider_response", billed),
        (good().with("usage", Value::Null), "provider_usage", unknown),
        (good().with("usage.cost", -1), "provider_usage", unknown),
        (good().with("usage.cost", "0.1"), "provider_usage", unknown),
        (good().with("usage.is_byok", true), "provider_usage", unknown),
        (good().with("usage.prompt_tokens", 1.5), "provider_usage", billed),
        (good().with("id", "x".repeat(140_000)), "response_limit", billed),
        (good().with("id", "x".repeat(5 << 20)), "response_limit", unknown),
        (
            good().with("id", "x".repeat(140_000)).with("choices.0.finish_reason", "length"),
            "output_token_limit",
            billed,
        ),
        (half_a_pair, "candidate", billed),
        (good().with("usage.cost", 0), "candidate", free),
        (good().with("usage.cost_details", json!({"upstream_inference_cost": COST, "new": 1})), "candidate", billed),
        (
            good().with("usage.is_byok", true).with("usage.cost_details.upstream_inference_cost", 0.2),
            "candidate",
            Some(0.201),
        ),
        (good().with("choices.0.message.content", format!("the key is {KEY}")), "candidate", billed),
        (
            good()
                .with("choices.0.finish_reason", "error")
                .with("choices.0.native_finish_reason", "MALFORMED_FUNCTION_CALL"),
            "invalid_tool_call",
            billed,
        ),
        (good().with("choices.0.message.tool_calls.0.function.arguments", Value::Null), "invalid_tool_call", billed),
        (completion([call("submit_output", json!({"source": "x", "more": 1}))]), "invalid_tool_call", billed),
        (two_calls, "invalid_tool_call", billed),
        (completion([]).with("choices.0.message.refusal", "No."), "no_tool_call", billed),
        (completion([]).with("choices.0.finish_reason", "length"), "output_token_limit", billed),
    ];
    let mock = Mock::scripted(cases.iter().enumerate().map(|(index, case)| (index, vec![case.0.clone()])));
    let requests: Vec<_> = (0..cases.len())
        .map(|index| Request::new(&index.to_string()).set("agent", json!({"kind": "completion"})))
        .collect();
    let requests = [&[requests[0].clone().set("agent.request_timeout_s", 1)], &requests[1..]].concat();
    let finished = Bridge::new(&mock).args(["--keep-order"]).run(&requests);
    assert_eq!((finished.code, finished.lines.len(), mock.count()), (Some(1), cases.len(), cases.len()));
    assert!(!finished.stdout.contains("user_account"));
    for (line, (_, ending, cost)) in finished.lines.iter().zip(cases) {
        assert_eq!(
            (&line.ends(ending)["usage"]["cost_usd"], &line["usage"]["requests"]),
            (&json!(cost), &json!(1)),
            "{}",
            line["cell_id"]
        );
        assert_eq!(line["effective"]["teardown_completed"], true);
    }
    assert_eq!(finished.lines[0].json("trajectory.json")["responses"][0]["generation_id"], "gen-scripted");
}

#[test]
fn a_broken_pin_closes_the_route_unless_the_operator_allows_it() {
    need!(docker::engine());
    let requests = ["a", "b"].map(Request::new);
    let aliases = "model_aliases = ['anthropic/claude-5.5-haiku-20261001']";
    let mut cases = vec![("model", "anthropic/claude-5.5-haiku-20261001", "provider_identity", aliases)];
    let levels = ["new", "usage.new", "choices.0.new", "choices.0.message.new", "choices.0.message.tool_calls.0.new"];
    cases.extend(levels.map(|path| (path, "value", "unexpected_field", "extra_fields = ['new']")));
    for (path, value, ending, remedy) in cases {
        let mock = Mock::always(answer("x").with(path, value));
        let refused = Bridge::new(&mock).args(["--jobs", "1", "--keep-order"]).run(&requests);
        assert_eq!((refused.endings(), mock.count()), (vec![ending, "route_closed"], 1));
        assert_eq!((&refused.lines[0]["usage"]["cost_usd"], &refused.lines[1]["usage"]), (&json!(COST), &Value::Null));
        assert!(refused.lines[0].detail().contains(remedy.split(' ').next().unwrap()));
        Bridge::new(&mock).route_option(remedy).one(&requests[0]).ends("candidate");
    }
}

#[test]
fn route_options_shape_the_request() {
    need!(docker::engine());
    let mock = Mock::always(answer("x"));
    let options = "token_limit_field = 'max_completion_tokens'\nforced_tool_choice = true";
    Bridge::new(&mock).route_option(options).one(&Request::new("a")).ends("candidate");
    let body = &mock.calls()[0].body;
    assert_eq!(
        (&body["max_completion_tokens"], &body["tool_choice"]["function"]["name"]),
        (&json!(2048), &json!("submit_output"))
    );

    let proxied = format!("proxy = '{}'", mock.endpoint.trim_end_matches("/api/v1"));
    Bridge::offline().route_option(&proxied).one(&Request::new("b")).ends("candidate");
    assert_eq!(mock.calls()[1].path, "http://127.0.0.1:9/api/v1/chat/completions");

    let local = Mock::always(answer("x").with("provider", Value::Null).with("timings", 1));
    let line = Bridge::new(&local).only_route_options("kind = 'openai'").one(&Request::new("c"));
    assert_eq!(line.ends("candidate")["usage"]["cost_usd"], Value::Null);
    let call = &local.calls()[0];
    assert!(!call.headers.contains_key("authorization") && call.body.get("provider").is_none());
}

#[test]
fn tls_works_and_a_wrong_certificate_is_refused_before_the_key_is_sent() {
    need!(docker::engine());
    for (name, trusted, ending) in [
        ("127.0.0.1", true, "candidate"),
        ("other.test", true, "transport_failure"),
        ("127.0.0.1", false, "transport_failure"),
    ] {
        let [served, other] = [0, 1].map(|_| rcgen::generate_simple_self_signed([name.to_owned()]).unwrap());
        let key = rustls::pki_types::PrivatePkcs8KeyDer::from(served.signing_key.serialize_der()).into();
        let config =
            rustls::ServerConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
        let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let mock =
            Mock::start(Some(config.with_single_cert(vec![served.cert.der().clone()], key).unwrap()), |_| answer("x"));
        let roots = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(roots.path(), if trusted { served.cert.pem() } else { other.cert.pem() }).unwrap();
        let line = Bridge::new(&mock).env("SSL_CERT_FILE", roots.path()).one(&Request::new("a"));
        line.ends(ending);
        if ending != "candidate" {
            assert!(line.detail().contains("certificate"), "{}", line.detail());
            assert_eq!((mock.count(), &line["usage"]["cost_usd"]), (0, &json!(0.0)));
        }
    }
}

#[test]
fn a_deadline_during_a_call_stops_the_sandbox_and_still_books_the_cost() {
    let image = need!(docker::shell());
    let mock = Mock::always(answer("x").after_ms(6000));
    let mut bridge = Bridge::new(&mock).image(image).args(["--keep-order"]).spawn();
    [Request::new("a"), Request::repository("b")]
        .into_iter()
        .for_each(|it| bridge.send(&it.set("limits.timeout_s", 1)));
    soon("both calls", || mock.count() == 2);
    eventually("the sandboxes stop", std::time::Duration::from_secs(5), || bridge.containers().is_empty());
    let finished = bridge.finish();
    assert_eq!(finished.endings(), ["harness_deadline", "agent_deadline"]);
    assert!(finished.lines.iter().all(|line| line["usage"]["cost_usd"] == COST));
}

#[test]
fn the_key_may_not_enter_a_sandbox() {
    let requests = [Request::new("a").file("workspace/notes", KEY), Request::repository("b").set("agent.env.K", KEY)];
    assert_eq!(Bridge::offline().run(&requests).endings(), ["invalid_package", "invalid_request"]);
    let echoed = [Request::new("c").set("limits.cpu", KEY), Request::new("d").set("model_route.model", KEY)];
    assert_eq!(Bridge::offline().run(&echoed).endings(), ["invalid_request", "unknown_route"]);
}

#[test]
fn a_replay_ends_where_the_trial_did_and_is_the_same_every_time() {
    let image = need!(docker::shell());
    let mock = Mock::new(|call| match call.subject.as_str() {
        "costly" => run("echo more >> a.txt").with("usage.cost", 0.02),
        _ if call.turn == 0 => run("cat a.txt; echo two >> a.txt"),
        _ => submit(),
    });
    let requests = [Request::repository("plain"), Request::repository("costly").set("agent.max_cost_usd", 0.07)];
    let live = Bridge::new(&mock).image(image).args(["--keep-order"]).run(&requests);
    assert_eq!(live.endings(), ["candidate", "cost_limit"]);
    let (calls, recording) = (mock.count(), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&recording, &live.stdout).unwrap();
    let replay = |requests: &[Request]| {
        Bridge::new(&mock)
            .image(image)
            .env("TEST_API_KEY", "")
            .args(["--keep-order"])
            .path("--replay", &recording)
            .run(requests)
    };
    let first = replay(&requests);
    assert_eq!(first.stdout, replay(&requests).stdout);
    for (replayed, live) in first.lines.iter().zip(&live.lines) {
        assert_eq!(
            (&replayed["outcome"], &replayed["usage"]["requests"]),
            (&live["outcome"], &live["usage"]["requests"])
        );
        let facts = replayed.json("result.json");
        assert_eq!(
            (&replayed["usage"]["cost_usd"], &facts["replayed"], &facts["first_divergence"]),
            (&json!(0.0), &json!(true), &Value::Null)
        );
    }
    let changed = replay(&[requests[0].clone().file("workspace/a.txt", "other\n"), Request::repository("unrecorded")]);
    assert_eq!(changed.lines[0].json("result.json")["first_divergence"], json!({"call": 2}));
    assert!(changed.lines[1].ends("provider_response").detail().contains("--replay"));
    assert_eq!(mock.count(), calls);
}
