"""Hands builds to this process's worker, which it starts when there is none that fits."""

import atexit
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from cutjit.cache import memory_files

from . import sessions

_PACKAGE = Path(__file__).parent
_START = f"import sys; sys.path.insert(0, sys.argv[1]); from {_PACKAGE.name} import server; server.main()"
_REPORT_BYTES = 64


@dataclass(frozen=True)
class _Setup:
    """What a worker takes from this process as it starts. A build with another setup gets another worker."""

    python: Path
    environment: Mapping[str, str]
    python_path: list[str]
    user: tuple[int, int]
    cores: set[int]


@dataclass(frozen=True)
class _Worker:
    setup: _Setup
    process: subprocess.Popen[bytes]
    requests: socket.socket
    output: BinaryIO
    channels: set[socket.socket]
    """One for each of its running builds."""


_lock = threading.RLock()
_workers: list[_Worker] = []
"""The last takes new builds. Any other is finishing its own."""


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair(type=socket.SOCK_SEQPACKET)
    for end in pair:
        end.setblocking(True)  # Whatever the program gave to `socket.setdefaulttimeout`.
    return pair


def _memory_file() -> BinaryIO:
    """Unlike a pipe it needs no reader, and unlike a file on disk it can record that the disk is full."""
    return os.fdopen(memory_files.create("cutjit-build.log"), "rb", buffering=0)


def _contents(file: BinaryIO) -> bytes:
    return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0)


def _start(setup: _Setup) -> _Worker:
    arguments = [str(_PACKAGE.parent), str(os.getpid()), *setup.python_path]
    with contextlib.ExitStack() as on_failure:
        ours, theirs = map(on_failure.enter_context, _socket_pair())
        output = on_failure.enter_context(_memory_file())
        process = subprocess.Popen(
            [setup.python, "-P", "-X", "utf8", "-c", _START, *arguments],
            cwd="/",
            env=setup.environment,
            stdin=theirs.fileno(),
            stdout=output,
            stderr=output,
            start_new_session=True,  # An interrupt is for the caller, who then stops the builds.
        )
        on_failure.pop_all()
    theirs.close()
    return _Worker(setup, process, ours, output, set())


def _forget(worker: _Worker) -> None:
    _workers.remove(worker)
    worker.output.close()
    for end in (worker.requests, *worker.channels):
        end.close()


def _dismiss_idle(keep_last: bool) -> None:
    with _lock:
        for worker in _workers[: -1 if keep_last else None]:
            if not worker.channels:
                with contextlib.suppress(PermissionError):  # It is of the user that this process once was.
                    worker.process.kill()
                    worker.process.wait()
                _forget(worker)


def _stop(channel: socket.socket) -> None:
    with contextlib.suppress(OSError):
        channel.shutdown(socket.SHUT_WR)


@contextlib.contextmanager
def _request(setup: _Setup, folder: Path, log: BinaryIO) -> Iterator[tuple[_Worker, socket.socket]]:
    with _lock:
        if not _workers or _workers[-1].setup != setup or _workers[-1].process.poll() is not None:
            _workers.append(_start(setup))
        worker, (ours, theirs) = _workers[-1], _socket_pair()
        # If the worker has just died, the channel tells by closing.
        with theirs, contextlib.suppress(ConnectionError):
            socket.send_fds(worker.requests, [bytes(folder.absolute())], [log.fileno(), theirs.fileno()])
        worker.channels.add(ours)
    try:
        yield worker, ours
    finally:
        with _lock, ours:
            worker.channels.remove(ours)
            _dismiss_idle(keep_last=True)


def _reports(channel: socket.socket) -> dict[bytes, int]:
    """All that the worker says of a build. An interrupt stops it, and waits for its compilers to go."""
    messages = iter(lambda: channel.recv(_REPORT_BYTES), b"")
    try:
        return {name: int(number) for name, number in map(bytes.split, messages)}
    except BaseException:
        _stop(channel)
        while channel.recv(_REPORT_BYTES):
            pass
        raise


def _obituary(worker: _Worker) -> bytes:
    status = worker.process.wait()
    output = _contents(worker.output)
    how = [signal.strsignal(-status) if status < 0 else f"status {status}"]
    how += output.decode(errors="replace").splitlines()[-1:]
    return f"error: the build worker died ({': '.join(map(str, how))}). Try again.\n".encode() + output


def build_in(folder: Path, python: Path, environment: Mapping[str, str]) -> tuple[bool, bytes]:
    """Does the job that lies in `folder`. Gives whether it succeeded, and all that it printed."""
    python_path = [str(Path(path).absolute()) for path in sys.path]
    setup = _Setup(python, environment, python_path, (os.geteuid(), os.getegid()), os.sched_getaffinity(0))
    with _memory_file() as log:
        # A worker that died before it began the build is replaced once.
        for _ in range(2):
            with _request(setup, folder, log) as (worker, channel):
                reports = _reports(channel)
                if (status := reports.get(b"status")) is not None:
                    ending = b"load_inline: error: the build ended on signal %d\n" % -status
                    return status == 0, _contents(log) + (ending if status < 0 else b"")
                output = _obituary(worker) + _contents(log)
            if b"pid" in reports:
                sessions.end(reports[b"pid"])
                break
    return False, output


def stop_builds() -> None:
    """Ends this process's running builds, each of which then raises `CompileError` in its thread."""
    with _lock:
        for worker in _workers:
            for channel in worker.channels:
                _stop(channel)


def _disown_workers() -> None:
    """A forked process leaves its parent's workers and builds alone, and starts its own."""
    for worker in _workers.copy():
        worker.process.poll()  # Finds that it is no child of ours, and so does not warn that it still runs.
        _forget(worker)
    _lock.release()


# With the lock, no fork gets a copy of a channel's far end, which would keep it from closing.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_disown_workers)
atexit.register(_dismiss_idle, keep_last=False)
