"""Files that live in memory and have no name in any folder."""

import ctypes
import os

_CLOSE_ON_EXEC = 1


def create(label: str) -> int:
    """A descriptor to read and write. `os.memfd_create` is missing from conda's Python, so this asks libc."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(label.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
