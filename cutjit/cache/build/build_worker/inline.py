"""The one call of `load_inline`, with as little of torch as it needs."""

import contextlib
import ctypes
import importlib
import importlib.util
import json
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

JOB_FILE = "job.json"

_EXTENSION = "torch.utils.cpp_extension"


def _outline_torch() -> None:
    """Lets `torch.utils.cpp_extension` be imported without the rest of torch, which takes as long as a build.

    `load_inline` writes a ninja file and runs it. It asks torch for its version and folder, and little else.
    """

    def outline(name: str, **members: Any) -> None:
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(members)

    spec: Any = importlib.util.find_spec("torch")
    top = spec.submodule_search_locations[0]
    outline(
        "torch",
        __path__=[top],
        cuda=SimpleNamespace(_is_compiled=lambda: True, is_available=lambda: True),
        xpu=SimpleNamespace(_is_compiled=lambda: False),
        ops=SimpleNamespace(load_library=ctypes.CDLL),
    )
    outline("torch.utils", __path__=[f"{top}/utils"])
    outline("torch.utils._filelock", FileLock=contextlib.nullcontext)  # The folder is private.
    outline("torch._utils_internal", get_file_path=lambda _: top)
    outline("setuptools", Command=object)
    outline("setuptools.command.build_ext", build_ext=object)


def warm_up() -> None:
    """Imports what every build needs. If that fails, each build tries again and has the fault in its log."""
    with contextlib.suppress(Exception):
        _outline_torch()
        importlib.import_module(_EXTENSION)


def _build(job: dict[str, Any]) -> None:
    extension: Any = importlib.import_module(_EXTENSION)
    # No kernel uses torch's or Python's files, whose paths load_inline would put in commands half quoted.
    extension.TORCH_LIB_PATH = job["libraries"]
    extension.include_paths = lambda *_, **__: []
    extension.sysconfig = SimpleNamespace(**vars(extension.sysconfig) | {"get_path": lambda *_, **__: None})
    # load_inline ends by loading the library, whose CUDA runtime may not be torch's.
    ctypes.CDLL(job["cudart"])
    extension.load_inline(
        cpp_sources=[], is_python_module=False, no_implicit_headers=True, verbose=True, **job["arguments"]
    )


def _build_with_least_of_torch(job: dict[str, Any]) -> None:
    try:
        _build(job)
    except (ImportError, AttributeError, TypeError):
        print("load_inline needs more of this torch than its outline: importing all of it", flush=True)
        for name in [name for name in sys.modules if name.partition(".")[0] in ("torch", "setuptools")]:
            del sys.modules[name]
        _build(job)


def build_here() -> int:
    """Does the `JOB_FILE` of the current folder, in a fork of a warm process, and gives the exit status."""
    try:
        _build_with_least_of_torch(json.loads(Path(JOB_FILE).read_bytes()))
    except Exception as error:
        print(f"load_inline: {type(error).__name__}: {error}", flush=True)
        return 1
    return 0
