"""What the cache is asked for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Recipe:
    """Everything that decides a kernel library's contents, besides CUTLASS and the compiler."""

    config: Mapping[str, Any]
    """The canonical config in JSON's types. The cache hashes, stores and shows it, and reads no field."""
    source: str
    headers: Mapping[str, str]
    """The text of cutjit's own headers, by include path."""
    arch: str
    nvcc_flags: tuple[str, ...] = ()
