//! The relay, as seen from the provider. The agent here is a shell script.

use crate::support::mock::{COST, thinking_message};
use crate::support::*;

/// `post PATH FILE` prints the whole HTTP response.
const POST: &str = r#"post() {
    local address=${OPENAI_BASE_URL#http://}; address=${address%/v1}
    exec 3<>/dev/tcp/${address/://}
    printf 'POST %s HTTP/1.1\r\nHost: relay\r\nAuthorization: Bearer own\r\nContent-Length: %d\r\n\r\n' $1 $(wc -c < $2) >&3
    cat $2 >&3; cat <&3; echo
}
"#;

/// An agent that runs `script`, with each body in a file named by its index.
fn agent(subject: &str, script: &str, bodies: &[Value]) -> Request {
    let request = Request::command(subject, &format!("{POST}{script}"));
    bodies
        .iter()
        .enumerate()
        .fold(request, |request, (index, body)| request.file(&format!("workspace/{index}"), body.to_string()))
}

fn chat(subject: &str) -> Value {
    json!({"messages": [{"role": "user", "content": subject}]})
}

fn reply_for(path: &str) -> Reply {
    let usage = json!({"input_tokens": 100, "output_tokens": 10, "cost": COST});
    let endpoints = json!({"available": [{"provider": "Other", "selected": false}, {"provider": "Amazon Bedrock", "selected": true}]});
    match path {
        "/api/v1/messages" => json!({
            "id": "scripted", "type": "message", "role": "assistant", "model": request::MODEL, "provider": "Amazon Bedrock",
            "content": [{"type": "text", "text": "Hello."}], "stop_reason": "end_turn", "usage": usage,
        })
        .into(),
        "/api/v1/responses" => json!({
            "id": "scripted", "model": request::MODEL, "status": "completed", "usage": usage, "openrouter_metadata": {"endpoints": endpoints},
            "output": [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Hello."}]}],
        })
        .into(),
        _ => completion([]).with("choices.0.message.content", "Hello."),
    }
}

#[test]
fn an_agent_gets_no_other_model_no_web_and_no_more_tokens() {
    let image = need!(docker::shell());
    let url = "https://forbidden.invalid/x";
    let wishes = json!({
        "model": "forbidden/model:online", "models": ["forbidden/model"], "fallbacks": ["forbidden"], "route": "forbidden",
        "provider": {"only": ["forbidden"]}, "plugins": [{"id": "forbidden"}], "web_search_options": {"forbidden": 1},
        "mcp_servers": [{"url": url}], "previous_response_id": "forbidden", "parallel_tool_calls": true, "n": 5, "stream": true,
        "max_tokens": 999_999, "max_completion_tokens": 999_999, "max_output_tokens": 999_999,
        "tool_choice": {"type": "web_search_forbidden"},
    });
    let with = |own: Value| {
        Value::Object(wishes.as_object().unwrap().clone().into_iter().chain(own.as_object().unwrap().clone()).collect())
    };
    let inline = "data:image/png;base64,AAAA";
    let bodies = [
        with(json!({
            "tools": [{"type": "function", "function": {"name": "kept"}}, {"type": "openrouter:forbidden_search"}],
            "messages": [{"role": "user", "content": [
                {"type": "image_url", "image_url": {"url": url}}, {"type": "file", "file": {"file_data": url}},
                {"type": "video_url", "video_url": {"url": url}}, {"type": "image_url", "image_url": {"url": inline}},
            ]}],
        })),
        with(json!({
            "tools": [{"name": "kept", "input_schema": {}}, {"type": "web_search_20250305", "name": "forbidden"}],
            "messages": [{"role": "user", "content": [
                {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "image", "source": {"type": "url", "url": url}}]},
                {"type": "document", "source": {"type": "url", "url": url}}, {"type": "text", "text": inline},
            ]}],
        })),
        with(json!({
            "tools": [{"type": "web_search", "name": "forbidden"}, {"type": "namespace", "tools": [{"type": "mcp", "server_url": url}, {"type": "function", "name": "kept"}]}],
            "input": [{"type": "item_reference", "id": "forbidden"}, {"role": "user", "content": [
                {"type": "input_image", "image_url": url}, {"type": "input_file", "file_url": url}, {"type": "input_image", "image_url": inline},
            ]}],
        })),
    ];
    let script = "post /v1/chat/completions 0; post '/v1/messages?beta=true' 1; post /v1/responses 2; env; \
        post /v1/embeddings 0; post /v1/../keys 0; post /v1/messages/count_tokens 1; post /v1/messages a.txt";
    let mock = Mock::new(|call| reply_for(&call.path));
    let line = Bridge::new(&mock).image(image).one(&agent("a", script, &bodies));
    assert_eq!(
        line.ends("candidate")["usage"],
        json!({"prompt_tokens": 300, "completion_tokens": 30, "cost_usd": 0.003, "requests": 3})
    );
    assert_eq!(mock.count(), 3);
    for (call, cap) in mock.calls().iter().zip(["max_tokens", "max_tokens", "max_output_tokens"]) {
        let text = call.body.to_string();
        assert!(
            ["forbidden", "999999", "parallel", "stream", "\"n\""].iter().all(|word| !text.contains(word)),
            "{text}"
        );
        assert!(text.contains("kept") && text.contains(inline), "{text}");
        assert_eq!((&call.body["model"], &call.body[cap]), (&json!(request::MODEL), &json!(16_384)));
        assert_eq!(
            (&call.body["provider"]["zdr"], &call.headers["authorization"]),
            (&json!(true), &format!("Bearer {KEY}"))
        );
    }
    let screen = line.log("bash.txt");
    for expected in
        ["data: [DONE]", "event: message_stop", "event: response.completed", &format!("PIER_MODEL={}", request::MODEL)]
    {
        assert!(screen.contains(expected), "{expected}: {screen}");
    }
    assert_eq!((screen.matches("HTTP/1.1 404").count(), screen.matches("HTTP/1.1 400").count()), (3, 1));
}

#[test]
fn a_limit_or_a_guard_failure_ends_the_trial_however_the_agent_retries() {
    let image = need!(docker::shell());
    let mock = Mock::new(|call| match call.subject.as_str() {
        "cost_limit" => reply_for("").with("usage.cost", 1.5),
        "provider_error" if call.turn > 0 => Reply::error("404 Not Found", "No endpoints found for this model."),
        "routing" if call.turn > 0 => Reply::error("400 Bad Request", "No allowed providers are available."),
        "content_filter" if call.turn > 0 => Reply::typed_error("400 Bad Request", "refusal"),
        "provider_usage" => reply_for("").with("usage.cost", Value::Null),
        "conversation_limit" if call.turn > 0 => Reply::error("400 Bad Request", "maximum context length"),
        // A request that the provider refuses is the agent's own mistake.
        "turn_limit" if call.turn == 1 => Reply::error("404 Not Found", "No endpoints found that support image input"),
        "turn_limit" if call.turn > 0 => Reply::error("400 Bad Request", "bad tool schema"),
        _ => reply_for(""),
    });
    let cases = [
        ("turn_limit", 3),
        ("cost_limit", 2),
        ("request_limit", 0),
        ("provider_error", 2),
        ("routing", 2),
        ("content_filter", 2),
        ("provider_usage", 1),
        ("conversation_limit", 2),
    ];
    let requests = cases.map(|(name, _)| {
        let request = agent(name, "echo two >> a.txt; while :; do post /v1/chat/completions 0; done", &[chat(name)]);
        request
            .set("agent.max_turns", 3)
            .set("agent.max_request_bytes", if name == "request_limit" { 20 } else { 2000 })
    });
    let results = Bridge::new(&mock).image(image).run(&requests).by_subject();
    for (name, calls) in cases {
        let ending = if name == "routing" { "provider_error" } else { name };
        assert!(results[name].ends(ending).artifact("stopped/candidate.patch").contains("+two"));
        assert_eq!(mock.calls_of(name).len(), calls, "{name}");
    }
    assert!(!results["provider_usage"].log("bash.txt").contains("Hello."));
}

#[test]
fn calls_overlap_and_an_abandoned_one_is_still_booked() {
    let image = need!(docker::shell());
    let together = std::sync::Barrier::new(4);
    let mock = Mock::new(move |call| match call.subject.as_str() {
        "left" => reply_for("").after_ms(2000),
        _ => (together.wait(), reply_for("")).1,
    });
    let script =
        "for i in $(seq 40); do post /v1/chat/completions 0 & done; wait; post /v1/chat/completions 1 & sleep 1";
    let line = Bridge::new(&mock)
        .image(image)
        .one(&agent("a", script, &[chat("together"), chat("left")]).set("limits.pids", 200));
    assert_eq!((&line.ends("candidate")["usage"]["requests"], &line["usage"]["cost_usd"]), (&json!(41), &json!(0.041)));
}

#[test]
fn junk_on_the_relays_port_is_the_agents_problem() {
    let image = need!(docker::shell());
    let script = "port=${OPENAI_BASE_URL##*:}; port=${port%/v1}; head -c 30M /dev/urandom > /dev/tcp/127.0.0.1/$port; \
        for i in $(seq 100); do printf 'POST /v1/messages HTTP/1.1\\r\\nContent-Length: 9\\r\\n\\r\\n{' > /dev/tcp/127.0.0.1/$port; done; \
        post /v1/chat/completions 0 | grep Hello";
    let line = Bridge::new(&Mock::always(reply_for(""))).image(image).one(&agent("a", script, &[chat("a")]));
    assert_eq!(line.ends("candidate")["usage"]["requests"], 1);
}

#[test]
fn the_history_is_stored_once_and_replays() {
    let image = need!(docker::shell());
    let mut messages = vec![json!({"role": "user", "content": "a"})];
    let bodies = [0, 1, 2].map(|_| {
        let body = json!({"messages": messages});
        messages
            .extend([json!({"role": "assistant", "content": "Hello."}), json!({"role": "user", "content": "Go on."})]);
        body
    });
    let request = agent("a", "for i in 0 1 2; do post /v1/chat/completions $i | grep -c Hello >> a.txt; done", &bodies);
    let mock = Mock::always(reply_for(""));
    let live = Bridge::new(&mock).image(image).run([&request]);
    let stored = live.lines[0].json("trajectory.json")["messages"].as_array().unwrap().clone();
    assert_eq!(
        stored.iter().map(|message| &message["content"]).collect::<Vec<_>>(),
        ["a", "Hello.", "Go on.", "Hello.", "Go on.", "Hello."]
    );

    let recording = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&recording, &live.stdout).unwrap();
    let [first, second] = [0, 1].map(|_| Bridge::new(&mock).image(image).path("--replay", &recording).run([&request]));
    assert_eq!(
        (&first.lines[0]["outcome"], &first.stdout, mock.count()),
        (&live.lines[0]["outcome"], &second.stdout, 3)
    );
}

#[test]
fn an_agent_that_gives_up_on_a_failing_provider_is_not_scored() {
    let image = need!(docker::shell());
    let mock = Mock::always(Reply::error("502 Bad Gateway", "upstream").after_ms(3000));
    let requests = [0, 1].map(|status| {
        agent(&format!("exit{status}"), &format!("post /v1/chat/completions 0 & sleep 1; exit {status}"), &[chat("a")])
    });
    assert_eq!(Bridge::new(&mock).image(image).run(&requests).endings(), ["provider_error"; 2]);
}

/// `impatient FILE` posts a chat request, and hangs up if nothing comes within 2 s.
const IMPATIENT: &str = r#"impatient() {
    local address=${OPENAI_BASE_URL#http://}; address=${address%/v1}
    exec 3<>/dev/tcp/${address/://}
    printf 'POST /v1/chat/completions HTTP/1.1\r\nHost: relay\r\nContent-Length: %d\r\n\r\n' $(wc -c < $1) >&3
    cat $1 >&3; read -t 2 -u 3 && cat <&3; local status=$?
    exec 3<&-; return $status
}
"#;

#[test]
fn an_agent_that_times_out_during_a_resend_is_not_scored_and_its_retry_costs_nothing() {
    let image = need!(docker::shell());
    let mock = Mock::new(|call| match (call.subject.as_str(), call.turn) {
        (_, 0) => Reply::error("429 Too Many Requests\r\nRetry-After: 8", "slow down"),
        _ => reply_for(""),
    });
    let scripts = [
        ("quits", "impatient 0"),
        ("lingers", "impatient 0 || { sleep 9; exit 1; }"),
        ("retries", "impatient 0 || post /v1/chat/completions 0 | grep Hello"),
        ("fails_anyway", "impatient 0 || post /v1/chat/completions 0; exit 1"),
    ];
    let requests = scripts
        .map(|(name, script)| agent(name, &format!("{IMPATIENT}{script}"), &[chat(name)]).set("agent.max_turns", 1));
    let finished = Bridge::new(&mock).image(image).args(["--keep-order"]).run(&requests);
    assert_eq!(finished.endings(), ["provider_error", "provider_error", "candidate", "nonzero_exit"]);
    assert_eq!((mock.calls_of("retries").len(), &finished.lines[2]["usage"]["cost_usd"]), (2, &json!(COST)));
}

#[test]
fn an_agent_that_times_out_behind_the_runs_cap_is_not_scored() {
    let image = need!(docker::shell());
    let (release, released) = std::sync::mpsc::channel::<()>();
    let released = std::sync::Mutex::new(released);
    let mock = Mock::new(move |_| {
        let _ = released.lock().unwrap().recv_timeout(std::time::Duration::from_secs(60));
        reply_for("")
    });
    // One worst case is about $0.042.
    let mut bridge = Bridge::new(&mock).image(image).args(["--max-cost", "0.06"]).spawn();
    bridge.send(&agent("first", "post /v1/chat/completions 0", &[chat("first")]));
    soon("the first call", || mock.count() == 1);
    bridge.send(&agent("second", &format!("{IMPATIENT}impatient 0"), &[chat("second")]));
    assert!(bridge.next().ends("run_budget").detail().contains("waited for --max-cost"));
    drop(release);
    assert_eq!((bridge.finish().endings(), mock.count()), (vec!["candidate"], 1));
}

#[test]
fn overlapping_calls_near_the_trials_own_cap_do_not_stop_its_clock() {
    let image = need!(docker::shell());
    let mock = Mock::always(reply_for("").after_ms(1000));
    let script = "for i in $(seq 30); do post /v1/chat/completions 0 & done; wait";
    let request = agent("a", script, &[chat("a")]).set("agent.max_cost_usd", 0.08).set("limits.timeout_s", 3);
    Bridge::new(&mock).image(image).one(&request.set("limits.pids", 200)).ends("agent_deadline");
    assert!(mock.count() < 30);
}

#[test]
fn on_anthropics_own_api_messages_pass_and_chat_is_translated() {
    let image = need!(docker::shell());
    let mock = Mock::always(thinking_message("run", json!({"x": 1})));
    let tool_calls = json!([{"id": "c", "type": "function", "function": {"name": "run", "arguments": "{}"}}]);
    let bodies = [
        chat("a"),
        json!({
            "messages": [
                {"role": "system", "content": "S"}, {"role": "user", "content": "a"},
                {"role": "assistant", "content": null, "tool_calls": tool_calls},
                {"role": "tool", "tool_call_id": "c", "content": "done"},
            ],
            "tools": [{"type": "function", "function": {"name": "run", "parameters": {"type": "object"}}}],
            "tool_choice": "required",
        }),
        json!({"input": "a"}),
    ];
    let with_betas = r"post $'/v1/messages HTTP/1.1\r\nAnthropic-Beta:oauth-2025-04-20,effort-2025-11-24\r\nX:' 0";
    let script = format!("IFS=; {with_betas}; post /v1/chat/completions 1; post /v1/responses 2");
    let route = "kind = 'anthropic'\napi_key_env = 'TEST_API_KEY'\nmax_prompt_price = 1\nmax_completion_price = 5";
    let run = |script| Bridge::new(&mock).only_route_options(route).image(image).one(&agent("a", script, &bodies));
    assert!(run("post /v1/responses 2").ends("provider_error").detail().contains("Responses API"));
    let line = run(&script);
    assert!(line.ends("candidate").log("bash.txt").contains("does not serve this API"));

    let [passed, translated] = &mock.calls()[..] else { panic!("not two calls") };
    for call in [passed, translated] {
        assert_eq!((call.path.as_str(), call.headers["x-api-key"].as_str()), ("/api/v1/messages", KEY));
        assert_eq!(call.body["cache_control"], json!({"type": "ephemeral"}));
    }
    assert_eq!(passed.headers["anthropic-beta"], "effort-2025-11-24");
    assert_eq!(
        translated.body["messages"][2]["content"],
        json!([{"type": "tool_result", "tool_use_id": "c", "content": "done"}])
    );
    assert_eq!(
        (&translated.body["system"][0]["text"], &translated.body["tool_choice"]),
        (&json!("S"), &json!({"type": "any"}))
    );
    let screen = line.log("bash.txt");
    assert!(
        screen.contains(r#""finish_reason":"tool_calls""#) && screen.contains(r#""arguments":"{\"x\":1}""#),
        "{screen}"
    );
}
