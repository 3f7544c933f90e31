"""The life of the build worker. Most builds here end in a script that stands in for nvcc."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from cache_kit import finish, is_running, own_cache, run, script, stalling_nvcc, start, wait_until, wrap_nvcc
from tiny_kernel import tiny

from cutjit import cache
from cutjit.cache import loader
from cutjit.cache.tools import jobs, toolchain
from cutjit.errors import CompileError

# For `start` and `run`. `attempt` gives the line of the error that says what went wrong.
ATTEMPT = """
        def attempt(answer=42):
            try:
                cache.obtain(tiny(answer), quiet=True)
            except Exception as error:
                return str(error).splitlines()[1]
"""
# A shell starts its background jobs with this signal ignored.
INTERRUPTIBLE = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
REFUSE = 'echo "error: refused" >&2; exit 1'


@pytest.fixture(autouse=True)
def local(tmp_path, monkeypatch):
    monkeypatch.setattr("cache_kit.TIMEOUT_SECONDS", 60)
    monkeypatch.setattr(jobs, "memory_bytes", lambda: 64 * 2**30)
    return own_cache(tmp_path, monkeypatch)


@pytest.fixture
def refusing(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", wrap_nvcc(tmp_path / "refusing", REFUSE))


@pytest.fixture
def stalled(tmp_path, monkeypatch):
    """The first compiler hangs, and later ones refuse. Gives a function that waits for the first's id."""
    home, wait_for_compiler = stalling_nvcc(tmp_path, f"[ -e {tmp_path}/stalled ] && {{ {REFUSE}; }}")
    monkeypatch.setenv("CUDA_HOME", home)
    return wait_for_compiler


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as threads:
        yield threads
        cache.stop_builds()


def workers(parent=None):
    """The living children that run the worker's code. Those of a worker are its builds."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            fields = (process / "stat").read_bytes().rpartition(b")")[2].split()
            is_child = int(fields[1]) == (parent or os.getpid())
            if is_child and b"build_worker import" in (process / "cmdline").read_bytes():
                found.append(int(process.name))
        except (OSError, IndexError):
            continue
    return found


def be_refused(message="refused"):
    with pytest.raises(CompileError, match=message):
        cache.obtain(tiny())


def test_one_worker_serves_threads_that_come_and_go_and_remembers_no_build():
    with ThreadPoolExecutor() as threads:
        entries = list(threads.map(cache.obtain, [tiny(1), tiny(2)]))
    [worker] = workers()
    entries.append(cache.obtain(tiny(3)))
    assert [cache.load(entry).answer() for entry in entries] == [1, 2, 3]
    assert len({entry.log for entry in entries}) == 1
    assert (workers(), workers(worker)) == ([worker], [])


def test_builds_run_side_by_side_and_the_death_of_one_spares_the_other(tmp_path, monkeypatch, pool, local):
    notes = tmp_path / "compilers"
    monkeypatch.setenv("CUDA_HOME", wrap_nvcc(tmp_path / "cuda", f"echo $$ >> {notes}; exec sleep 600"))
    notes.touch()
    builds = []
    for answer in (1, 2):
        builds.append(pool.submit(cache.obtain, tiny(answer)))
        wait_until(lambda: len(notes.read_text().split()) == len(builds))
    first, second = map(int, notes.read_text().split())
    os.kill(os.getsid(first), signal.SIGKILL)
    assert "killed, most likely for lack of memory" in str(builds[0].exception(60))
    assert (is_running(first), is_running(second), builds[1].done()) == (False, True, False)
    assert list(local.workspaces.iterdir()) == [Path(f"/proc/{second}/cwd").readlink()]


@pytest.mark.parametrize("is_noticed", [True, False])
def test_a_worker_that_died_idle_is_replaced(refusing, pool, is_noticed):
    be_refused()
    [old] = workers()
    os.kill(old, signal.SIGSTOP)
    if not is_noticed:
        build = pool.submit(be_refused)
        with pytest.raises(TimeoutError):
            build.result(1)
    os.kill(old, signal.SIGKILL)
    if is_noticed:
        wait_until(lambda: not is_running(old))
        build = pool.submit(be_refused)
    build.result(60)
    assert len(workers()) == 1
    assert not Path(f"/proc/{old}").exists()


@pytest.mark.parametrize("with_its_build", [False, True])
def test_a_worker_that_dies_in_a_build_is_reported_and_replaced(stalled, pool, local, with_its_build):
    build = pool.submit(cache.obtain, tiny())
    compiler = stalled()
    builder = os.getsid(compiler)
    [worker] = [pid for pid in workers() if builder in workers(pid)]
    os.kill(worker, signal.SIGSTOP)
    for pid in (builder, worker) if with_its_build else (worker,):
        os.kill(pid, signal.SIGKILL)
    with pytest.raises(CompileError, match=r"the build worker died \(Killed\)\. Try again"):
        build.result(60)
    assert not is_running(compiler) and not is_running(builder)
    assert [*local, *local.workspaces.iterdir()] == []
    be_refused()


def test_a_worker_that_cannot_start_says_why(tmp_path, monkeypatch, local):
    python = script(tmp_path / "python", "echo no standard library >&2; exit 3")
    monkeypatch.setattr(toolchain, "find_python", lambda: python)
    be_refused(r"the build worker died \(status 3: no standard library\)")
    assert list(local.workspaces.iterdir()) == []


def test_a_compiler_that_ignores_being_stopped_is_killed(tmp_path, monkeypatch, pool):
    home, stalled = stalling_nvcc(tmp_path, "trap '' TERM")
    monkeypatch.setenv("CUDA_HOME", home)
    build = pool.submit(cache.obtain, tiny())
    compiler = stalled()
    cache.stop_builds()
    assert "signal 15" in str(build.exception(60))
    assert not is_running(compiler)


def test_a_changed_environment_gets_a_new_worker_and_the_old_one_finishes(
    tmp_path, monkeypatch, stalled, pool
):
    home = wrap_nvcc(tmp_path / "telling", 'echo "error: home is $HOME." >&2; exit 1')
    build = pool.submit(cache.obtain, tiny(1))
    compiler = stalled()
    monkeypatch.setenv("CUDA_HOME", home)
    for name in ("/first", "/second"):
        monkeypatch.setenv("HOME", name)
        be_refused(f"home is {name}.")
    assert (is_running(compiler), len(workers())) == (True, 2)
    cache.stop_builds()
    assert "signal 15" in str(build.exception(60))
    assert len(workers()) == 1


def test_a_changed_python_path_is_honoured(refusing, tmp_path, monkeypatch):
    be_refused()
    (tmp_path / "site/torch/utils").mkdir(parents=True)
    (tmp_path / "site/torch/__init__.py").touch()
    (tmp_path / "site/torch/version.py").write_text("cuda = '13'")
    (tmp_path / "site/torch/utils/cpp_extension.py").write_text("raise OSError('another torch')")
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site"), *sys.path])
    be_refused("OSError: another torch")


def test_a_worker_holds_nothing_of_its_parents_or_of_past_builds(refusing, tmp_path, monkeypatch):
    def held():
        [worker] = workers()
        links = [f"/proc/{worker}/cwd", *Path(f"/proc/{worker}/fd").iterdir()]
        return [os.path.realpath(link).rpartition("/")[2].partition(":")[0] for link in links]

    monkeypatch.chdir(tmp_path)
    with (tmp_path / "ours").open("w") as ours:
        os.set_inheritable(ours.fileno(), True)
        for _ in range(3):
            be_refused()
    # Its folder, its stdin, its own output twice, and the socket that requests come on.
    wait_until(lambda: held() == ["", "null", "memfd", "memfd", "socket"])


def test_an_exit_ends_the_worker_without_a_warning(refusing):
    process = start(
        f"{ATTEMPT}\n        print(attempt(), flush=True); time.sleep(600)",
        PYTHONDEVMODE="1",
        **INTERRUPTIBLE,
    )
    assert process.stdout.readline() == "error: refused\n"
    [worker] = workers(process.pid)
    os.kill(worker, signal.SIGSTOP)  # Even one that does not answer.
    process.send_signal(signal.SIGINT)
    assert "Warning" not in finish(process, -signal.SIGINT)[1]
    assert not is_running(worker)


def test_an_exit_does_not_wait_for_the_build_of_a_daemon_thread(stalled, tmp_path, local):
    run(f"""{ATTEMPT}
        import threading
        threading.Thread(target=attempt, daemon=True).start()
        while not os.path.exists("{tmp_path}/stalled"):
            time.sleep(0.02)
    """)
    wait_until(lambda: not is_running(stalled()) and not any(local.workspaces.iterdir()))


def test_an_interrupt_ends_the_compilers_before_it_is_raised(stalled, tmp_path, local):
    code = f"""
        try:
            cache.obtain(tiny())
        except KeyboardInterrupt:
            print(os.path.exists(f"/proc/{{open('{tmp_path}/stalled').read().strip()}}/cwd"))
    """
    process = start(code, **INTERRUPTIBLE)
    stalled()
    process.send_signal(signal.SIGINT)
    assert finish(process)[0] == "False"
    assert list(local.workspaces.iterdir()) == []


@pytest.mark.parametrize("is_building", [False, True])
def test_a_worker_dies_with_a_killed_parent_whose_fork_lives_on(stalled, tmp_path, local, is_building):
    """The fork is libc's, which runs none of Python's hooks and so keeps the worker's sockets open."""
    code = f"""{ATTEMPT}
        import ctypes, threading
        build = threading.Thread(target=attempt)
        build.start()
        while not os.path.exists("{tmp_path}/stalled"):
            time.sleep(0.02)
        if not {is_building}:
            cache.stop_builds()
            build.join()
        if fork := ctypes.PyDLL(None).fork():
            print(fork, flush=True)
        ctypes.PyDLL(None).sleep(600)
    """
    process = start(code)
    fork = int(process.stdout.readline())
    try:
        [worker] = workers(process.pid)
        process.kill()
        wait_until(lambda: not is_running(worker))
        assert (is_running(stalled()), list(local.workspaces.iterdir())) == (False, [])
    finally:
        os.kill(fork, signal.SIGKILL)
        process.kill()
    finish(process, -signal.SIGKILL)


def test_a_fork_has_its_own_worker_and_leaves_its_parents_builds_alone(stalled, tmp_path):
    code = f"""{ATTEMPT}
        import pathlib, threading
        from cache_kit import is_running, wait_until
        cache.tools.jobs.memory_bytes = lambda: 2**36
        note = pathlib.Path("{tmp_path}/stalled")
        build = threading.Thread(target=lambda: print(attempt(1)))
        build.start()
        wait_until(note.exists)
        if (fork := os.fork()) == 0:
            cache.stop_builds()
            print(attempt(2), os.waitpid(-1, os.WNOHANG))  # Raises if there is no child.
            sys.exit()
        print(os.waitpid(fork, 0)[1], is_running(int(note.read_text())))
        cache.stop_builds()
    """
    out, _ = run(code)
    assert out.splitlines() == [
        "error: refused (0, 0)",
        "0 True",
        "load_inline: error: the build ended on signal 15",
    ]


def test_a_programs_own_signals_timeouts_and_closed_streams_do_not_disturb_builds(refusing):
    code = f"""{ATTEMPT}
        import signal, socket
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        socket.setdefaulttimeout(0.001)
        out = os.dup(1)
        os.closerange(0, 3)
        os.write(out, f"{{attempt()}}, {{attempt()}}".encode())
    """
    assert run(code)[0] == "error: refused, error: refused"


def test_a_python_without_memfd_create_builds_and_loads(monkeypatch):
    """As conda's is."""
    monkeypatch.delattr(os, "memfd_create", raising=False)
    entry = cache.obtain(tiny(17), quiet=True)
    assert loader.load(entry).answer() == 17
    assert f"/memfd:cutjit-{entry.key}.so" in Path("/proc/self/maps").read_text()
