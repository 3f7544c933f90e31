"""The package works when it is installed from a wheel, far from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def files_under(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder) for path in paths}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    source, site = folder / "source", folder / "site packages"
    shutil.copytree(ROOT / "cutjit", source / "cutjit", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip, offline = [sys.executable, "-m", "pip", "--quiet"], ["--no-deps", "--no-index"]
    subprocess.run([*pip, "wheel", *offline, "--no-build-isolation", "-w", folder, source], check=True)
    subprocess.run([*pip, "install", *offline, "--target", site, *folder.glob("*.whl")], check=True)
    shutil.rmtree(source)
    return site


def test_the_wheel_holds_the_whole_package_and_the_demo_builds_with_it(site, tmp_path):
    assert files_under(site / "cutjit") == files_under(ROOT / "cutjit")
    variables = {
        "PYTHONPATH": str(site),
        "CUTJIT_CACHE_DIR": str(tmp_path / "cache"),
        "CUDA_VISIBLE_DEVICES": "",
    }

    def output(*command):
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | variables, stdout=subprocess.PIPE, check=True
        )
        return done.stdout.decode()

    assert output(sys.executable, "-c", "import cutjit; print(cutjit.__file__)").startswith(str(site))
    demo = output(sys.executable, shutil.copy(ROOT / "examples/demo.py", tmp_path))
    for expected in ("is refused", "Compiled in", "'compiles': 1", "MMA", "Skipped the launch"):
        assert expected in demo
    assert "nvfp4" in output(site / "bin/cutjit", "cache", "list")
