//! What known installed agents need. Every profile applies to every run, so that an agent started from a shell or a
//! wrapper script works and is captured too.
//!
//! In these strings, `{session}` is the run's log directory, `{package}` the package's, `{relay}` the relay's origin
//! and `{model}` the route's model.

use super::session::Session;
use crate::contract::Request;
use crate::frames::RELAY_PORT;

pub struct Profile {
    binary: &'static str,
    name: &'static str,
    env: &'static [(&'static str, &'static str)],
    pub files: &'static [(&'static str, &'static str)],
    pub afterwards: Option<PostRunStep>,
    /// Part of the path of the agent's own record of a session. It tells that the agent ran, whatever started it.
    trace: &'static str,
}

pub enum PostRunStep {
    /// Under `~/<directory>`.
    CopyNewest { directory: &'static str, prefix: &'static str, suffixes: &'static [&'static str], to: &'static str },
    /// A shell script.
    Run(&'static str),
}

const DUMMY_KEY: &str = "pier-bridge-relay";

const FOR_ALL: [(&str, &str); 5] = [
    ("PIER_TASK_FILE", "{package}/instruction.md"),
    ("PIER_MODEL", "{model}"),
    ("OPENAI_BASE_URL", "{relay}/v1"),
    ("OPENAI_API_KEY", DUMMY_KEY),
    ("TERM", "xterm-256color"),
];

const CODEX_CONFIG: &str = r#"model_provider = "pier"
model = {quoted model}
# A login shell would replace the image's PATH.
allow_login_shell = false
# Without a network, Codex would wait five seconds for these at exit.
analytics.enabled = false

[model_providers.pier]
name = "pier-bridge relay"
base_url = "{relay}/v1"
env_key = "OPENAI_API_KEY"
wire_api = "responses"
"#;

pub const PROFILES: [Profile; 5] = [
    Profile {
        binary: "mini",
        name: "mini-swe-agent",
        env: &[
            ("MSWEA_CONFIGURED", "true"),
            ("MSWEA_GLOBAL_CONFIG_DIR", "{session}"),
            ("MSWEA_MODEL_NAME", "openai/{model}"),
            ("MSWEA_COST_TRACKING", "ignore_errors"),
            ("LITELLM_LOCAL_MODEL_COST_MAP", "True"),
        ],
        files: &[],
        afterwards: None,
        trace: "/last_mini_run.traj.json",
    },
    Profile {
        binary: "claude",
        name: "claude-code",
        env: &[
            ("CLAUDE_CONFIG_DIR", "{session}/sessions"),
            ("ANTHROPIC_BASE_URL", "{relay}"),
            ("ANTHROPIC_AUTH_TOKEN", DUMMY_KEY),
            ("ANTHROPIC_MODEL", "{model}"),
            ("IS_SANDBOX", "1"),
            ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1"),
        ],
        files: &[],
        afterwards: None,
        trace: "/sessions/projects/",
    },
    Profile {
        binary: "codex",
        name: "codex",
        // Its databases and the skills that it unpacks are no logs, and would add 2 MB to every result.
        env: &[("CODEX_HOME", "{session}"), ("CODEX_SQLITE_HOME", "/scratch/.codex")],
        files: &[("{session}/config.toml", CODEX_CONFIG)],
        afterwards: Some(PostRunStep::Run("test -d {session}/skills/.system && rm -r {session}/skills/.system")),
        trace: "/rollout-",
    },
    Profile {
        binary: "gemini",
        name: "gemini-cli",
        env: &[],
        files: &[],
        afterwards: Some(PostRunStep::CopyNewest {
            directory: ".gemini/tmp",
            prefix: "session-",
            suffixes: &[".json", ".jsonl"],
            to: "{session}/gemini-cli.trajectory.json",
        }),
        trace: "/gemini-cli.trajectory.json",
    },
    Profile {
        binary: "hermes",
        name: "hermes",
        env: &[
            ("HERMES_INFERENCE_PROVIDER", "custom"),
            ("HERMES_INFERENCE_MODEL", "{model}"),
            ("CUSTOM_BASE_URL", "{relay}/v1"),
        ],
        files: &[],
        afterwards: Some(PostRunStep::Run(
            r#"test -d "${HERMES_HOME:-$HOME/.hermes}" && hermes sessions export {session}/hermes-session.jsonl"#,
        )),
        trace: "/hermes-session.jsonl",
    },
];

pub fn agent_name(program: &str) -> &str {
    let binary = program.rsplit('/').next().unwrap_or(program);
    PROFILES.iter().find(|profile| profile.binary == binary).map_or(binary, |profile| profile.name)
}

/// A known agent keeps its name when a shell only hands it the task, as in `sh -c 'exec claude < task'`.
pub fn name_in(argv: &[String]) -> &str {
    let started = match argv {
        [shell, option, script, ..] if ["sh", "bash"].contains(&agent_name(shell)) && option == "-c" => {
            script.strip_prefix("exec ").and_then(|rest| rest.split_whitespace().next())
        }
        _ => None,
    };
    let known = started.map(agent_name).filter(|name| PROFILES.iter().any(|profile| profile.name == *name));
    known.unwrap_or_else(|| agent_name(&argv[0]))
}

/// The agents that left their own record among these log files.
pub fn traced_agents<'a>(paths: impl Iterator<Item = &'a str> + Clone) -> impl Iterator<Item = &'static str> {
    let has_trace = move |profile: &&Profile| paths.clone().any(|path| path.contains(profile.trace));
    PROFILES.iter().filter(has_trace).map(|profile| profile.name)
}

/// What fills the placeholders.
pub struct Blanks<'a> {
    session: String,
    package: String,
    model: &'a str,
}

impl<'a> Blanks<'a> {
    pub fn new(request: &'a Request, session: &Session) -> Self {
        Self { session: session.directory(), package: request.places().package, model: &request.route.model }
    }

    pub fn env(&self) -> Vec<(String, String)> {
        let variables = FOR_ALL.iter().chain(PROFILES.iter().flat_map(|profile| profile.env));
        variables.map(|(name, value)| (name.to_string(), self.fill(value))).collect()
    }

    /// The model's name goes in last, so that nothing in it is taken for a placeholder.
    pub fn fill(&self, template: &str) -> String {
        let text = template
            .replace("{session}", &self.session)
            .replace("{package}", &self.package)
            .replace("{relay}", &format!("http://127.0.0.1:{RELAY_PORT}"));
        if text.contains("{quoted model}") {
            return text.replace("{quoted model}", &toml::Value::from(self.model).to_string());
        }
        text.replace("{model}", self.model)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_agent_is_named_after_its_program() {
        let cases: [(&[&str], &str); 5] = [
            (&["/opt/bin/mini", "--yolo"], "mini-swe-agent"),
            (&["own-agent"], "own-agent"),
            (&["/bin/sh", "-c", "exec claude -p < task"], "claude-code"),
            (&["sh", "-c", "exec own-agent"], "sh"),
            (&["bash", "-c", "echo claude"], "bash"),
        ];
        for (argv, name) in cases {
            assert_eq!(name_in(&argv.iter().map(|word| word.to_string()).collect::<Vec<_>>()), name);
        }
    }

    #[test]
    fn a_models_name_stays_text() {
        let model = "a\"\n{relay}{model}";
        let blanks = Blanks { session: "/s".into(), package: "/p".into(), model };
        assert_eq!(blanks.fill("{session} {package} {model}"), format!("/s /p {model}"));
        let config: toml::Table = blanks.fill(CODEX_CONFIG).parse().unwrap();
        assert_eq!(config["model"].as_str(), Some(model));
    }
}
