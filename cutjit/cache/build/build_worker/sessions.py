"""Ends a build's processes. They share a session, as ninja gives each compiler a process group of its own."""

import contextlib
import os
import signal
import time
from pathlib import Path

_GRACE_SECONDS = 2
_POLL_SECONDS = 0.01


def _living_members(session: int) -> list[int]:
    members = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            pid = int(process.name)
            if os.getsid(pid) == session and (process / "stat").read_bytes().rpartition(b") ")[2][:1] != b"Z":
                members.append(pid)
    return members


def end(session: int) -> None:
    """Returns when the processes are gone, so that none writes to a folder that is being removed."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        deadline = time.monotonic() + _GRACE_SECONDS
        while (members := _living_members(session)) and time.monotonic() < deadline:
            for pid in members:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(os.getpgid(pid), number)
            time.sleep(_POLL_SECONDS)
