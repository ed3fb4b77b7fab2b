//! The guard's probes, against a scripted provider on loopback.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;

use anyhow::Result;
use rust_decimal::Decimal;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::conclude;
use crate::clock::Clock;
use crate::contract::{Fault, Stop};
use crate::evidence::Record;
use crate::model::{Api, Model, Models, Routes};

pub async fn probe() -> Result<()> {
    let cases = [
        ("200 OK", "id", json!("gen-probe"), None),
        ("200 OK", "model", json!("another/model"), Some(Fault::ProviderIdentity)),
        ("200 OK", "provider", json!("Another"), Some(Fault::ProviderIdentity)),
        ("200 OK", "error", json!({"code": 502}), Some(Fault::ProviderError)),
        ("200 OK", "choices", json!([]), Some(Fault::ProviderResponse)),
        ("200 OK", "usage", json!({"prompt_tokens": 1, "completion_tokens": 1}), Some(Fault::ProviderUsage)),
        ("200 OK", "surprise", json!(true), Some(Fault::UnexpectedField)),
        ("200 OK", "id", json!("x".repeat(200_000)), Some(Fault::ResponseLimit)),
        ("307 Temporary Redirect\r\nLocation: /elsewhere", "id", json!("gen-probe"), Some(Fault::ProviderResponse)),
    ];
    for (status, key, value, expected) in cases {
        let mut body = json!({
            "model": "probe/model",
            "provider": "Probe",
            "choices": [{"message": {"role": "assistant", "content": "ok"}}],
            "usage": {"prompt_tokens": 1, "completion_tokens": 1, "cost": 0},
        });
        body[key] = value;
        let stop = call(status, &body).await?.err();
        let holds = match (&stop, expected) {
            (Some(Stop::Fault(fault, _)), Some(expected)) => *fault == expected,
            (stop, expected) => stop.is_none() && expected.is_none(),
        };
        conclude("guard", holds, (key, stop), "allow connections to 127.0.0.1, or rebuild the bridge")?;
    }
    Ok(())
}

async fn call(status: &str, body: &Value) -> Result<Result<Value, Stop>> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let name =
        json!({"endpoint": format!("http://{}", listener.local_addr()?), "model": "probe/model", "provider": "probe"});
    let response = format!("HTTP/1.1 {status}\r\nConnection: close\r\n\r\n{body}");
    std::thread::spawn(move || answer_once(&listener, &response));

    let request = super::request(name)?;
    let models = Models::new(Routes::keyless(&request.route, "Probe")?, None, None, Decimal::ZERO)?;
    let route = models.routes.find(&request.route).map_err(|rejection| anyhow::anyhow!(rejection.detail))?;
    let (record, clock) = (Arc::new(Record::new(None)), Arc::new(Clock::new(request.limits.timeout())));
    let model = Model::new(&models, route, &request, record, clock, CancellationToken::new());
    Ok(model.call(Api::Chat, json!({"messages": []}), 1).await.and_then(|reply| reply.response))
}

fn answer_once(listener: &TcpListener, response: &str) -> std::io::Result<()> {
    let mut connection = BufReader::new(listener.accept()?.0);
    let head = connection.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let length = head.filter_map(|line| line.strip_prefix("content-length: ")?.parse().ok()).last();
    connection.read_exact(&mut vec![0; length.unwrap_or(0)])?;
    connection.get_mut().write_all(response.as_bytes())
}
