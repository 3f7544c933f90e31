"""The environment's settings. Each is read when it is needed, and only here."""

import functools
import os
import re
from pathlib import Path

from cutjit.errors import ConfigError

DEFAULT_CACHE_LIMIT_BYTES = 10 * 2**30

_SIZE = re.compile(r"(\d{1,18}(?:\.\d+)?)\s*(?:([kmgt])(i)?)?(b)?", re.ASCII)
_SWITCH = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("", "0", "false", "no", "off"), False),
}
# What Python and the compilers need in order to start. Variables that change the code that comes out
# (NVCC_APPEND_FLAGS, CPATH, CC and the like) are not in the key, and so must not reach a build.
_INHERITED_BY_BUILDS = ("PATH", "HOME", "LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPYCACHEPREFIX")


def _text(name: str) -> str:
    return os.environ.get(name, "").strip()


def read_path(written: str | os.PathLike[str]) -> Path:
    """A path from a variable, an option or an argument, as a shell would take it, and made absolute."""
    try:
        return Path(written).expanduser().absolute()
    except RuntimeError:
        # A shell too leaves `~name` alone where there is no such user.
        if Path(written).parts[0] != "~":
            return Path(written).absolute()
        raise ConfigError(f"{written} starts with ~, but there is no home folder. Set HOME.") from None


# Each call at a new shape reads the cache's folders, and parsing them would be a tenth of its time.
_absolute_path = functools.lru_cache(maxsize=64)(Path)


def _from_variable(text: str) -> Path:
    return _absolute_path(text) if text.startswith("/") else read_path(text)


def _path(name: str) -> Path | None:
    return _from_variable(text) if (text := _text(name)) else None


def _switch(name: str) -> bool:
    text = _text(name)
    if text.lower() not in _SWITCH:
        raise ConfigError(f"{name}={text!r} is neither on nor off. Set it to 1 or 0.")
    return _SWITCH[text.lower()]


def read_size_bytes(name: str, text: str) -> int:
    """A size such as `500MB` (powers of 1000), or `2GiB` and `2G` (powers of 1024)."""
    match = _SIZE.fullmatch(text.strip().lower())
    # A fraction of a byte is a forgotten unit, and as a limit it would empty the cache.
    if match is None or ("." in match[1] and not match[2]):
        raise ConfigError(f"{name}={text[:40]!r} is not a size. Give bytes, or a size like 500MB or 10GiB.")
    number, prefix, binary, byte = match.groups()
    base = 1000 if byte and not binary else 1024
    return int(float(number) * base ** " kmgt".index(prefix or " "))


def cache_dir() -> Path:
    return _path("CUTJIT_CACHE_DIR") or _default_cache_dir(
        *map(os.getenv, ("XDG_CACHE_HOME", "HOME", "TMPDIR"))
    )


@functools.lru_cache(maxsize=8)
def _default_cache_dir(*environment: str | None) -> Path:
    import platformdirs

    try:
        return platformdirs.user_cache_path("cutjit")
    except RuntimeError:
        # A container's user may have no home. The checks of trust refuse a stranger's folder of this name.
        return (_path("TMPDIR") or Path("/tmp")) / f"cutjit-{os.geteuid()}"


def cache_limit_bytes() -> int:
    text = _text("CUTJIT_CACHE_LIMIT")
    return read_size_bytes("CUTJIT_CACHE_LIMIT", text) if text else DEFAULT_CACHE_LIMIT_BYTES


def bundles() -> list[Path]:
    return [_from_variable(part) for part in _text("CUTJIT_BUNDLES").split(os.pathsep) if part]


def remote() -> str | None:
    return _text("CUTJIT_REMOTE") or None


def no_compile() -> bool:
    return _switch("CUTJIT_NO_COMPILE")


def record_file() -> Path | None:
    return _path("CUTJIT_RECORD")


def trust_shared() -> bool:
    return _switch("CUTJIT_TRUST_SHARED")


def check() -> None:
    """Raises `ConfigError` for a malformed setting, which otherwise shows only once it is needed."""
    cache_limit_bytes()
    no_compile()
    trust_shared()


def cuda_home() -> Path | None:
    return _path("CUDA_HOME")


def cutlass_path() -> Path | None:
    return _path("CUTLASS_PATH")


def host_compiler() -> str | None:
    return _text("CXX") or None


def unrecorded_environment() -> dict[str, str]:
    """For a process whose calls are not the program's own."""
    return {name: value for name, value in os.environ.items() if name != "CUTJIT_RECORD"}


def build_environment() -> dict[str, str]:
    """The part of the environment that a compiler is given."""
    return {name: os.environ[name] for name in _INHERITED_BY_BUILDS if name in os.environ}
