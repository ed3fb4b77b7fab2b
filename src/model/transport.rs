//! One POST: no retry, no redirect, no proxy from the environment, and one deadline for all of it.

use std::sync::OnceLock;
use std::time::Duration;

use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderValue};
use secrecy::{ExposeSecret, SecretString};

use super::api::Api;
use super::guard;
use super::routes::{Kind, Route};
use crate::contract::{CallLimits, Fault};
use crate::evidence::Answer;

/// A shorter key is a local server's placeholder, and could be any word of a file.
const MIN_SECRET_BYTES: usize = 16;

/// A response states its cost at its end, so reading goes this far past the limit.
const OVERREAD_BYTES: usize = 4 << 20;

pub struct Key(SecretString);

impl Key {
    pub fn from_env(variable: &str) -> Result<Self, String> {
        let value = std::env::var(variable).unwrap_or_default();
        // A key that was read from a file often ends in a newline.
        match value.trim() {
            "" => Err(format!("{variable} is not set; export the route's API key there, or use --replay")),
            key if key.bytes().all(|byte| byte.is_ascii_graphic()) => Ok(Self(key.into())),
            _ => Err(format!("{variable} holds a space or a character that no API key has")),
        }
    }

    pub fn is_in(&self, bytes: &[u8]) -> bool {
        let key = self.0.expose_secret().as_bytes();
        key.len() >= MIN_SECRET_BYTES && memchr::memmem::find(bytes, key).is_some()
    }

    /// A provider can echo the key. In an error, where nothing else depends on the text, even a short one goes.
    pub fn redact(&self, text: String, is_error: bool) -> String {
        let key = self.0.expose_secret();
        if key.len() < MIN_SECRET_BYTES && !is_error {
            return text;
        }
        text.replace(key, "[key]").replace(&key.replace('/', "\\/"), "[key]")
    }
}

/// `generation_id` is set as soon as the headers arrive, since it is the only handle on a call that then breaks.
pub async fn post(
    route: &Route,
    api: Api,
    body: Vec<u8>,
    limits: &CallLimits,
    generation_id: &OnceLock<String>,
) -> Answer {
    let (client, key) = match (route.client.get_or_init(|| client(route)), route.key()) {
        (Ok(client), Ok(key)) => (client, key),
        (Err(why), _) => return Answer::Unreachable { why: why.clone() },
        (_, Err(why)) => return Answer::Unreachable { why },
    };
    let redact = |text: String, is_error| key.iter().fold(text, |text, key| key.redact(text, is_error));
    let mut request = client.post(format!("{}{}", route.endpoint.trim_end_matches('/'), api.shape().path)).body(body);
    if let Some(Key(key)) = &key {
        request = request.bearer_auth(key.expose_secret());
    }
    if api == Api::Responses && route.kind == Kind::OpenRouter {
        // The only way to learn this API's provider.
        request = request.header("X-OpenRouter-Metadata", "enabled");
    }
    let exchange = async {
        let mut response = request.send().await?;
        if let Some(id) = response.headers().get("x-generation-id").and_then(|id| id.to_str().ok()) {
            generation_id.get_or_init(|| redact(id.chars().take(200).collect(), false));
        }
        let mut body = Vec::new();
        // For a refusal, the status alone says that nothing was billed.
        let is_refusal = response.status().is_client_error();
        while body.len() <= limits.max_response_bytes + OVERREAD_BYTES
            && let Some(chunk) =
                response.chunk().await.or_else(|error| if is_refusal { Ok(None) } else { Err(error) })?
        {
            body.extend_from_slice(&chunk);
        }
        Ok::<_, reqwest::Error>((response.status().as_u16(), body))
    };
    let broken = |fault, why| Answer::Broken { fault, why };
    match tokio::time::timeout(Duration::from_secs_f64(limits.request_timeout_s), exchange).await {
        Err(_) => broken(Fault::TransportFailure, "no whole response came within agent.request_timeout_s".into()),
        Ok(Err(error)) => {
            let never_sent = error.is_connect() || error.is_builder();
            let why = redact(format!("{:#}", anyhow::Error::new(error.without_url())), true);
            if never_sent { Answer::Unreachable { why } } else { broken(Fault::TransportFailure, why) }
        }
        Ok(Ok((200, body))) if body.len() > limits.max_response_bytes => {
            Answer::Oversized { outline: guard::outline(&redact(String::from_utf8_lossy(&body).into_owned(), false)) }
        }
        Ok(Ok((200, body))) => match String::from_utf8(body) {
            Ok(body) => Answer::Http { status: 200, body: without_account(redact(body, false)) },
            Err(_) => broken(Fault::ProviderResponse, "the response is not UTF-8".into()),
        },
        Ok(Ok((status, body))) => {
            let mut body = without_account(redact(String::from_utf8_lossy(&body).into_owned(), true));
            body.truncate(body.floor_char_boundary(limits.max_response_bytes));
            Answer::Http { status, body }
        }
    }
}

/// An error's `user_id` names the account, and results get published.
fn without_account(body: String) -> String {
    fn strip(value: &mut serde_json::Value) -> bool {
        let Some(members) = value.as_object_mut() else { return false };
        let stripped = members.shift_remove("user_id").is_some();
        ["error", "metadata"].into_iter().fold(stripped, |any, key| members.get_mut(key).is_some_and(strip) | any)
    }
    if body.contains("\"user_id\"")
        && let Ok(mut parsed) = serde_json::from_str(&body)
        && strip(&mut parsed)
    {
        return parsed.to_string();
    }
    body
}

fn client(route: &Route) -> Result<reqwest::Client, String> {
    let mut headers = HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static("application/json"))]);
    // Otherwise an old answer can be served without a word.
    headers.insert("x-openrouter-cache", HeaderValue::from_static("false"));
    let mut builder = reqwest::Client::builder()
        .user_agent(concat!("pier-bridge/", env!("CARGO_PKG_VERSION")))
        .default_headers(headers)
        .retry(reqwest::retry::never())
        .redirect(reqwest::redirect::Policy::none())
        .no_proxy()
        .connect_timeout(Duration::from_secs(20))
        // Shorter than servers keep an idle connection: a call on one that is just closing would have an unknown cost.
        .pool_idle_timeout(Duration::from_secs(4));
    if route.endpoint.starts_with("http://") && route.proxy.is_none() {
        // No certificates are needed, and a machine may have none.
        builder = builder.tls_certs_only([]);
    }
    let build = || match &route.proxy {
        Some(proxy) => builder.proxy(reqwest::Proxy::all(proxy)?).build(),
        None => builder.build(),
    };
    build().map_err(|error| format!("cannot set up HTTPS: {:#}", anyhow::Error::new(error.without_url())))
}
