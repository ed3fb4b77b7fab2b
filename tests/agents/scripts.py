"""How each real agent is started, and what the scripted model has it do: read the task, then edit a file."""

import json
from dataclasses import dataclass, field

from provider import Turn

PROMPT = "Do the task in /workspace/instruction.md"
READ = "cat /workspace/instruction.md"
EDIT = "sed -i 's/hello/hello world/' greeting.txt"
PATCH = "*** Begin Patch\n*** Update File: greeting.txt\n@@\n-hello\n+hello world\n*** End Patch\n"
GREETING = "/submission/worktree/greeting.txt"

MINI = ["mini", "--yolo", "--exit-immediately", "--task", PROMPT]
CLAUDE = ["claude", "-p", PROMPT, "--dangerously-skip-permissions"]
CODEX = ["codex", "exec", "--dangerously-bypass-approvals-and-sandbox", "--skip-git-repo-check", PROMPT]
HERMES = ["hermes", "--oneshot", PROMPT]

CLAUDE_MODEL, OPENAI_MODEL, OTHER_MODEL = "anthropic/claude-sonnet-5.5", "openai/gpt-6.1-sol", "qwen/qwen3.8-27b"
CODEX_REMOVED = {"field client_metadata", "field parallel_tool_calls", "field store"}


@dataclass(frozen=True)
class Script:
    name: str
    argv: list[str]
    model: str
    turns: list[Turn]
    # A pattern for the agent's own record, in the session's directory.
    record: str
    # All that the relay may take out of the agent's requests.
    removed: set[str] = field(default_factory=set)
    returns_reasoning: bool = True


SCRIPTS = {
    "mini": Script(
        "mini-swe-agent",
        MINI,
        CLAUDE_MODEL,
        [
            Turn("I read the task.", "bash", {"command": READ}),
            Turn("I edit the file.", "bash", {"command": EDIT}),
            Turn("I am done.", "bash", {"command": "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"}),
        ],
        "last_mini_run.traj.json",
    ),
    "claude": Script(
        "claude-code",
        [*CLAUDE, "--disallowedTools", "WebSearch,WebFetch"],
        CLAUDE_MODEL,
        [
            Turn("I read the task.", "Bash", {"command": READ}),
            Turn("I read the file.", "Read", {"file_path": GREETING}),
            Turn("I edit it.", "Edit", {"file_path": GREETING, "old_string": "hello", "new_string": "hello world"}),
            Turn("I am done."),
        ],
        "sessions/projects/*/*.jsonl",
        {"field context_management", "field metadata"},
    ),
    # For a model that it knows, Codex offers one tool that runs JavaScript, inside the conversation.
    "codex": Script(
        "codex",
        CODEX,
        OPENAI_MODEL,
        [
            Turn("I read the task.", "exec", f"text(await tools.exec_command({json.dumps({'cmd': READ})}))"),
            Turn("I edit the file.", "exec", f"text(await tools.apply_patch({json.dumps(PATCH)}))"),
            Turn("I am done."),
        ],
        "sessions/*/*/*/rollout-*.jsonl",
        CODEX_REMOVED,
    ),
    # For any other it offers a shell, where `apply_patch` has to be on the PATH, and web search.
    "codex-other-model": Script(
        "codex",
        CODEX,
        OTHER_MODEL,
        [
            Turn("I read the task.", "exec_command", {"cmd": READ}),
            Turn("I edit the file.", "exec_command", {"cmd": f"true && apply_patch '{PATCH}'"}),
            Turn("I am done."),
        ],
        "sessions/*/*/*/rollout-*.jsonl",
        {*CODEX_REMOVED, "tool web_search"},
    ),
    "hermes": Script(
        "hermes",
        HERMES,
        CLAUDE_MODEL,
        [
            Turn("I read the task.", "terminal", {"command": READ}),
            Turn("I edit it.", "patch", {"path": GREETING, "old_string": "hello", "new_string": "hello world"}),
            Turn("I am done."),
        ],
        "hermes-session.jsonl",
        # It does not read `reasoning_details` from a stream.
        returns_reasoning=False,
    ),
}
