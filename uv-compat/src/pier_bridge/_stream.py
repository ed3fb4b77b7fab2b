"""Requests in, result lines out, as an iterator."""

import threading
from collections.abc import Generator, Iterable, Mapping
from typing import Any

from ._process import BridgeError, Json, Options, Process, encode


def run(requests: Iterable[Mapping[str, Any] | str], options: Options = ()) -> Generator[Json, None, None]:
    """Yields the bridge's line for each request, rejections included. A request is a mapping or a line of JSON.

    `requests` is read lazily, on another thread. Closing the iterator early cancels what is still running.
    """
    if isinstance(requests, str | Mapping):
        raise TypeError("requests is an iterable of requests; put a single one in a list")
    process = Process(options)
    input_errors: list[BaseException] = []

    def feed() -> None:
        try:
            process.feed(map(_as_line, requests))
        except BaseException as error:
            input_errors.append(error)

    feeder = threading.Thread(target=feed, name="pier-bridge stdin", daemon=True)
    feeder.start()
    try:
        yield from process.answers()
        status, stderr = process.wait()
    finally:
        process.stop()
    # Status 1 only repeats what the lines have said.
    if status not in (0, 1):
        raise BridgeError(status, stderr)
    feeder.join()
    # Raised last, so that the results which were paid for come out first.
    if input_errors:
        raise input_errors[0]


def _as_line(request: Mapping[str, Any] | str) -> bytes:
    return request.removesuffix("\n").encode() + b"\n" if isinstance(request, str) else encode(request)
