"""One small kernel is built once, and then inspected, shipped, checked and served by other processes."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import cutjit
from cutjit import cache

FIELDS = {"op": "quantize", "a": "bfloat16", "out_dtype": "mxfp4", "out_scale_layout": "row_major"}
KERNEL = FIELDS | {"arch": "sm_90a"}
NO_COMPILER = {"CUDA_HOME": "/no/toolkit/here"}


def environment(folder, **changes):
    return os.environ | {"CUTJIT_CACHE_DIR": str(folder / "cache")} | changes


def run(folder, *arguments, **changes):
    command = [sys.executable, "-m", "cutjit", *map(str, arguments)]
    return subprocess.run(
        command, cwd=folder, env=environment(folder, **changes), capture_output=True, text=True
    )


def statuses(folder, *arguments, **changes):
    done = run(folder, "prewarm", *arguments, "--json", **changes)
    assert done.stdout, done.stderr
    return done.returncode, [kernel["status"] for kernel in json.loads(done.stdout)["kernels"]]


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built") / "bundle"
    cutjit.prewarm(FIELDS | {"m": "1..4096", "k": 2880, "gpu": "H100"}, output=folder)
    return folder


@pytest.fixture
def bundle(shipped, tmp_path):
    return Path(shutil.copytree(shipped, tmp_path / "moved here"))


def test_a_moved_bundle_serves_with_no_compiler(bundle, tmp_path):
    is_mapped = f"'{cutjit.get_kernel(KERNEL).key}' in open('/proc/self/maps').read()"
    script = f"import cutjit; print(cutjit.prewarm([{KERNEL}], load=True), {is_mapped})"
    changes = NO_COMPILER | {"CUTJIT_BUNDLES": str(bundle), "CUTJIT_NO_COMPILE": "1"}
    printed = subprocess.check_output(
        [sys.executable, "-c", script], env=environment(tmp_path, **changes), text=True
    )
    assert printed == "1 kernel: 1 present. True\n"


def test_check_looks_only_in_the_bundle_that_it_is_given(bundle, tmp_path):
    (tmp_path / "two.json").write_text(json.dumps([KERNEL, KERNEL | {"arch": "sm_100a"}]))
    assert statuses(tmp_path, bundle, "--check", **NO_COMPILER) == (0, ["present"])
    assert statuses(tmp_path, "two.json", "--check", "--output", bundle) == (1, ["present", "missing"])
    (library,) = bundle.glob("entries/*/kernel.so")
    library.write_bytes(library.read_bytes()[:-1])
    warm_cache = {"CUTJIT_CACHE_DIR": os.environ["CUTJIT_CACHE_DIR"]}
    assert statuses(tmp_path, bundle, "--check", **warm_cache) == (1, ["damaged"])


def test_a_later_cutjit_finds_a_bundle_out_of_date_and_rebuilds_it(bundle, tmp_path):
    # `python -m` takes the package from its working directory.
    later = shutil.copytree(Path(cutjit.__file__).parent, tmp_path / "cutjit")
    with (later / "templates/quantize/kernel.cu.j2").open("a") as template:
        template.write("// A later release.\n")
    assert statuses(tmp_path, bundle, "--check") == (1, ["out_of_date"])
    old = cutjit.get_kernel(KERNEL)
    assert run(tmp_path, "inspect", old.key[:10], CUTJIT_BUNDLES=str(bundle)).stdout == old.source
    assert statuses(tmp_path, bundle, "--output", bundle) == (0, ["built"])
    (entry,) = cache.Bundle.open(bundle).entries()
    assert entry.source == old.source + "// A later release.\n"


def test_a_failure_is_named_stops_no_other_and_spares_the_bundle(bundle):
    broken = KERNEL | {"nvcc_flags": ["--no-such-flag"]}
    before = (bundle / "manifest.toml").read_text()
    with pytest.raises(cutjit.CompileError, match=r"(?s)1 failed, 1 present.*kernel 1\).*no-such-flag"):
        cutjit.prewarm([broken, KERNEL], output=bundle, jobs=1)
    assert (bundle / "manifest.toml").read_text() == before


def test_a_rebuild_refuses_a_bundles_flags(tmp_path):
    manifest = json.dumps([KERNEL | {"nvcc_flags": ["-G"]}]).encode()
    cache.write_bundle(tmp_path / "theirs", [], {"manifest.toml": manifest})
    done = run(tmp_path, "prewarm", "theirs")
    assert done.returncode == 2
    assert "--allow-nvcc-flags" in done.stderr


def test_an_upload_serves_another_machine(bundle, tmp_path):
    remote = {"CUTJIT_REMOTE": f"file://{tmp_path}/remote"}
    (tmp_path / "one.json").write_text(json.dumps(KERNEL))
    assert statuses(tmp_path, "one.json", "--check", **remote) == (1, ["missing"])
    assert statuses(tmp_path, "one.json", "--upload", CUTJIT_BUNDLES=str(bundle), **remote) == (
        0,
        ["present"],
    )
    assert statuses(tmp_path, "one.json", **remote, **NO_COMPILER) == (0, ["present"])


def test_an_interrupt_ends_the_builds_at_once(tmp_path):
    slow = {"op": "gemm", "a": "nvfp4", "b": "nvfp4", "arch": "sm_100a"}
    (tmp_path / "slow.json").write_text(json.dumps([slow, slow | {"out_dtype": "float32"}]))
    with subprocess.Popen(
        [sys.executable, "-m", "cutjit", "prewarm", tmp_path / "slow.json", "--jobs", "1"],
        env=environment(tmp_path),
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and not list(tmp_path.glob("cache/*/work/*/kernel.cu")):
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
        message = process.stderr.read()
    assert process.returncode == 130
    assert "resumes" in message
    assert "Traceback" not in message
    assert not list(tmp_path.glob("cache/*/entries/*"))


def test_ptx_sass_and_resources(shipped):
    kernel = cutjit.get_kernel(KERNEL)
    (function, *_) = kernel.resources.functions
    assert kernel.ptx.startswith(".version")
    assert f".entry {function.name}" in kernel.ptx
    assert f"Function : {function.name}" in kernel.sass
    assert "STG" in kernel.sass
    assert 8 <= kernel.resources.registers <= 255


@pytest.mark.slow
def test_a_folder_builds_by_hand(tmp_path):
    options = [word for name, value in KERNEL.items() for word in (f"--{name.replace('_', '-')}", value)]
    assert run(tmp_path, "inspect", *options, "--output", "by hand").returncode == 0
    subprocess.run([tmp_path / "by hand/build.sh"], check=True)
    assert b"cutjit_launch" in (tmp_path / "by hand/kernel.so").read_bytes()
