"""The worker's own process: it forks a child for each request, and sees that none outlives its purpose.

Requests come on stdin, a socket. Each is a folder's path with two descriptors: the build's log, and a channel
that is told `pid N` as the build begins and `status N` when it has ended. Shutting the channel stops it.
"""

import gc
import os
import shutil
import signal
import socket
import sys
from multiprocessing.connection import wait
from multiprocessing.context import ForkProcess

from . import inline, sessions

_PATH_MAX_BYTES = 4096
_WATCH_SECONDS = 0.2


class _Build(ForkProcess):
    def __init__(self, folder: bytes, log: int, channel: socket.socket, others: list[socket.socket]) -> None:
        super().__init__()
        self.folder, self.log, self.channel, self.others = folder, log, channel, others

    def run(self) -> None:
        """Runs in the child. It keeps no socket, as their closing tells the caller that the worker died."""
        os.setsid()
        for stream in (sys.stdout, sys.stderr):
            os.dup2(self.log, stream.fileno())
        self.channel.send(b"pid %d" % os.getpid())
        for inherited in (self.channel, *self.others):
            inherited.close()
        os.chdir(self.folder)
        os._exit(inline.build_here())

    def end(self) -> None:
        """Stops what is left of the build, with its compilers and their gigabytes."""
        self.terminate()
        self.join(_WATCH_SECONDS)
        if self.pid and self.exitcode != 0:
            sessions.end(self.pid)
        self.join()

    def report(self) -> None:
        with self.channel:
            try:
                self.channel.send(f"status {self.exitcode}".encode())
            except OSError:
                self.discard()  # The caller has gone.

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def _serve(requests: socket.socket, parent: int, builds: list[_Build]) -> None:
    """Returns when the parent has gone."""
    while True:
        signs = [sign for build in builds for sign in (build.channel.fileno(), build.sentinel)]
        ready = wait([requests.fileno(), *signs], _WATCH_SECONDS)
        for build in [
            build for build in builds if build.channel.fileno() in ready or build.sentinel in ready
        ]:
            build.end()
            build.report()
            builds.remove(build)
            build.close()
        if requests.fileno() in ready:
            folder, descriptors, _, _ = socket.recv_fds(requests, _PATH_MAX_BYTES, 2)
            if not folder:
                return
            log, channel = descriptors
            build = _Build(
                folder, log, socket.socket(fileno=channel), [requests, *(b.channel for b in builds)]
            )
            build.start()
            builds.append(build)
            os.close(log)
        # A fork of the parent may keep the socket open. PR_SET_PDEATHSIG would fire when a mere thread ends.
        elif os.getppid() != parent:
            return


def main() -> None:
    _, _, parent, *python_path = sys.argv
    gc.disable()
    # The parent may have ignored or blocked these, which is inherited.
    for number in (signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    requests = socket.socket(fileno=os.dup(sys.stdin.fileno()))
    with open(os.devnull, "rb") as nothing:  # noqa: PTH123
        os.dup2(nothing.fileno(), sys.stdin.fileno())
    sys.path[:] = python_path
    inline.warm_up()

    builds: list[_Build] = []
    try:
        _serve(requests, int(parent), builds)
    finally:
        for build in builds:
            build.end()
    for build in builds:
        build.discard()
