"""Loads an entry's library into this process."""

import contextlib
import ctypes
import logging
import os
import re
from collections.abc import Iterator

from cutjit.cache import memory_files
from cutjit.cache.storage.entry import LIBRARY, Entry, this_libc
from cutjit.cache.tools import toolchain
from cutjit.errors import ToolchainError

_log = logging.getLogger("cutjit.cache")

_REBUILD = "Prewarm it again on this machine, or in the image that will run it."


def _cudart_candidates(name: str) -> Iterator[str]:
    # torch will use whichever is loaded first, so the wheels that it was installed with go first.
    yield from (str(home / "lib" / name) for home in toolchain.wheel_homes())
    yield name
    for home in toolchain.installed_homes():
        yield from (str(folder / name) for folder in toolchain.library_dirs(home))


def _load_cudart(entry: Entry) -> None:
    major = entry.built.nvcc.partition(".")[0]
    name = f"libcudart.so.{major}"
    with contextlib.suppress(OSError):
        ctypes.CDLL(name, mode=os.RTLD_NOLOAD)
        return
    for candidate in _cudart_candidates(name):
        with contextlib.suppress(OSError):
            ctypes.CDLL(candidate)
            return
    raise ToolchainError(
        f"The kernel in {entry.directory} was built for CUDA {major}, and this machine has no CUDA {major} "
        f"runtime ({name}). Install a torch for CUDA {major}, or rebuild the kernel. {_REBUILD}"
    )


def _open_copy(entry: Entry) -> ctypes.CDLL:
    """Loads the verified bytes from memory, where no pruning, truncation or noexec mount can reach them."""
    descriptor = memory_files.create(f"cutjit-{entry.key}.so")
    with os.fdopen(descriptor, "wb") as file:
        file.write(entry.read()[LIBRARY])
        file.flush()
        # dlopen knows libraries by name, and descriptors' numbers are reused. Spelling the checksum in
        # path components that mean nothing gives each library a name of its own.
        bits = f"{int(entry.checksums[LIBRARY][:24], 16):b}"
        padding = bits.replace("0", "/").replace("1", "./")
        return ctypes.CDLL(f"/proc/self/fd/{padding}{descriptor}")


def _explain(entry: Entry, error: OSError) -> ToolchainError:
    if symbol := re.search(r"version `(GLIBC|GLIBCXX|CXXABI)_([\w.]+)' not found", str(error)):
        library = "libc" if symbol[1] == "GLIBC" else "libstdc++"
        fault = (
            f"needs a newer {library} ({symbol[1]}_{symbol[2]}) than this machine has. It was built on "
            f"{entry.built.libc} by {entry.built.host_compiler}; this is {this_libc()}"
        )
    else:
        fault = f"does not load on this machine ({error})"
    return ToolchainError(f"The kernel in {entry.directory} {fault}. {_REBUILD}")


def load(entry: Entry) -> ctypes.CDLL:
    """Needs neither torch nor a GPU. Raises `ToolchainError` if this machine cannot load the library."""
    _load_cudart(entry)
    try:
        return _open_copy(entry)
    except OSError as error:
        _log.info("Loading %s from its file, as loading it from memory failed: %s", entry.key, error)
    try:
        return ctypes.CDLL(str(entry.library))
    except OSError as error:
        raise _explain(entry, error) from None
