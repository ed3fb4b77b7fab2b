"""A scripted provider on loopback that costs as little CPU as it can, since it shares the machine.

The task is the script: `bench turns=30 latency_ms=0 command=<hex>` runs the command 30 times and then submits.
"""

import contextlib
import json
import re
import socket
import threading
import time

SCRIPT = re.compile(rb"bench turns=(\d+) latency_ms=(\d+) command=([0-9a-f]*)")
CALL_ID = b'"turn_'


def tool_call(body: bytes, turn: int, turns: int, command: str) -> tuple[str, dict[str, str]]:
    if b'"run_command"' in body:
        return ("run_command", {"command": command}) if turn < turns else ("submit_output", {"summary": "done"})
    if b'"submit_output"' in body:
        return "submit_output", {"source": "answer = 42\n"}
    return "bash", {"command": command if turn < turns else "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"}


def answer(body: bytes) -> tuple[bytes, float]:
    """The response, and the seconds to wait with it."""
    script = SCRIPT.search(body)
    assert script, "the task is not a script"
    last = body.rfind(CALL_ID)
    turn = 0 if last < 0 else int(body[last + len(CALL_ID) :].split(b'"', 1)[0]) + 1
    name, arguments = tool_call(body, turn, int(script[1]), bytes.fromhex(script[3].decode()).decode())
    call = {"id": f"turn_{turn}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    choice = {"finish_reason": "tool_calls", "message": {"role": "assistant", "content": "", "tool_calls": [call]}}
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "cost": 0.0001}
    reply = json.dumps({"model": "scripted", "provider": "Scripted", "choices": [choice], "usage": usage}).encode()
    return b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(reply), reply), int(script[2]) / 1000


def converse(connection: socket.socket) -> None:
    with connection, connection.makefile("rb") as reader, contextlib.suppress(ConnectionError):
        length = 0
        while line := reader.readline():
            if line.lower().startswith(b"content-length:"):
                length = int(line[15:])
            elif line == b"\r\n":
                response, latency = answer(reader.read(length))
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
