//! A scripted provider on loopback. It pads, chunks and fails in the ways that OpenRouter's documentation describes.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::{Value, json};

use super::request::MODEL;

pub const COST: f64 = 0.001;

#[derive(Clone)]
pub struct Call {
    pub path: String,
    pub headers: HashMap<String, String>,
    pub body: Value,
    /// The first line of the first user message.
    pub subject: String,
    /// How many earlier calls had this subject.
    pub turn: usize,
}

impl Call {
    /// How many replies the conversation holds. Unlike `turn`, it is the same when a call is sent again.
    pub fn replies(&self) -> usize {
        self.body["messages"].as_array().unwrap().iter().filter(|message| message["role"] == "assistant").count()
    }
}

#[derive(Clone)]
pub enum Reply {
    Json(Value),
    /// A status line's tail with any more headers, and a body.
    Raw(&'static str, Vec<u8>),
    /// Padding for this long, and then the reply.
    After(Duration, Box<Reply>),
    /// Padding until the client leaves.
    Stall,
    /// The connection closes in the middle of the body.
    Cut,
    /// The connection closes without a word.
    Hangup,
}

impl From<Value> for Reply {
    fn from(body: Value) -> Self {
        Self::Json(body)
    }
}

impl Reply {
    pub fn error(status: &'static str, message: &str) -> Self {
        Self::Raw(status, json!({"error": {"message": message}, "user_id": "user_account"}).to_string().into())
    }

    /// An error that only its type explains.
    pub fn typed_error(status: &'static str, error_type: &str) -> Self {
        let error = json!({"message": "Provider returned error", "metadata": {"error_type": error_type}});
        Self::Raw(status, json!({"error": error}).to_string().into())
    }

    /// The same JSON reply, with bytes that no serializer would write in place of the text `"MARK"`.
    pub fn spliced(self, bytes: impl AsRef<[u8]>) -> Self {
        let Self::Json(body) = self else { panic!("not JSON") };
        let text = body.to_string();
        let (before, after) = text.split_once("\"MARK\"").unwrap();
        Self::Raw("200 OK", [before.as_bytes(), bytes.as_ref(), after.as_bytes()].concat())
    }

    pub fn after_ms(self, milliseconds: u64) -> Self {
        Self::After(Duration::from_millis(milliseconds), Box::new(self))
    }

    /// Sets a member of a JSON reply, by a path with dots.
    pub fn with(mut self, path: &str, value: impl Into<Value>) -> Self {
        let Self::Json(body) = &mut self else { panic!("not JSON") };
        let member = path.split('.').fold(body, |member, key| match key.parse::<usize>() {
            Ok(index) => &mut member[index],
            Err(_) => &mut member[key],
        });
        *member = value.into();
        self
    }
}

pub fn call(name: &str, arguments: Value) -> Value {
    let arguments = arguments.as_str().map_or(arguments.to_string(), str::to_owned);
    json!({"type": "function", "function": {"name": name, "arguments": arguments}})
}

/// A chat completion with these tool calls.
pub fn completion(calls: impl IntoIterator<Item = Value>) -> Reply {
    let mut calls: Vec<_> = calls.into_iter().collect();
    calls.iter_mut().enumerate().for_each(|(index, call)| call["id"] = format!("call_{index}").into());
    Reply::Json(json!({
        "id": "scripted-not-a-model",
        "object": "chat.completion",
        "created": 1,
        "system_fingerprint": null,
        "model": MODEL,
        "provider": "Amazon Bedrock",
        "choices": [{
            "index": 0,
            "finish_reason": "tool_calls",
            "native_finish_reason": "tool_use",
            "message": {"role": "assistant", "content": null, "refusal": null, "tool_calls": calls},
        }],
        "usage": {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110, "cost": COST, "is_byok": false},
    }))
}

/// A response of Anthropic's own API that thinks, and then calls a tool.
pub fn thinking_message(tool: &str, input: Value) -> Reply {
    Reply::Json(json!({
        "id": "scripted-not-a-model",
        "type": "message",
        "role": "assistant",
        "model": "claude-dated-20270101",
        "content": [
            {"type": "thinking", "thinking": "Scripted thought.", "signature": "scripted-signature"},
            {"type": "tool_use", "id": "toolu_1", "name": tool, "input": input},
        ],
        "stop_reason": "tool_use",
        "stop_sequence": null,
        "usage": {"input_tokens": 10, "cache_read_input_tokens": 50, "cache_creation_input_tokens": 40, "output_tokens": 10},
    }))
}

pub fn answer(source: &str) -> Reply {
    completion([call("submit_output", json!({"source": source}))])
}

pub fn run(command: &str) -> Reply {
    completion([call("run_command", json!({"command": command}))])
}

pub fn submit() -> Reply {
    completion([call("submit_output", json!({"summary": "done"}))])
}

#[derive(Clone)]
pub struct Mock {
    pub endpoint: String,
    calls: Arc<Mutex<Vec<Call>>>,
}

impl Mock {
    pub fn new(script: impl Fn(&Call) -> Reply + Send + Sync + 'static) -> Self {
        Self::start(None, script)
    }

    pub fn always(reply: Reply) -> Self {
        Self::new(move |_| reply.clone())
    }

    /// Each subject's replies in turn, and then a submission.
    pub fn scripted(scripts: impl IntoIterator<Item = (impl ToString, Vec<Reply>)>) -> Self {
        let scripts: HashMap<_, _> =
            scripts.into_iter().map(|(subject, replies)| (subject.to_string(), replies)).collect();
        Self::new(move |call| scripts[&call.subject].get(call.turn).cloned().unwrap_or_else(submit))
    }

    pub fn start(tls: Option<rustls::ServerConfig>, script: impl Fn(&Call) -> Reply + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let scheme = if tls.is_some() { "https" } else { "http" };
        let mock =
            Self { endpoint: format!("{scheme}://{}/api/v1", listener.local_addr().unwrap()), calls: Arc::default() };
        let (shared, tls) = (Arc::new((mock.clone(), script)), tls.map(Arc::new));
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let (shared, tls) = (shared.clone(), tls.clone());
                socket.set_nodelay(true).unwrap();
                std::thread::spawn(move || match tls {
                    Some(tls) => {
                        let session = rustls::ServerConnection::new(tls).unwrap();
                        shared.0.converse(rustls::StreamOwned::new(session, socket), &shared.1)
                    }
                    None => shared.0.converse(socket, &shared.1),
                });
            }
        });
        mock
    }

    pub fn calls(&self) -> Vec<Call> {
        self.calls.lock().unwrap().clone()
    }

    pub fn count(&self) -> usize {
        self.calls.lock().unwrap().len()
    }

    pub fn calls_of(&self, subject: &str) -> Vec<Call> {
        self.calls.lock().unwrap().iter().filter(|call| call.subject == subject).cloned().collect()
    }

    fn converse(&self, connection: impl Read + Write, script: &impl Fn(&Call) -> Reply) -> io::Result<()> {
        let mut connection = BufReader::new(connection);
        loop {
            let head: Vec<_> =
                connection.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let Some(path) = head.first().and_then(|line| line.split(' ').nth(1)) else { return Ok(()) };
            let headers = head.iter().filter_map(|line| line.split_once(": "));
            let headers: HashMap<_, _> = headers.map(|(name, value)| (name.to_lowercase(), value.to_owned())).collect();
            let mut body = vec![0; headers.get("content-length").map_or(0, |length| length.parse().unwrap())];
            connection.read_exact(&mut body)?;
            let body: Value = serde_json::from_slice(&body).unwrap_or_default();
            let subject = subject(&body).unwrap_or_default().to_owned();
            let mut calls = self.calls.lock().unwrap();
            let turn = calls.iter().filter(|call| call.subject == subject).count();
            let call = Call { path: path.into(), headers, body, subject, turn };
            calls.push(call.clone());
            drop(calls);
            send(connection.get_mut(), script(&call), Duration::ZERO)?;
        }
    }
}

fn subject(body: &Value) -> Option<&str> {
    let messages = body["messages"].as_array().or(body["input"].as_array())?;
    let task = &messages.iter().find(|message| message["role"] == "user")?["content"];
    task.as_str().or(task[0]["text"].as_str())?.lines().next()
}

fn send(connection: &mut impl Write, reply: Reply, delay: Duration) -> io::Result<()> {
    let chunk = |connection: &mut dyn Write, bytes: &[u8]| {
        connection.write_all(&[format!("{:x}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat())?;
        connection.flush()
    };
    let (body, delay) = match reply {
        Reply::After(delay, reply) => return send(connection, *reply, delay),
        Reply::Hangup => return Err(io::ErrorKind::ConnectionAborted.into()),
        Reply::Raw(status, body) => {
            std::thread::sleep(delay);
            let head = format!("HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n", body.len());
            return connection.write_all(&[head.as_bytes(), &body].concat()).and_then(|()| connection.flush());
        }
        Reply::Json(body) => (Some(body), delay),
        Reply::Stall => (None, Duration::MAX),
        Reply::Cut => (None, delay),
    };
    connection.write_all(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\nX-Generation-Id: gen-scripted\r\n\r\n")?;
    chunk(connection, b"\n         \n")?;
    let pause = Duration::from_millis(50);
    for _ in 0..delay.as_millis() / pause.as_millis() {
        std::thread::sleep(pause);
        chunk(connection, b"\n         \n")?;
    }
    let Some(body) = body else {
        chunk(connection, br#"{"id": "gen-"#)?;
        return Err(io::ErrorKind::ConnectionAborted.into());
    };
    chunk(connection, body.to_string().as_bytes()).and_then(|()| chunk(connection, b""))
}
