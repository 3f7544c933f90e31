"""Real builds of a tiny kernel, asked for by real processes. Those tests that can share a build do."""

import contextlib
import dataclasses
import errno
import fcntl
import logging
import os
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from cache_kit import (
    command,
    finish,
    flip,
    is_running,
    make_read_only,
    obey_permissions,
    own_cache,
    put,
    run,
    stalling_nvcc,
    stand_in,
    start,
    truncate,
    wait_until,
    wrap_nvcc,
)
from tiny_kernel import tiny

import cutjit
from cutjit import cache
from cutjit.cache.build import compiler
from cutjit.cache.storage import files, locks, upkeep
from cutjit.cache.tools import jobs, toolchain
from cutjit.errors import CompileError, ToolchainError

ANSWER = "print(cache.load(cache.obtain(tiny())).answer())"


@pytest.fixture(scope="module")
def built():
    return cache.obtain(tiny())


@pytest.fixture(autouse=True)
def local(tmp_path, monkeypatch):
    return own_cache(tmp_path, monkeypatch)


@pytest.fixture
def instant_compiler(built, monkeypatch):
    """For tests of what surrounds a build: hands out the shared library, and notes each call."""
    calls = []

    def compile_at_once(recipe, tools, folder):
        calls.append(recipe)
        return compiler.Outcome(built.read()["kernel.so"], built.log, 0.5)

    monkeypatch.setattr(compiler, "run", compile_at_once)
    return calls


def test_a_library_needs_no_torch_exports_only_its_interface_and_can_be_inspected(built):
    library = cache.load(built)
    assert library.answer() == 42
    assert not hasattr(library, "_Z6hiddenv")
    assert not any(name in built.read()["kernel.so"] for name in (b"libtorch", b"libc10", b"libpython"))
    assert "Used" in built.log.partition("ptxas info")[2]
    assert built.built.nvcc == toolchain.nvcc_version()


def test_a_hit_starts_no_process_and_imports_nothing_heavy(built):
    put(built)
    code = f"""
        spawns = ("subprocess.Popen", "os.fork", "os.posix_spawn", "os.system", "os.exec")
        sys.addaudithook(lambda event, _: event in spawns and os._exit(3))
        {ANSWER}
        print(sorted({{"torch", "diskcache", "sqlite3", "filelock", "fsspec", "numpy"}} & set(sys.modules)))
    """
    assert run(code) == ("42\n[]", "")


def test_16_processes_of_4_threads_compile_once(tmp_path, local):
    home = wrap_nvcc(tmp_path / "cuda", f"echo >> {tmp_path}/compiles")
    code = """
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(4) as pool:
            print(set(pool.map(lambda _: cache.load(cache.obtain(tiny())).answer(), range(4))))
    """
    results = [finish(process) for process in [start(code, CUDA_HOME=home) for _ in range(16)]]
    assert {out for out, _ in results} == {"{42}"}
    assert (tmp_path / "compiles").read_text() == "\n"
    notices = "".join(err for _, err in results).splitlines()
    assert notices == ["cutjit: compiling op=tiny arch=sm_90a answer=42 (once; it is then cached)"]


def test_a_killed_builder_takes_its_compiler_along_and_a_waiter_finishes(tmp_path, local):
    home, stalled = stalling_nvcc(tmp_path)
    builder = start(ANSWER, CUDA_HOME=home)
    compiler_pid = stalled()
    waiter = start(f"""
        from cutjit.cache.storage import locks
        building = locks.building
        locks.building = lambda *rest: print("asking", file=sys.stderr, flush=True) or building(*rest)
        {ANSWER}
    """)
    assert waiter.stderr.readline() == "asking\n"
    assert cache.lookup(tiny()) is None
    builder.kill()
    finish(builder, status=-9)
    assert finish(waiter)[0] == "42"
    wait_until(lambda: not is_running(compiler_pid))
    assert list(local.workspaces.iterdir()) == []


def test_the_build_of_a_killed_process_removes_its_own_folder(tmp_path, local):
    home, stalled = stalling_nvcc(tmp_path)
    builder = start(ANSWER, CUDA_HOME=home)
    stalled()
    builder.kill()
    finish(builder, status=-9)
    wait_until(lambda: not any(local.workspaces.iterdir()))


def test_compilers_end_even_if_ninja_dies_before_it_can_end_them(tmp_path, local):
    home, stalled = stalling_nvcc(tmp_path)
    builder = start(ANSWER, CUDA_HOME=home)
    compiler_pid = stalled()
    # The shell that ninja started leads the compiler's group of processes.
    ninja = int(Path(f"/proc/{os.getpgid(compiler_pid)}/stat").read_text().split()[3])
    assert Path(f"/proc/{ninja}/comm").read_text() == "ninja\n"
    builder.kill()
    finish(builder, status=-9)
    with contextlib.suppress(ProcessLookupError):
        os.kill(ninja, signal.SIGKILL)
    wait_until(lambda: not is_running(compiler_pid) and not any(local.workspaces.iterdir()))


def test_builds_can_be_stopped(tmp_path, local, monkeypatch):
    home, stalled = stalling_nvcc(tmp_path)
    monkeypatch.setenv("CUDA_HOME", home)
    with ThreadPoolExecutor() as pool:
        build = pool.submit(cache.obtain, tiny())
        compiler_pid = stalled()
        cache.stop_builds()
        with pytest.raises(CompileError, match="signal 15"):
            build.result()
    wait_until(lambda: not is_running(compiler_pid))
    assert [*local, *local.workspaces.iterdir()] == []


def test_a_killed_compiler_is_reported_as_that_and_the_failure_is_not_cached(tmp_path, local, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", wrap_nvcc(tmp_path / "cuda", f"mkdir {tmp_path}/once && kill -9 $$"))
    with pytest.raises(CompileError, match="killed, most likely for lack of memory"):
        cache.obtain(tiny())
    assert list(local) == []
    assert cache.load(cache.obtain(tiny())).answer() == 42
    assert list(local.failures.iterdir()) == []


def test_a_failed_build_gives_the_first_error_and_the_log():
    source = '__global__ void f() { int unused; }\nstatic_assert(false, "the first");\nsecond error;\n'
    with pytest.raises(CompileError) as raised:
        cache.obtain(dataclasses.replace(tiny(), source=source))
    _, error, line, where = str(raised.value).splitlines()
    log = Path(where.removeprefix("The log is ").partition(",")[0])
    assert error == f'{log.with_name("kernel.cu")}:2: error: static assertion failed with "the first"'
    assert line.strip() == 'static_assert(false, "the first");'
    assert "kernel.cu(3): error" in log.read_text()
    assert log.with_name("kernel.cu").read_text() == source


def test_awkward_paths_and_stray_variables_do_not_disturb_a_build(tmp_path, monkeypatch):
    top = tmp_path / "a b's $HOME: (ü)"
    files.write_files(top / "cutlass", {"include/cutlass/cutlass.h": b"#define FROM_CUTLASS 5\n"})
    monkeypatch.setenv("CUDA_HOME", wrap_nvcc(top / "cuda"))
    monkeypatch.setenv("CUTLASS_PATH", str(top / "cutlass"))
    monkeypatch.setenv("CUTJIT_CACHE_DIR", str(top / "cache"))
    for name in ("CC", "PYTORCH_NVCC", "NVCC_APPEND_FLAGS", "TORCH_CUDA_ARCH_LIST", "MAX_JOBS"):
        monkeypatch.setenv(name, "--rubbish")
    header = "// ü\n#include <cutlass/cutlass.h>\n#define ANSWER FROM_CUTLASS + FROM_FLAG\n"
    recipe = dataclasses.replace(tiny(), headers={"tiny/answer.h": header}, nvcc_flags=("-DFROM_FLAG=1 + 1",))
    assert cache.load(cache.obtain(recipe)).answer() == 7


def test_a_full_disk_costs_a_warning_and_leaves_no_debris(tmp_path):
    disk = files.make_directory(tmp_path / "disk")
    mount = f'mount -t tmpfs -o size=256k,mode=700 none {disk} && exec "$@"'
    wrapper = ("unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh")
    if not shutil.which("unshare") or subprocess.run([*wrapper, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace, for a small disk")
    code = ANSWER + "; s = cache.storage.store.local(); print(list(s.workspaces.iterdir()), s.damage())"
    out, err = run(code, wrapper=wrapper, CUTJIT_CACHE_DIR=str(disk))
    assert out == "42\n[] {}"
    assert "No space left on device" in err


def test_with_a_read_only_cache_a_build_is_kept_for_the_process(local, tmp_path):
    local.create()
    make_read_only(local.root)
    spare = files.make_directory(tmp_path / "spare")
    code = f"{ANSWER}; {ANSWER}; print(cache.stats()['compiles'])"
    out, err = run(code, preexec_fn=obey_permissions, TMPDIR=str(spare))
    assert out == "42\n42\n1"
    assert f"cannot keep the kernel in {local.root} (Permission denied)" in err
    assert [*local, *spare.iterdir()] == []


@pytest.mark.parametrize("place", ["cache", "bundle"])
def test_a_read_only_machine_without_tools_hits_explains_and_runs_doctor(built, tmp_path, monkeypatch, place):
    home = files.make_directory(tmp_path / "home")
    monkeypatch.setenv("CUTJIT_CACHE_DIR", str(home / "cache"))
    if place == "cache":
        put(built)
    else:
        monkeypatch.setenv("CUTJIT_BUNDLES", str(cache.write_bundle(home / "bundle", [built], {}).root))
    make_read_only(home)
    code = f"""
        {ANSWER}
        try:
            cache.obtain(tiny(1))
        except LookupError as error:
            print(error)
        from cutjit.cli import main
        main(["doctor"])
    """
    nowhere = str(tmp_path / "nowhere")
    monkeypatch.setenv("CXX", nowhere)
    out, _ = run(code, 1, preexec_fn=obey_permissions, HOME=str(home), PATH=nowhere, CUDA_HOME=nowhere)
    assert out.startswith("42\nThere is no kernel for op=tiny arch=sm_90a answer=1")
    for part in ("has answer=42 (wanted: 1)", "[[kernel]]", "Install g++", "It is read-only"):
        assert part in out


@pytest.mark.parametrize("harm", [flip, truncate])
@pytest.mark.parametrize("name", ["kernel.so", "entry.json"])
def test_a_damaged_entry_is_rebuilt(built, instant_compiler, local, name, harm):
    harm(put(built).directory / name)
    assert cache.load(cache.obtain(tiny())).answer() == 42
    assert (len(instant_compiler), local.damage()) == (1, {})


def test_verify_rebuilds_what_it_removes(instant_compiler, local, capsys):
    kernel = cutjit.get_kernel(op="quantize", a="bfloat16", out_dtype="nvfp4", arch="sm_90a")
    flip(put(stand_in(kernel.recipe)).library)
    status, out, _ = command(capsys, "cache", "verify", "--repair")
    assert (status, "restored" in out, instant_compiler) == (0, True, [kernel.recipe])
    assert local.is_sound(kernel.key)


@pytest.mark.filterwarnings("ignore:flock not supported")
@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS])
def test_without_working_locks_a_process_uses_its_own_build(instant_compiler, monkeypatch, number):
    def refuse(*_):
        raise OSError(number, "no locks")

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert cache.load(cache.obtain(tiny())).answer() == 42
    assert cache.lookup(tiny())


def test_a_builder_that_hangs_is_not_waited_for_for_ever(instant_compiler, local, monkeypatch, caplog):
    monkeypatch.setattr(locks, "PATIENCE_SECONDS", 0.2)
    local.create()
    with (local.locks / f"{cache.key_of(tiny())}.lock").open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert cache.load(cache.obtain(tiny())).answer() == 42
    assert "building without the lock" in caplog.text


@pytest.mark.parametrize(("source", "gibibytes"), [("", 3), ("#include <cute/tensor.hpp>", 11)])
def test_20_builds_run_as_many_at_once_as_fit_in_memory(instant_compiler, monkeypatch, source, gibibytes):
    monkeypatch.setattr(jobs, "memory_bytes", lambda: gibibytes * 2**30)
    recipes = [dataclasses.replace(tiny(number), source=source) for number in range(20)]
    compile_at_once, pairs, room = compiler.run, threading.Barrier(2, timeout=60), threading.Semaphore(2)

    def compile_in_pairs(*arguments):
        assert room.acquire(blocking=False), "a third build started"
        pairs.wait()
        threading.Event().wait(0.05)
        room.release()
        return compile_at_once(*arguments)

    monkeypatch.setattr(compiler, "run", compile_in_pairs)
    with ThreadPoolExecutor(20) as pool:
        assert len({entry.key for entry in pool.map(cache.obtain, recipes)}) == 20


@pytest.mark.parametrize("provenance", [{"nvcc": "12.9.1"}, {"libc": "glibc 99.0"}])
def test_prewarming_under_another_toolchain_builds_anew_for_good(instant_compiler, caplog, provenance):
    theirs = put(stand_in(tiny(), **{"nvcc": toolchain.nvcc_version()} | provenance))
    assert cache.obtain(tiny()).built == theirs.built
    assert cache.lookup(tiny(), current_nvcc=True) is None
    for _ in range(2):
        ours = cache.obtain(tiny(), quiet=True, current_nvcc=True)
    assert cache.obtain(tiny()).built == ours.built != theirs.built
    assert len(instant_compiler) == 1
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_headers_that_change_during_a_build_spoil_it(instant_compiler, local, tmp_path, monkeypatch):
    files.write_files(tmp_path, {"include/cutlass/cutlass.h": b"// before"})
    monkeypatch.setenv("CUTLASS_PATH", str(tmp_path))
    compile_at_once = compiler.run
    monkeypatch.setattr(
        compiler, "run", lambda *rest: flip(tmp_path / "include/cutlass/cutlass.h") or compile_at_once(*rest)
    )
    with pytest.raises(CompileError, match="changed under this process"):
        cache.obtain(tiny())
    assert list(local) == []


def test_pruning_and_truncation_harm_no_process_that_holds_an_entry(built, local):
    put(built)
    found = cache.lookup(tiny())
    library = cache.load(found)
    found.library.write_bytes(b"")
    assert library.answer() == 42
    upkeep.clear(local)
    assert (cache.load(found).answer(), found.source) == (42, tiny().source)


def test_libraries_that_are_loaded_in_turn_stay_apart(built):
    variants = [built.read()["kernel.so"] + bytes([number]) for number in range(3)]
    entries = [stand_in(tiny(), library, nvcc=built.built.nvcc) for library in variants]
    handles = [cache.load(entry)._handle for entry in entries * 2]
    assert (len(set(handles)), handles[:3]) == (3, handles[3:])


def test_a_library_for_a_newer_libc_or_another_cuda_is_explained(built):
    library = built.read()["kernel.so"]
    newer = library.replace(b"GLIBC_2.", b"GLIBC_9.")
    with pytest.raises(ToolchainError, match=r"needs a newer libc \(GLIBC_9\..*built on glibc 9.0.*Prewarm"):
        cache.load(put(stand_in(tiny(), newer, nvcc=built.built.nvcc, libc="glibc 9.0")))
    with pytest.raises(ToolchainError, match=r"built for CUDA 99.*no CUDA 99 runtime"):
        cache.load(stand_in(tiny(), library, nvcc="99.0.0"))


def test_doctor_tries_loading_a_bundle(built, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CUTJIT_BUNDLES", str(tmp_path / "bundle"))
    cache.write_bundle(tmp_path / "bundle", [built], {})
    status, out, _ = command(capsys, "doctor")
    assert (status, "1 kernel for sm_90a" in out) == (0, True)
    cache.write_bundle(tmp_path / "bundle", [built, stand_in(tiny(1), nvcc="99.0.0")], {})
    status, out, _ = command(capsys, "doctor")
    assert (status, "built for CUDA 99" in out) == (1, True)
