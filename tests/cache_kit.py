"""What the cache's tests share: a cache of their own, entries, damage, and other processes."""

import ctypes
import dataclasses
import os
import shlex
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
from tiny_kernel import tiny

import cutjit
from cutjit import cache
from cutjit.cache.storage import entry, store
from cutjit.cache.tools import cutlass, toolchain

TIMEOUT_SECONDS = 300

_PREAMBLE = "import os, sys, time\nfrom cutjit import cache\nfrom tiny_kernel import tiny\n"
_PR_CAPBSET_DROP, _CAP_DAC_OVERRIDE = 24, 1


def own_cache(tmp_path, monkeypatch):
    """Points this process and its children at a cache that does not exist yet."""
    monkeypatch.setenv("CUTJIT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(store, "spares", [])
    return store.local()


def stand_in(recipe, library=b"not a real library " * 50, **provenance):
    """An entry that is in no folder, for tests that load nothing or bring their own library."""
    key = cache.key_of(recipe)
    built = entry.Provenance("13.0.88", "g++ 12", entry.this_libc(), cutlass.digest(), 1.5)
    files = entry.new_files(key, recipe, library, "the log\n", dataclasses.replace(built, **provenance))
    return cache.Entry.from_files(Path(key), files)


def put(built):
    return store.local().publish(built.key, built.read(), replace=True)


def fill(count):
    """Entries 0, 1, ..., last used in that order, long ago."""
    entries = [put(stand_in(tiny(number))) for number in range(count)]
    for number, built in enumerate(entries):
        os.utime(built.directory, (1000 + number, 1000 + number))
    return entries


def answers():
    return sorted(built.config["answer"] for built in store.local().entries())


def flip(path, position=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if position is None else position] ^= 1
    path.write_bytes(data)


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def make_a_pipe(path):
    path.unlink()
    os.mkfifo(path)


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def wrap_nvcc(home, on_compile="", on_version=""):
    """A CUDA_HOME whose nvcc is a script that runs some shell code before the real one."""
    cases = f'*" -c "*) {on_compile} ;; *--version*) {on_version} ;;'
    real = shlex.quote(str(toolchain.find_nvcc()))
    script(home / "bin/nvcc", f'case "$*" in {cases} esac\nexec {real} "$@"')
    return str(home)


def obey_permissions():
    """For `preexec_fn`: root then respects file modes, as every other user does."""
    if os.geteuid() == 0:
        ctypes.CDLL(None).prctl(_PR_CAPBSET_DROP, _CAP_DAC_OVERRIDE, 0, 0, 0)


def make_read_only(top):
    for path in (top, *top.rglob("*")):
        path.chmod(path.stat().st_mode & ~0o222)


def start(code, *, wrapper=(), preexec_fn=None, package=None, **environment):
    """Runs code that can use `cache` and `tiny` in a new Python."""
    folders = (package or Path(cutjit.__file__).parent.parent, Path(__file__).parent)
    python_path = os.pathsep.join((*map(str, folders), os.environ.get("PYTHONPATH", "")))
    return subprocess.Popen(
        [*wrapper, sys.executable, "-P", "-c", _PREAMBLE + textwrap.dedent(code)],
        env={**os.environ, "PYTHONPATH": python_path.rstrip(os.pathsep), **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=preexec_fn,
    )


def finish(process, status=0):
    """The process's stdout, stripped, and its stderr."""
    try:
        out, err = process.communicate(timeout=TIMEOUT_SECONDS)
    finally:
        process.kill()
    assert process.returncode == status, out + err
    return out.strip(), err


def run(code, status=0, **options):
    return finish(start(code, **options), status)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def stalling_nvcc(tmp_path, first=":"):
    """A CUDA_HOME whose nvcc hangs, and a function that waits for it to do so and gives its process id."""
    note = tmp_path / "stalled"
    stall = f"echo $$ > {note}.new; mv {note}.new {note}; exec sleep 600"
    home = wrap_nvcc(tmp_path / "cuda", f"{first}; {stall}")
    return home, lambda: wait_until(note.exists) or int(note.read_text())


def command(capsys, *arguments):
    """Runs the command line in this process, and gives its status, stdout and stderr."""
    from cutjit.cli import main

    with pytest.raises(SystemExit) as ending:
        main([str(argument) for argument in arguments])
    return ending.value.code, *capsys.readouterr()
