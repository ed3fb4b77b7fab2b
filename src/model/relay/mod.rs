//! Serves an installed agent's model calls through the guard. Everything that the agent sends is untrusted.

mod adapt;
mod history;
mod request;
mod stream;
mod translate;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::convert::Infallible;
use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Method, StatusCode};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::io::{AsyncWriteExt, DuplexStream};
use tokio::sync::{SetOnce, mpsc};
use tokio::time::Instant;

use self::history::History;
use super::api::Api;
use super::calls::{Answered, Model, Reply};
use super::convert::request_messages;
use super::outgoing::Outgoing;
use crate::chat::Message;
use crate::contract::{GaveUp, Ref, Stop};

/// Room for a request's headers and chunk marks.
const HEAD_BYTES: usize = 128 << 10;
/// Some clients close their side as soon as they have sent their request, and still read the response.
const HALF_CLOSE: Duration = Duration::from_millis(500);
/// A retry can overtake the end of the connection that it replaces.
const OVERTAKING: Duration = Duration::from_millis(100);

type Response = hyper::Response<Full<Bytes>>;

struct Relay<'a> {
    model: &'a Arc<Model>,
    stop: SetOnce<Stop>,
    history: Mutex<History>,
    /// What the trajectory already names as removed.
    removed: Mutex<BTreeSet<String>>,
    /// The requests that are under way.
    open: Mutex<HashSet<Ref>>,
    /// Calls on which the agent hung up, by request. Its retry gets the same reply, with no new turn or cost.
    unheard: Mutex<HashMap<Ref, Arc<SetOnce<Relayed>>>>,
}

/// A call's reply, in the agent's API.
struct Relayed {
    turn: u32,
    body: RelayedBody,
}

enum RelayedBody {
    Accepted(Value),
    BadRequest { status: u16, body: String },
}

/// How much one connection may send. A little more than is accepted, so that too much is seen as such.
pub fn connection_bytes(model: &Model) -> usize {
    2 * model.limits().max_request_bytes + HEAD_BYTES
}

/// Runs until a limit or a guard failure ends the trial, so that the agent's own retries cannot spend.
pub async fn serve(model: &Arc<Model>, mut connections: mpsc::Receiver<DuplexStream>) -> Stop {
    let relay = Relay {
        model,
        stop: SetOnce::new(),
        history: Mutex::default(),
        removed: Mutex::default(),
        open: Mutex::default(),
        unheard: Mutex::default(),
    };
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
        // The server reads nothing while it waits for a reply, so the end of the input is watched for beside it.
        let closed_at = SetOnce::new();
        let (mut from_agent, to_agent) = tokio::io::split(connection);
        let (input, mut feed) = tokio::io::duplex(HEAD_BYTES);
        let watch = async {
            let _ = tokio::io::copy(&mut from_agent, &mut feed).await;
            let _ = feed.shutdown().await;
            let _ = closed_at.set(Instant::now());
            pending().await
        };
        let service = hyper::service::service_fn(|request| async {
            match self.respond(request, &closed_at).await {
                Ok(response) => Ok::<_, Infallible>(response),
                Err(stop) => {
                    let _ = self.stop.set(stop);
                    pending().await
                }
            }
        });
        // One request a connection keeps every bound simple. With half-close, an agent that hangs up does not take
        // its call's verdict with it.
        let mut server = hyper::server::conn::http1::Builder::new();
        server.keep_alive(false).half_close(true).auto_date_header(false).max_buf_size(HEAD_BYTES);
        tokio::select! {
            biased;
            () = watch => {}
            _ = server.serve_connection(TokioIo::new(tokio::io::join(input, to_agent)), service) => {}
        }
    }

    async fn respond(&self, request: hyper::Request<Incoming>, closed_at: &SetOnce<Instant>) -> Result<Response, Stop> {
        let (route, limits) = (self.model.route(), self.model.limits());
        let (head, body) = request.into_parts();
        // Read first in any case: closing on unread bytes would reset the connection before the answer is read.
        let body = Limited::new(body, limits.max_request_bytes).collect().await;
        let path = head.uri.path().strip_prefix("/v1").unwrap_or(head.uri.path());
        let Some(api) = Api::ALL.into_iter().find(|api| head.method == Method::POST && api.path() == path) else {
            return Ok(error(404, "the relay serves POST /v1/chat/completions, /v1/messages and /v1/responses"));
        };
        let cleaned = match body {
            Ok(body) => request::clean(api, &body.to_bytes(), limits.max_output_tokens),
            Err(error) if error.is::<LengthLimitError>() => return Err(GaveUp::RequestLimit.into()),
            Err(_) => return Ok(error(400, "the request's body is incomplete")),
        };
        let mut cleaned = match cleaned {
            Ok(cleaned) => cleaned,
            Err(malformed) => return Ok(error(400, &malformed.to_string())),
        };
        let messages = request_messages(api, &cleaned.body);
        let outgoing = match adapt::outgoing(route, self.model.release(), &mut cleaned, &head.headers) {
            Ok(outgoing) => outgoing,
            // The agent has shown that it can use the route, so this must not be a way to escape its score.
            Err(_) if self.model.has_answered() => return Ok(error(400, "the route does not serve this API")),
            Err(stop) => return Err(stop),
        };
        self.note_removals(cleaned.removed.0);

        let relayed = self.relay(api, messages, outgoing, hung_up(closed_at, Instant::now())).await?;
        Ok(match &relayed.wait().await.body {
            RelayedBody::Accepted(json) if cleaned.stream => reply(200, "text/event-stream", stream::events(api, json)),
            RelayedBody::Accepted(json) => reply(200, "application/json", json.to_string()),
            RelayedBody::BadRequest { status, body } => reply(*status, "application/json", body.clone()),
        })
    }

    /// Makes the call, or joins the same call on which the agent hung up.
    async fn relay(
        &self,
        api: Api,
        messages: Vec<Message>,
        outgoing: Outgoing,
        hung_up: impl Future<Output = ()>,
    ) -> Result<Arc<SetOnce<Relayed>>, Stop> {
        let digest = outgoing.digest.clone();
        let is_repeated = !self.open.lock().insert(digest.clone());
        if is_repeated {
            tokio::time::sleep(OVERTAKING).await;
        }
        let unheard = self.unheard.lock().remove(&digest);
        let is_retry = unheard.is_some();
        let relayed = unheard.unwrap_or_default();
        let mut answered = pin!(async {
            if !is_retry {
                let _ = relayed.set(self.call(api, messages, outgoing).await?);
            }
            Ok::<_, Stop>(relayed.wait().await.turn)
        });
        tokio::select! {
            biased;
            () = hung_up => {
                self.unheard.lock().insert(digest.clone(), relayed.clone());
                answered.await?;
            }
            turn = &mut answered => self.model.note_heard(turn?),
        }
        self.open.lock().remove(&digest);
        Ok(relayed.clone())
    }

    async fn call(&self, api: Api, mut messages: Vec<Message>, outgoing: Outgoing) -> Result<Relayed, Stop> {
        let record = self.model.record();
        let asked = self.history.lock().keep_new(&mut messages);
        for message in messages {
            record.message(message, None);
        }
        let is_translated = outgoing.api != api;
        let Answered { turn, call, reply, .. } = self.model.call(outgoing).await?;
        let mut accepted = match reply {
            Reply::Accepted(accepted) => accepted,
            Reply::BadRequest { status, body } => {
                return Ok(Relayed { turn, body: RelayedBody::BadRequest { status, body } });
            }
        };
        let json = if is_translated { translate::response(&accepted) } else { accepted.json };
        // Sending them back is the agent's business, and the raw response has them.
        accepted.message.reasoning.blocks.clear();
        self.history.lock().expect(&accepted.message, &asked);
        record.message(accepted.message, Some(call));
        Ok(Relayed { turn, body: RelayedBody::Accepted(json) })
    }

    fn note_removals(&self, names: Vec<String>) {
        let mut removed = self.removed.lock();
        for name in names {
            if removed.len() < request::MAX_REMOVALS && removed.insert(name.clone()) {
                self.model.record().event("removed_from_request", name.into());
            }
        }
    }
}

async fn hung_up(closed_at: &SetOnce<Instant>, asked_at: Instant) {
    if *closed_at.wait().await < asked_at + HALF_CLOSE {
        pending().await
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
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
