"""Skips the folders whose needs this machine does not meet, and keeps tests out of the user's cache."""

import functools
import importlib.util
import os
import shutil
import tempfile
from pathlib import Path

import pytest

TESTS = Path(__file__).parent


def pytest_configure(config):
    # A bundle, a remote or a recording of the developer's would change what the tests see.
    for name in [name for name in os.environ if name.startswith("CUTJIT_") and name != "CUTJIT_CACHE_DIR"]:
        del os.environ[name]
    # Workers that each start a thread for every core spend their time waiting for each other.
    if hasattr(config, "workerinput"):
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    # xdist's workers inherit the variable, so that they share one cache and build each kernel once.
    if not os.environ.get("CUTJIT_CACHE_DIR"):
        cache_dir = os.environ["CUTJIT_CACHE_DIR"] = tempfile.mkdtemp(prefix="cutjit-tests-")
        config.add_cleanup(lambda: shutil.rmtree(cache_dir, ignore_errors=True))


@functools.cache
def _has_gpu():
    import torch

    return torch.cuda.is_available()


@functools.cache
def _has_nvcc():
    """Looks for itself, so that a fault in cutjit's own search fails tests instead of skipping them."""
    wheels = importlib.util.find_spec("nvidia")
    roots = [os.environ.get("CUDA_HOME", "/usr/local/cuda")]
    roots += [f"{folder}/cu13" for folder in (wheels.submodule_search_locations if wheels else ())]
    return bool(shutil.which("nvcc")) or any(Path(root, "bin/nvcc").exists() for root in roots)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(TESTS / "gpu") and not _has_gpu():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        elif item.path.is_relative_to(TESTS / "build") and not _has_nvcc():
            item.add_marker(pytest.mark.skip(reason="needs nvcc"))
