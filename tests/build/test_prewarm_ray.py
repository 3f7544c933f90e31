import json
import os
import select
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

import cutjit
from cutjit import cache

KERNELS = [
    {"op": "quantize", "a": "float16", "out_dtype": "mxfp4", "arch": arch} for arch in ("sm_80", "sm_89")
]


@pytest.fixture
def offline(tmp_path):
    """An environment in which Ray talks only to loopback."""
    # Even with reporting off, a head node asks cloud metadata servers unless this file names a provider.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    # Ray's sockets lie under its folder, and their paths must be short.
    with socket.create_server(("127.0.0.1", 0)) as proxy, tempfile.TemporaryDirectory(dir="/tmp") as short:
        yield {
            "PATH": os.environ["PATH"],
            **{name: os.environ[name] for name in ("CUDA_HOME", "CUTLASS_PATH") if name in os.environ},
            "HOME": str(tmp_path),
            "RAY_TMPDIR": short,
            "RAY_USAGE_STATS_ENABLED": "0",
            # With reporting off, a head node still reports that it is off, unless it has nowhere to.
            "RAY_USAGE_STATS_REPORT_URL": "",
            # On any system, this makes loopback the node's address, in place of the one that routes outwards.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            **dict.fromkeys(("http_proxy", "https_proxy"), f"http://127.0.0.1:{proxy.getsockname()[1]}"),
            "no_proxy": "127.0.0.1,localhost",
        }
        assert not select.select([proxy], [], [], 0)[0], "Ray tried to reach another host"


@pytest.mark.slow
def test_a_cluster_builds_a_bundle_although_a_node_is_lost(tmp_path, offline):
    (tmp_path / "kernels.json").write_text(json.dumps(KERNELS))
    nodes = [sys.executable, Path(__file__).with_name("ray_nodes.py"), tmp_path]
    with subprocess.Popen(
        nodes, env=offline, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as cluster:
        address = cluster.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        with subprocess.Popen(
            [
                sys.executable,
                "-m",
                "cutjit",
                "prewarm",
                "kernels.json",
                "--ray",
                address,
                "--output",
                "bundle",
                "--json",
            ],
            stdout=subprocess.PIPE,
            cwd=tmp_path,
            env=offline | {"CUTJIT_CACHE_DIR": str(tmp_path / "caller"), "CUDA_HOME": "/no/toolkit/here"},
        ) as caller:
            while caller.poll() is None and not list(tmp_path.glob("worker/*/work/*/kernel.cu")):
                time.sleep(0.02)
            print("kill", file=cluster.stdin, flush=True)
            report = json.load(caller.stdout)
    assert (caller.returncode, report["ok"]) == (0, True)
    keys = sorted(cutjit.get_kernel(fields).key for fields in KERNELS)
    assert sorted(entry.key for entry in cache.Bundle.open(tmp_path / "bundle").entries()) == keys
    assert sorted(path.name for path in tmp_path.glob("head/*/entries/*")) == keys
    assert list(tmp_path.glob("worker/*/work")), "the lost node never began a build"


def test_a_dead_address_fails_at_once():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(cutjit.ToolchainError, match="No Ray cluster answers"):
            cutjit.prewarm(KERNELS, ray=f"127.0.0.1:{reserved.getsockname()[1]}")
