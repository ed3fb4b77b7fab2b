//! Serves an installed agent's model calls through the guard. Everything that the agent sends is untrusted.

mod history;
mod request;
mod stream;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError};

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::body::Incoming;
use hyper::{Method, StatusCode};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::io::DuplexStream;
use tokio::sync::{SetOnce, mpsc};

use self::history::History;
use super::{Api, Model, Reply};
use crate::contract::{GaveUp, OurFailure, Stop};

/// Room for a request's headers and chunk marks.
const HEAD_BYTES: usize = 128 << 10;

type Response = hyper::Response<Full<Bytes>>;

struct Relay<'a> {
    model: &'a Arc<Model>,
    stop: SetOnce<Stop>,
    seen: Mutex<Seen>,
}

#[derive(Default)]
struct Seen {
    history: History,
    removed: BTreeSet<String>,
    /// The provider has accepted a call, so the route itself works.
    success: bool,
}

/// How much one connection may send. A little more than is accepted, so that too much is seen as such.
pub fn connection_bytes(model: &Model) -> usize {
    2 * model.limits.max_request_bytes + HEAD_BYTES
}

/// Runs until a limit or a guard failure ends the trial, so that the agent's own retries cannot spend.
pub async fn serve(model: &Arc<Model>, mut connections: mpsc::Receiver<DuplexStream>) -> Stop {
    let relay = Relay { model, stop: SetOnce::new(), seen: Mutex::default() };
    let mut open = FuturesUnordered::new();
    loop {
        tokio::select! {
            biased;
            stop = relay.stop.wait() => return stop.clone(),
            Some(()) = open.next() => {}
            Some(connection) = connections.recv() => open.push(relay.converse(connection)),
        }
    }
}

impl Relay<'_> {
    async fn converse(&self, connection: DuplexStream) {
        let service = hyper::service::service_fn(|request| async {
            match self.respond(request).await {
                Ok(response) => Ok::<_, std::convert::Infallible>(response),
                Err(stop) => {
                    let _ = self.stop.set(stop);
                    std::future::pending().await
                }
            }
        });
        // One request a connection keeps every bound simple. With half-close, an agent that hangs up does not take
        // its call's verdict with it.
        let mut server = hyper::server::conn::http1::Builder::new();
        server.keep_alive(false).half_close(true).auto_date_header(false).max_buf_size(HEAD_BYTES);
        let _ = server.serve_connection(TokioIo::new(connection), service).await;
    }

    async fn respond(&self, request: hyper::Request<Incoming>) -> Result<Response, Stop> {
        let (head, body) = request.into_parts();
        let path = head.uri.path().strip_prefix("/v1").unwrap_or(head.uri.path());
        let api = Api::ALL.into_iter().find(|api| head.method == Method::POST && api.shape().path == path);
        // Read first in any case: closing on unread bytes would reset the connection before the answer is read.
        let body = Limited::new(body, self.model.limits.max_request_bytes).collect().await;
        let Some(api) = api else {
            return Ok(error(404, "the relay serves POST /v1/chat/completions, /v1/messages and /v1/responses"));
        };
        let body = match body {
            Ok(body) => body.to_bytes(),
            Err(error) if error.is::<LengthLimitError>() => return Err(GaveUp::RequestLimit.into()),
            Err(_) => return Ok(error(400, "the request's body is incomplete")),
        };
        let mut cleaned = match request::clean(api, &body, self.model.limits.max_output_tokens) {
            Ok(cleaned) => cleaned,
            Err(why) => return Ok(error(400, &why)),
        };
        drop(body);
        self.model.route.adapt_tool_choice(&mut cleaned.body);
        let asked = self.note_request(api, &cleaned);
        let Reply { call, response, bad_request } =
            self.model.call(api, cleaned.body, cleaned.max_output_tokens).await?;
        let mut seen = self.seen.lock().unwrap_or_else(PoisonError::into_inner);
        let response = match (response, bad_request) {
            (Ok(response), _) => response,
            // Once the route has worked, a refused request is of the agent's making, and must not be a way to turn
            // its failure into ours. It cost nothing, and it counts as a turn.
            (Err(Stop::Ours(OurFailure::Fault(..))), Some((status, body))) if seen.success => {
                return Ok(reply(status, "application/json", body));
            }
            (Err(stop), _) => return Err(stop),
        };
        seen.success = true;
        seen.history.add_response(api, &response, &asked, call, &self.model.record);
        Ok(match cleaned.stream {
            true => reply(200, "text/event-stream", stream::events(api, &response)),
            false => reply(200, "application/json", response.to_string()),
        })
    }

    fn note_request(&self, api: Api, cleaned: &request::Cleaned) -> history::Counts {
        let mut seen = self.seen.lock().unwrap_or_else(PoisonError::into_inner);
        for name in &cleaned.removed {
            if seen.removed.len() < 100 && seen.removed.insert(name.clone()) {
                self.model.record.event("removed_from_request", Value::from(name.as_str()));
            }
        }
        seen.history.add_request(api, &cleaned.body, &self.model.record)
    }
}

/// In a shape that the clients of all three APIs read.
fn error(status: u16, message: &str) -> Response {
    let body = json!({"type": "error", "error": {"type": "invalid_request_error", "code": status, "message": message}});
    reply(status, "application/json", body.to_string())
}

fn reply(status: u16, content_type: &'static str, body: String) -> Response {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_REQUEST);
    response.headers_mut().insert("content-type", hyper::header::HeaderValue::from_static(content_type));
    response
}
