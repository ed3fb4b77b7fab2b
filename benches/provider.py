"""A scripted provider on loopback that costs as little CPU as it can, since it shares the machine.

The task is the script: `bench turns=30 latency_ms=0 command=<hex>` runs the command 30 times and then submits.
"""

import asyncio
import json
import re

SCRIPT = re.compile(rb"bench turns=(\d+) latency_ms=(\d+) command=([0-9a-f]*)")
CALL_ID = b'"turn_'


def tool_call(body: bytes, turn: int, turns: int, command: str) -> tuple[str, dict[str, str]]:
    if b'"run_command"' in body:
        return ("run_command", {"command": command}) if turn < turns else ("submit_output", {"summary": "done"})
    if b'"submit_output"' in body:
        return "submit_output", {"source": "answer = 42\n"}
    return "bash", {"command": command if turn < turns else "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"}


async def answer(body: bytes) -> bytes:
    script = SCRIPT.search(body)
    assert script, "the task is not a script"
    last = body.rfind(CALL_ID)
    turn = 0 if last < 0 else int(body[last + len(CALL_ID) :].split(b'"', 1)[0]) + 1
    name, arguments = tool_call(body, turn, int(script[1]), bytes.fromhex(script[3].decode()).decode())
    if int(script[2]):
        await asyncio.sleep(int(script[2]) / 1000)
    call = {"id": f"turn_{turn}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    choice = {"finish_reason": "tool_calls", "message": {"role": "assistant", "content": "", "tool_calls": [call]}}
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "cost": 0.0001}
    return json.dumps({"model": "scripted", "provider": "Scripted", "choices": [choice], "usage": usage}).encode()


async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while True:
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            body = await answer(await reader.readexactly(int(head.split(b"content-length:")[1].split(b"\r")[0])))
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
    except (asyncio.IncompleteReadError, ConnectionError):
        writer.close()


async def main() -> None:
    server = await asyncio.start_server(converse, "127.0.0.1", 0, backlog=1024, limit=1 << 20)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
