"""Compiles a recipe in a private folder, through `load_inline` in the build worker."""

import errno
import json
import os
import re
import shlex
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from cutjit import settings
from cutjit.cache.build import diagnosis, export
from cutjit.cache.build.build_worker import client, inline
from cutjit.cache.recipe import Recipe
from cutjit.cache.storage import entry, files
from cutjit.cache.tools import cutlass, flags, toolchain
from cutjit.errors import ConfigError

# Paths pass through torch, ninja, a shell and nvcc, and none of them quotes every character. So the build
# sees its folder under this name, and everything else through links in that folder.
_HERE = "/proc/self/cwd"
_LINKS = ".links"
_TORCH_LIBRARIES = ("c10", "c10_cuda", "torch", "torch_cpu", "torch_cuda", "torch_python")

_NEARLY_FULL_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Outcome:
    library: bytes | None
    """None if the build failed."""
    log: str
    seconds: float


def _for_ninja(word: str) -> str:
    if any(character in word for character in "\r\n\0"):
        raise ConfigError(f"{word!r} cannot be part of a build command. Remove its control characters.")
    return shlex.quote(word).replace("$", "$$")


def _furnish(folder: Path, recipe: Recipe, tools: toolchain.Toolchain) -> None:
    export.write_sources(recipe, folder)
    # load_inline links with torch whether or not it is used. Empty linker scripts spare reading a gigabyte.
    files.write_files(folder / _LINKS, {f"lib/lib{name}.so": b"/* empty */" for name in _TORCH_LIBRARIES})
    links = {"lib/libcudart.so": tools.toolkit.cudart, "bin/ninja": tools.ninja}
    for name, target in links.items():
        files.make_directory((folder / _LINKS / name).parent)
        (folder / _LINKS / name).symlink_to(target)
    files.write_files(folder / _LINKS, {"bin/host-g++": b'#!/bin/sh\nexec "$HOST_CXX" "$@"\n'})
    (folder / _LINKS / "bin/host-g++").chmod(files.PRIVATE)


def _environment(tools: toolchain.Toolchain) -> dict[str, str]:
    inherited = settings.build_environment()
    return inherited | {
        "PATH": os.pathsep.join((f"{_HERE}/{_LINKS}/bin", inherited.get("PATH", ""), os.defpath)),
        "CUDA_HOME": f"{_HERE}/{_LINKS}",
        "PYTORCH_NVCC": f"/bin/sh {export.COMPILE_SCRIPT}",
        "NVCC": str(tools.toolkit.nvcc),
        "HOST_CXX": str(tools.host_compiler),
        "CUTLASS": str(cutlass.root()),
        "CXX": f"{_HERE}/{_LINKS}/bin/host-g++",
        "TMPDIR": _HERE,
        "LC_ALL": "C",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
        "TORCH_DONT_CHECK_COMPILER_ABI": "1",
        "TORCH_EXTENSION_SKIP_NVCC_GEN_DEPENDENCIES": "1",
        "TORCH_NO_COMPILER_WRAPPER": "1",
    }


def _job(recipe: Recipe, tools: toolchain.Toolchain) -> bytes:
    arguments = {
        "name": Path(entry.LIBRARY).stem,
        "cuda_sources": [recipe.source],
        "extra_cuda_cflags": [_for_ninja(flag) for flag in flags.nvcc_flags(recipe)],
        "extra_ldflags": flags.LINK_FLAGS,
        "build_directory": _HERE,
    }
    job = {
        "libraries": f"{_LINKS}/lib",
        "cudart": str(tools.toolkit.cudart),
        "arguments": arguments,
    }
    return json.dumps(job).encode()


def _portable_log(output: bytes, tools: toolchain.Toolchain) -> str:
    """The log of an entry, which may be shipped: it names no folder of this machine's, and no time."""
    log = output.decode(errors="replace").replace(f"{_HERE}/", "")
    # g++ finds its own headers from where it lies.
    log = log.replace(f"{tools.host_compiler.resolve().parent}/../", "$HOST_CXX/../../")
    return re.sub(r"^.*(No CUDA runtime is found|: Compile time = ).*\n", "", log, flags=re.MULTILINE)


def _local_log(output: bytes, folder: Path) -> str:
    """The log of a failure, which stays here: it names the files that the build's links led to."""
    log = output.decode(errors="replace").replace(f"{_HERE}/", "")
    log = log.replace("build/cutlass/", f"{cutlass.root()}/")
    return log.replace("build/toolkit/../", f"{(folder / 'build/toolkit').resolve().parent}/")


def run(recipe: Recipe, tools: toolchain.Toolchain, folder: Path) -> Outcome:
    """Builds in the empty `folder`. Raises `OSError` if the folder, and not the recipe, is at fault."""
    if os.statvfs(folder).f_flag & os.ST_NOEXEC:
        raise OSError(errno.EACCES, "it is mounted noexec")
    started = time.monotonic()
    job = _job(recipe, tools)
    _furnish(folder, recipe, tools)
    files.write_files(folder, {inline.JOB_FILE: job})
    succeeded, output = client.build_in(folder, tools.python, _environment(tools))
    seconds = time.monotonic() - started
    if succeeded:
        return Outcome((folder / entry.LIBRARY).read_bytes(), _portable_log(output, tools), seconds)
    log = _local_log(output, folder)
    # Tools that run out of space do not all say so: some write half a file, on which the next one chokes.
    if diagnosis.is_disk_full(log) or shutil.disk_usage(folder).free < _NEARLY_FULL_BYTES:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return Outcome(None, log, seconds)
