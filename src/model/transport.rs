//! One POST: no retry, no redirect, no proxy from the environment, and one deadline for all of it.

use std::time::Duration;

use anyhow::{Context, Result};
use reqwest::header::{CONTENT_TYPE, HeaderValue, RETRY_AFTER};
use serde_json::Value;

use super::key::Key;
use super::mend;
use super::outgoing::Outgoing;
use super::resend::parse_retry_after;
use super::response::Outline;
use super::route::Route;
use crate::contract::{CallLimits, Fault};
use crate::evidence::Answer;

/// A response states its cost at its end, so reading goes this far past the limit.
const OVERREAD_BYTES: usize = 4 << 20;

pub struct HttpClient {
    http: reqwest::Client,
    endpoint: String,
    key: Option<Key>,
}

/// What a response's headers say. It is known before the body, so it outlasts a call that then breaks.
#[derive(Default)]
pub struct Head {
    /// The only handle on such a call.
    pub generation_id: Option<String>,
    pub retry_after: Option<Duration>,
}

impl HttpClient {
    /// It blocks while it reads the system's certificates.
    pub fn new(route: &Route) -> Result<Self> {
        let key = route.key()?;
        let mut headers = route.kind.headers(key.as_ref());
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        let mut builder = reqwest::Client::builder()
            .user_agent(concat!("pier-bridge/", env!("CARGO_PKG_VERSION")))
            .default_headers(headers)
            .retry(reqwest::retry::never())
            .redirect(reqwest::redirect::Policy::none())
            .no_proxy()
            .connect_timeout(Duration::from_secs(20))
            // Shorter than servers keep an idle connection: a call on one that is just closing would have an unknown cost.
            .pool_idle_timeout(Duration::from_secs(4));
        if let Some(proxy) = &route.proxy {
            builder = builder.proxy(reqwest::Proxy::all(proxy).map_err(reqwest::Error::without_url)?);
        } else if route.endpoint.starts_with("http://") {
            // No certificates are needed, and a machine may have none.
            builder = builder.tls_certs_only([]);
        }
        let http = builder.build().map_err(reqwest::Error::without_url).context("cannot set up HTTPS")?;
        Ok(Self { http, endpoint: route.endpoint.trim_end_matches('/').into(), key })
    }

    pub async fn post(&self, request: &Outgoing, limits: &CallLimits, head: &mut Head) -> Answer {
        let max_bytes = limits.max_response_bytes;
        let broken = |why| Answer::Broken { fault: Fault::TransportFailure, why };
        let exchanged = tokio::select! {
            biased;
            exchanged = self.exchange(request, max_bytes + OVERREAD_BYTES, head) => exchanged,
            () = sleep_awake(Duration::from_secs_f64(limits.request_timeout_s)) => {
                return broken("no whole response came within agent.request_timeout_s".into());
            }
        };
        match exchanged {
            Err(error) => {
                let never_sent = error.is_connect() || error.is_builder();
                let why = self.redact_error(format!("{:#}", anyhow::Error::new(error.without_url())));
                if never_sent { Answer::Unreachable { why } } else { broken(why) }
            }
            Ok((200, body)) if body.len() > max_bytes => {
                Answer::Oversized { outline: Outline::write(request.api, &self.redact(mend::decode(body)), max_bytes) }
            }
            Ok((200, body)) => Answer::Http { status: 200, body: without_account(self.redact(mend::decode(body))) },
            Ok((status, body)) => {
                let mut body = without_account(self.redact_error(String::from_utf8_lossy(&body).into_owned()));
                body.truncate(body.floor_char_boundary(max_bytes));
                Answer::Http { status, body }
            }
        }
    }

    async fn exchange(&self, request: &Outgoing, max_bytes: usize, head: &mut Head) -> reqwest::Result<(u16, Vec<u8>)> {
        let url = format!("{}{}", self.endpoint, request.api.path());
        let mut response =
            self.http.post(url).headers(request.headers.clone()).body(request.bytes.clone()).send().await?;
        let header = |name: &str| response.headers().get(name).and_then(|value| value.to_str().ok());
        let id = ["x-generation-id", "request-id", "x-request-id"].into_iter().find_map(header);
        head.generation_id = id.map(|id| self.redact(id.into()).chars().take(200).collect());
        head.retry_after =
            header(RETRY_AFTER.as_str()).and_then(|wait| parse_retry_after(wait, jiff::Timestamp::now()));

        let mut body = Vec::new();
        while body.len() <= max_bytes {
            match response.chunk().await {
                Ok(Some(chunk)) => body.extend_from_slice(&chunk),
                Ok(None) => break,
                // For a refusal, the status alone says that nothing was billed.
                Err(_) if response.status().is_client_error() => break,
                Err(error) => return Err(error),
            }
        }
        Ok((response.status().as_u16(), body))
    }

    fn redact(&self, text: String) -> String {
        match &self.key {
            Some(key) => key.redact(text),
            None => text,
        }
    }

    fn redact_error(&self, text: String) -> String {
        match &self.key {
            Some(key) => key.redact_error(text),
            None => text,
        }
    }
}

/// Sleeps in steps, so that a bridge that was suspended does not drop an answer that arrived meanwhile.
async fn sleep_awake(duration: Duration) {
    const STEPS: u32 = 20;
    for _ in 0..STEPS {
        tokio::time::sleep(duration / STEPS).await;
    }
}

/// An error's `user_id` names the account, and results get published.
fn without_account(body: String) -> String {
    if body.contains("\"user_id\"")
        && let Ok(mut parsed) = serde_json::from_str(&body)
        && remove_account(&mut parsed)
    {
        return parsed.to_string();
    }
    body
}

fn remove_account(value: &mut Value) -> bool {
    let Some(members) = value.as_object_mut() else { return false };
    let mut removed = members.shift_remove("user_id").is_some();
    for name in ["error", "metadata"] {
        removed |= members.get_mut(name).is_some_and(remove_account);
    }
    removed
}
