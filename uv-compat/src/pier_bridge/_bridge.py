"""One long-lived child, shared between threads: each request gets a future of its line."""

import threading
from collections.abc import Mapping
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, Self

from ._process import BridgeError, Json, Options, Process, encode


class Bridge:
    """`submit` and `cancel` never wait for the child."""

    def __init__(self, options: Options = ()) -> None:
        self._process = Process(options)
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._lines_sent = 0
        # By cell, then by line number, oldest first. A cell is None where the request names none.
        self._waiting: dict[str | None, dict[int, Future[Json]]] = {}
        self._cell_of_line: dict[int, str | None] = {}
        self._ending: tuple[int, str] | None = None
        lines = iter(self._outbox.get, None)
        threading.Thread(target=self._process.feed, args=[lines], name="pier-bridge stdin", daemon=True).start()
        self._reader = threading.Thread(target=self._read, name="pier-bridge stdout", daemon=True)
        self._reader.start()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def error(self) -> BridgeError | None:
        """How the child ended, once it has. Nothing is sent after that."""
        return BridgeError(*self._ending) if self._ending else None

    def submit(self, request: Mapping[str, Any]) -> Future[Json]:
        """The future gives the result line or the rejection, and raises `BridgeError` if the child ends first."""
        if self._process.inherited:
            raise RuntimeError("this Bridge was started before a fork; use it in that process, or start another here")
        if request.keys() == {"cancel"}:
            raise ValueError("a cancel gets no answer; send it with Bridge.cancel")
        line, cell = encode(request), request.get("cell_id")
        cell = cell if isinstance(cell, str) else None
        future: Future[Json] = Future()
        # Rules out `Future.cancel`, which would drop the result and not stop the spending.
        future.set_running_or_notify_cancel()
        with self._lock:
            if error := self.error:
                future.set_exception(error)
            else:
                number = self._send(line)
                self._cell_of_line[number] = cell
                self._waiting.setdefault(cell, {})[number] = future
        return future

    def cancel(self, cell_id: str) -> None:
        """Ends a queued or running trial. Its future still gives a result, with what was spent."""
        with self._lock:
            if cell_id in self._waiting:
                self._send(encode({"cancel": cell_id}))

    def close(self) -> None:
        """Cancels what still runs. When this returns, the child is gone and every future is done."""
        self._process.stop()
        self._reader.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send(self, line: bytes) -> int:
        self._outbox.put(line)
        self._lines_sent += 1
        return self._lines_sent

    def _read(self) -> None:
        try:
            for answer in self._process.answers():
                self._claim(answer).set_result(answer)
        finally:
            self._outbox.put(None)
            self._process.stop()
            ending = self._process.wait()
            with self._lock:
                self._ending, waiting, self._waiting = ending, self._waiting, {}
            for futures in waiting.values():
                for future in futures.values():
                    future.set_exception(BridgeError(*ending))

    def _claim(self, answer: Json) -> Future[Json]:
        with self._lock:
            # A rejection names its line. A result belongs to the oldest unanswered line of its cell.
            number = answer.get("line") or next(iter(self._waiting[answer["cell_id"]]))
            cell = self._cell_of_line.pop(number)
            future = self._waiting[cell].pop(number)
            if not self._waiting[cell]:
                del self._waiting[cell]
            return future
