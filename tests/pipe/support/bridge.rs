//! Runs the binary. Every run is checked for a leaked key, and for anything left in the engine.
//! Every wait has a timeout, so that a hang fails one test.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::NamedTempFile;

use super::request::MODEL;
use super::{Mock, Request, docker};

pub const KEY: &str = "sk-or-v1-canary-5e3c2b1a0f9e8d7c6b5a";
const PATIENCE: Duration = Duration::from_secs(300);

pub struct Bridge {
    pub command: Command,
    endpoint: String,
    route_options: String,
    routes: NamedTempFile,
    patience: Duration,
}

/// One output line.
#[derive(Clone, Debug)]
pub struct Line(pub Value);

pub struct Finished {
    pub lines: Vec<Line>,
    pub stdout: String,
    pub stderr: String,
    pub code: Option<i32>,
}

pub struct Live {
    child: Child,
    stdin: Option<ChildStdin>,
    pub stdout: Option<BufReader<ChildStdout>>,
    stderr: Option<JoinHandle<String>>,
    bridge: Bridge,
}

impl Bridge {
    /// For runs that make no live call: the only route with a key leads to a closed loopback port.
    pub fn offline() -> Self {
        Self::with_endpoint("http://127.0.0.1:9/api/v1")
    }

    pub fn new(mock: &Mock) -> Self {
        Self::with_endpoint(&mock.endpoint)
    }

    pub fn with_endpoint(endpoint: &str) -> Self {
        let mut command = Command::new(assert_cmd::cargo::cargo_bin!("pier-bridge"));
        command.env_remove("OPENROUTER_API_KEY").env("TEST_API_KEY", KEY);
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let route_options = "provider_name = 'Amazon Bedrock'\nmax_prompt_price = 0.5\nmax_completion_price = 2.5\n\
                             api_key_env = 'TEST_API_KEY'";
        Self {
            command,
            endpoint: endpoint.into(),
            route_options: route_options.into(),
            routes: NamedTempFile::new().unwrap(),
            patience: PATIENCE,
        }
    }

    pub fn route_option(mut self, line: &str) -> Self {
        self.route_options = format!("{}\n{line}", self.route_options);
        self
    }

    pub fn only_route_options(self, options: &str) -> Self {
        Self { route_options: options.into(), ..self }
    }

    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<std::ffi::OsStr>>) -> Self {
        self.command.args(args);
        self
    }

    pub fn path(mut self, option: &str, path: impl AsRef<std::path::Path>) -> Self {
        self.command.arg(option).arg(path.as_ref());
        self
    }

    pub fn image(self, image: &str) -> Self {
        self.args(["--image", image])
    }

    pub fn env(mut self, name: &str, value: impl AsRef<std::ffi::OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// How long one wait may take, for a run that needs more than the usual five minutes.
    pub fn patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// In place of the pipe that `Live` reads.
    pub fn stdout(mut self, stdout: impl Into<Stdio>) -> Self {
        self.command.stdout(stdout);
        self
    }

    /// In place of the pipe that `Live` reads.
    pub fn stderr(mut self, stderr: impl Into<Stdio>) -> Self {
        self.command.stderr(stderr);
        self
    }

    /// The request's line, on this bridge's route.
    pub fn line(&self, request: &Request) -> String {
        let mut line = request.to_json();
        if let Some(route) = line["model_route"].as_object_mut() {
            route.entry("endpoint").or_insert(self.endpoint.as_str().into());
        }
        format!("{line}\n")
    }

    pub fn routes_file(&self) -> &std::path::Path {
        let Self { endpoint, route_options, .. } = self;
        let route = format!(
            "[[route]]\nendpoint = '{endpoint}'\nmodel = '{MODEL}'\nprovider = 'amazon-bedrock'\n{route_options}"
        );
        std::fs::write(self.routes.path(), route).unwrap();
        self.routes.path()
    }

    pub fn spawn(mut self) -> Live {
        if !self.command.get_args().any(|argument| argument == "--routes") {
            let routes = self.routes_file().to_owned();
            self.command.arg("--routes").arg(routes);
        }
        let mut child = self.command.stdin(Stdio::piped()).spawn().unwrap();
        // A pipe that a test gave would stay open here, and never end.
        self.command.stdout(Stdio::null()).stderr(Stdio::null());
        let stderr = child.stderr.take().map(|pipe| std::thread::spawn(|| std::io::read_to_string(pipe).unwrap()));
        Live { stdin: child.stdin.take(), stdout: child.stdout.take().map(BufReader::new), stderr, child, bridge: self }
    }

    pub fn feed(self, input: impl Into<Vec<u8>>) -> Finished {
        let (mut live, input) = (self.spawn(), input.into());
        let mut stdin = live.take_stdin();
        std::thread::spawn(move || stdin.write_all(&input));
        live.finish()
    }

    pub fn run<'a>(self, requests: impl IntoIterator<Item = &'a Request>) -> Finished {
        let input: String = requests.into_iter().map(|request| self.line(request)).collect();
        self.feed(input)
    }

    pub fn one(self, request: &Request) -> Line {
        let finished = self.run([request]);
        assert_eq!(finished.lines.len(), 1, "{}", finished.stderr);
        finished.lines[0].clone()
    }
}

impl Live {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn take_stdin(&mut self) -> ChildStdin {
        self.stdin.take().unwrap()
    }

    pub fn send(&mut self, request: &Request) {
        let line = self.bridge.line(request);
        self.write(&line);
    }

    pub fn cancel(&mut self, subject: &str) {
        self.write(&format!("{{\"cancel\":\"{subject}:a:w0\"}}\n"));
    }

    pub fn write(&mut self, text: &str) {
        self.in_time("reading its input", |live| live.stdin.as_mut().unwrap().write_all(text.as_bytes())).unwrap();
    }

    /// Kills a bridge that makes `wait` take too long, which ends that wait, and fails the test.
    pub fn in_time<T>(&mut self, what: &str, wait: impl FnOnce(&mut Self) -> T) -> T {
        let pid = Pid::from_child(&self.child);
        let patience = self.bridge.patience;
        let (waiting, ended) = mpsc::channel::<()>();
        let watchdog = std::thread::spawn(move || {
            let timed_out = ended.recv_timeout(patience) == Err(RecvTimeoutError::Timeout);
            if timed_out {
                let _ = kill_process(pid, Signal::KILL);
            }
            timed_out
        });
        let waited = wait(self);
        drop(waiting);
        assert!(!watchdog.join().unwrap(), "the bridge took more than {patience:?} over {what}");
        waited
    }

    pub fn next(&mut self) -> Line {
        let mut line = String::new();
        self.in_time("its next line", |live| live.stdout.as_mut().unwrap().read_line(&mut line)).unwrap();
        assert!(!line.is_empty(), "stdout ended");
        assert!(!line.contains(KEY));
        Line(serde_json::from_str(&line).unwrap())
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn containers(&self) -> Vec<String> {
        docker::owned_by(self.pid(), "container")
    }

    pub fn wait(&mut self) -> Option<i32> {
        self.in_time("exiting", |live| live.child.wait()).unwrap().code()
    }

    pub fn finish(self) -> Finished {
        let pid = self.pid();
        let finished = self.finish_unchecked();
        assert_eq!(docker::leftovers(pid), [""; 0], "left in the engine; {}", finished.stderr);
        finished
    }

    pub fn finish_unchecked(mut self) -> Finished {
        self.stdin = None;
        let mut stdout = String::new();
        if let Some(mut pipe) = self.stdout.take() {
            self.in_time("its output", |_| pipe.read_to_string(&mut stdout)).unwrap();
        }
        let code = self.wait();
        let stderr = self.stderr.take().map(|reader| reader.join().unwrap()).unwrap_or_default();
        assert!(!stdout.contains(KEY) && !stderr.contains(KEY), "the key leaked");
        let whole_lines = stdout.split_inclusive('\n').filter(|line| line.starts_with('{') && line.ends_with('\n'));
        Finished {
            lines: whole_lines.map(|line| Line(serde_json::from_str(line).unwrap())).collect(),
            stdout,
            stderr,
            code,
        }
    }
}

impl Drop for Live {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Finished {
    pub fn by_subject(&self) -> BTreeMap<String, Line> {
        self.lines.iter().map(|line| (line.subject().to_owned(), line.clone())).collect()
    }

    pub fn endings(&self) -> Vec<&str> {
        self.lines.iter().map(Line::ending).collect()
    }
}

impl std::ops::Index<&str> for Line {
    type Output = Value;

    fn index(&self, key: &str) -> &Value {
        &self.0[key]
    }
}

impl Line {
    pub fn subject(&self) -> &str {
        self["cell_id"].as_str().unwrap().split(':').next().unwrap()
    }

    pub fn detail(&self) -> &str {
        self["outcome"]["detail"].as_str().unwrap_or_default()
    }

    /// The most exact name for the outcome: the reason in its detail, else its cause, else its kind.
    pub fn ending(&self) -> &str {
        let outcome = &self["outcome"];
        let reason = |prefix| self.detail().strip_prefix(prefix).unwrap().split(':').next().unwrap();
        match (outcome["kind"].as_str().unwrap(), outcome["cause"].as_str()) {
            ("candidate_failure", Some("no_submission")) => reason("agent stopped without submitting: "),
            ("infrastructure_failure", Some("enforcement")) => reason("agent loop stopped: "),
            (kind, cause) => cause.unwrap_or(kind),
        }
    }

    #[track_caller]
    pub fn ends(&self, ending: &str) -> &Self {
        assert_eq!(self.ending(), ending, "{}: {}", self["cell_id"], self["outcome"]);
        self
    }

    #[track_caller]
    pub fn artifact(&self, path: &str) -> &str {
        self["artifacts"][path].as_str().unwrap_or_else(|| panic!("no {path}: {}", self["outcome"]))
    }

    #[track_caller]
    pub fn json(&self, path: &str) -> Value {
        serde_json::from_str(self.artifact(path)).unwrap()
    }

    pub fn tool_replies(&self) -> Vec<String> {
        let trajectory = self.json("trajectory.json");
        let replies = trajectory["messages"].as_array().unwrap().iter().filter(|message| message["role"] == "tool");
        replies.map(|message| message["content"].as_str().unwrap().to_owned()).collect()
    }

    /// A file of the run's log directory.
    #[track_caller]
    pub fn log(&self, name: &str) -> &str {
        self.artifact(&format!("logs/exec/{}/{name}", self.json("result.json")["session"].as_str().unwrap()))
    }
}
