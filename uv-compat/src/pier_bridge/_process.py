"""Finds, starts and stops the binary."""

import contextlib
import importlib.metadata
import json
import logging
import os
import shutil
import subprocess
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, cast

Json = dict[str, Any]
Options = Sequence[str | os.PathLike[str]]

_NAME = "pier-bridge"
# The bridge exits within 5 s of a signal.
_STOP_TIMEOUT_S = 10
_STDERR_LINES_KEPT = 100
_log = logging.getLogger("pier_bridge")


class BridgeError(RuntimeError):
    """The bridge ended without answering. What its unanswered trials cost is unknown."""

    def __init__(self, status: int, stderr: str) -> None:
        super().__init__(status, stderr)
        self.status = status
        self.stderr = stderr

    def __str__(self) -> str:
        ending = f"was killed by signal {-self.status}" if self.status < 0 else f"exited with status {self.status}"
        return f"{_NAME} {ending}; its stderr: {self.stderr or '(empty)'}"


def binary() -> str:
    """The path of the binary that was installed with this module, or else of the one on PATH."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        for file in importlib.metadata.files(_NAME) or ():
            if file.name == _NAME and os.path.isfile(path := str(file.locate())):
                return os.path.realpath(path)
    if found := shutil.which(_NAME):
        return found
    raise FileNotFoundError(f"the {_NAME} binary is neither beside this module nor on PATH; install the wheel again")


def identity(options: Options = ()) -> Json:
    """The `BridgeIdentity` of a bridge with these options."""
    return ask(options, "identity")


def ask(options: Options, subcommand: str, lines: Iterable[bytes] = ()) -> Json:
    """The one line that a subcommand prints."""
    process = Process([*arguments(options), subcommand], log_stderr=False)
    try:
        process.feed(lines)
        answers = list(process.answers())
        status, stderr = process.wait()
    finally:
        process.stop()
    if not answers:
        raise BridgeError(status, stderr)
    return answers[0]


def encode(message: Mapping[str, Any]) -> bytes:
    return json.dumps(dict(message), separators=(",", ":"), allow_nan=False).encode() + b"\n"


def arguments(options: Options) -> list[str]:
    if isinstance(options, str):
        raise TypeError(f"options is a list of arguments, such as ['--jobs', '4'], not the string {options!r}")
    return [os.fspath(option) for option in options]


class Process:
    """One child. One thread may be in `feed` while another is in `answers`."""

    def __init__(self, options: Options, *, log_stderr: bool = True) -> None:
        command = [binary(), *arguments(options)]
        pipe = subprocess.PIPE
        with _no_fork:
            # In its own session, Ctrl-C is the caller's to handle. If the caller dies, the bridge sees stdout close.
            self._child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True)
            _processes.add(self)
        self.pid = self._child.pid
        self.inherited = False
        """True in a fork of the process that started the child."""
        self._log_stderr = log_stderr
        self._stderr: deque[str] = deque(maxlen=_STDERR_LINES_KEPT)
        self._drainer = threading.Thread(target=self._drain_stderr, name=f"{_NAME} stderr", daemon=True)
        self._drainer.start()

    def feed(self, lines: Iterable[bytes]) -> None:
        """Writes the lines as fast as the bridge reads them, then ends its input."""
        stdin = cast(IO[bytes], self._child.stdin)
        try:
            for line in lines:
                try:
                    stdin.write(line)
                    stdin.flush()
                except BrokenPipeError:
                    return  # The reader of `answers` reports the death.
        finally:
            with contextlib.suppress(BrokenPipeError):
                stdin.close()

    def answers(self) -> Iterator[Json]:
        with cast(IO[bytes], self._child.stdout) as stdout:
            # A bridge that is killed can leave half a line.
            yield from (json.loads(line) for line in stdout if line.endswith(b"\n"))

    def wait(self) -> tuple[int, str]:
        """The exit status, and the end of stderr."""
        status = self._child.wait()
        self._drainer.join(timeout=1)
        return status, "\n".join(self._stderr.copy())

    def stop(self) -> None:
        """Cancels every trial, and returns when the child is gone."""
        self._child.terminate()
        try:
            self._child.wait(_STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self._child.kill()
            self._child.wait()

    def disown(self) -> None:
        """Run in a fork. Its copies of the pipes would hide the end of the input, and the caller's death."""
        self.inherited = True
        # Popen neither signals nor waits for a child that has a status.
        self._child.returncode = 0
        with open(os.devnull, "r+b") as nothing:
            for pipe in (self._child.stdin, self._child.stdout, self._child.stderr):
                # Not closed: that would flush half a line, or wait for a lock whose thread the fork does not have.
                if pipe and not pipe.closed:
                    os.dup2(nothing.fileno(), pipe.fileno(), inheritable=False)

    def _drain_stderr(self) -> None:
        with cast(IO[bytes], self._child.stderr) as stderr:
            for line in stderr:
                text = line.decode(errors="replace").rstrip()
                self._stderr.append(text)
                if self._log_stderr:
                    _log.warning("%s", text)


def _disown_all() -> None:
    _no_fork.release()
    for process in _processes:
        process.disown()


_processes: weakref.WeakSet[Process] = weakref.WeakSet()
# Held while a child's pipes exist but are not yet listed.
_no_fork = threading.Lock()
os.register_at_fork(before=_no_fork.acquire, after_in_parent=_no_fork.release, after_in_child=_disown_all)
