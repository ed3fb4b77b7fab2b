"""The engine's own cost of a sandbox: create, upload, start and remove, on its socket with no client in between."""

import http.client
import io
import json
import socket
import subprocess
import tarfile
import time

from harness import IMAGE


def call(address: str, method: str, path: str, body: bytes | None = None) -> bytes:
    connection = http.client.HTTPConnection("docker")
    connection.sock = socket.socket(socket.AF_UNIX)
    connection.sock.connect(address)
    connection.request(method, path, body, {"Content-Type": "application/json"})
    response = connection.getresponse()
    answer = response.read()
    connection.close()
    assert response.status < 300, answer
    return answer


def seconds_per_sandbox(tree: dict[str, str], count: int) -> float:
    context = ["docker", "context", "inspect", "--format", "{{.Endpoints.docker.Host}}"]
    address = subprocess.check_output(context, text=True).strip().removeprefix("unix://")
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for path, text in tree.items():
            entry = tarfile.TarInfo(path)
            entry.size = len(text)
            tar.addfile(entry, io.BytesIO(text.encode()))
    container = {
        "Image": IMAGE,
        "Cmd": ["sleep", "60"],
        "NetworkDisabled": True,
        "Volumes": {"/workspace": {}},
        "HostConfig": {"NetworkMode": "none", "LogConfig": {"Type": "none"}},
    }
    started = time.perf_counter()
    for _ in range(count):
        path = (
            "/containers/"
            + json.loads(call(address, "POST", "/containers/create", json.dumps(container).encode()))["Id"]
        )
        call(address, "PUT", f"{path}/archive?path=/workspace", archive.getvalue())
        call(address, "POST", f"{path}/start")
        call(address, "DELETE", f"{path}?force=1&v=1")
    return (time.perf_counter() - started) / count
