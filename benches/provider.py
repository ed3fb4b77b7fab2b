"""A scripted provider on loopback that costs as little CPU as it can, since it shares the machine.

The task is the script: `bench turns=30 latency_ms=0 fail_once=0 commands=<hex>` runs 30 commands and submits.
Under `/caching` it takes the time to count tokens and keep a prompt cache.
"""

import contextlib
import json
import re
import socket
import threading
import time

import cache

SCRIPT = re.compile(rb"bench turns=(\d+) latency_ms=(\d+) fail_once=(\d) commands=([0-9a-f]*)")
CALL_ID = b'"turn_'
REFUSAL = b'{"error": {"code": 401, "message": "scripted"}}'

refused_scripts: set[bytes] = set()


def tool_call(body: bytes, turn: int, turns: int, command: str) -> tuple[str, dict[str, str]]:
    if b'"run_command"' in body:
        return ("run_command", {"command": command}) if turn < turns else ("submit_output", {"summary": "done"})
    if b'"submit_output"' in body:
        return "submit_output", {"source": "answer = 42\n"}
    return "bash", {"command": command if turn < turns else "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"}


def answer(body: bytes, *, caching: bool) -> tuple[bytes, float]:
    """The response, and the seconds to wait with it."""
    script = SCRIPT.search(body)
    assert script, "the task is not a script"
    last = body.rfind(CALL_ID)
    turn = 0 if last < 0 else int(body[last + len(CALL_ID) :].split(b'"', 1)[0]) + 1
    turns = int(script[1])
    if turn == turns and script[3] == b"1" and script[0] not in refused_scripts:
        refused_scripts.add(script[0])
        return b"HTTP/1.1 401 Unauthorized\r\nContent-Length: %d\r\n\r\n%s" % (len(REFUSAL), REFUSAL), 0
    commands = bytes.fromhex(script[4].decode()).decode().split("\0")
    name, arguments = tool_call(body, turn, turns, commands[turn % len(commands)])
    call = {"id": f"turn_{turn}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    choice = {"finish_reason": "tool_calls", "message": {"role": "assistant", "content": "", "tool_calls": [call]}}
    usage = cache.bill(body) if caching else {"prompt_tokens": 100, "completion_tokens": 10, "cost": 0.0001}
    model = cache.MODEL if caching else "scripted"
    reply = json.dumps({"model": model, "provider": "Scripted", "choices": [choice], "usage": usage}).encode()
    return b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(reply), reply), int(script[2]) / 1000


def converse(connection: socket.socket) -> None:
    with connection, connection.makefile("rb") as reader, contextlib.suppress(ConnectionError):
        length, caching = 0, False
        while line := reader.readline():
            if line.startswith(b"POST "):
                caching = line.startswith(b"POST /caching")
            elif line.lower().startswith(b"content-length:"):
                length = int(line[15:])
            elif line == b"\r\n":
                response, latency = answer(reader.read(length), caching=caching)
                if latency:
                    time.sleep(latency)
                connection.sendall(response)


def main() -> None:
    server = socket.create_server(("127.0.0.1", 0), backlog=1024)
    print(server.getsockname()[1], flush=True)
    while True:
        threading.Thread(target=converse, args=(server.accept()[0],), daemon=True).start()


if __name__ == "__main__":
    main()
