"""A call as the plain tensors, numbers and text that a `torch.library` operator can take.

`flatten` and `request_text` run under torch.compile, so they keep to what it can trace. The text is part of
exported programs, and so carries a version.
"""

import ast
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from cutjit.codegen.config import FIELDS, KernelConfig
from cutjit.errors import ConfigError
from cutjit.runtime.block_scaled import BlockScaled
from cutjit.runtime.kernel import Kernel, marked_kernel
from cutjit.runtime.launch.checks import Values
from cutjit.runtime.launch.requests import Request, requested_config

_VERSION = 2
"""Version 1 lacks the last four fields of a `Request`."""


def _fields(config: KernelConfig) -> dict[str, Any]:
    return {name: getattr(config, name) for name in FIELDS if getattr(config, name) is not None}


def _literal(value: Any) -> str:
    if isinstance(value, Kernel):
        value = _fields(value.config) | value.mark
    if isinstance(value, KernelConfig):
        value = _fields(value)
    if isinstance(value, dict):
        return "{" + ", ".join([f"{name!r}: {_literal(each)}" for name, each in value.items()]) + "}"
    if isinstance(value, (list, tuple)):
        return "[" + ", ".join([_literal(each) for each in value]) + "]"
    if value is None or isinstance(value, (bool, str)):
        return repr(value)
    # `index` makes a constant of a number that torch.compile took for a size.
    return repr(str(value)) if isinstance(value, torch.dtype) else repr(operator.index(value))


def request_text(request: Request) -> str:
    return _literal([_VERSION, *request])


@functools.lru_cache(maxsize=1024)
def read_request(text: str) -> Request:
    version, *fields = ast.literal_eval(text)
    if version > _VERSION:
        raise ConfigError(
            f"This program was traced by a cutjit with operators of version {version}; trace it again."
        )
    request = Request(*fields)
    if isinstance(request.config, dict) and "source" in request.config:
        return request._replace(config=marked_kernel(request.config))
    return Request(request.op, None, None, None, requested_config(request))


def _flatten(value: Any, tensors: list[torch.Tensor], numbers: list[float]) -> str:
    if isinstance(value, BlockScaled):
        tensors += [value.data, value.scales]
        factor = _flatten(value.global_scale, tensors, numbers)
        return f"{value.format},{value.data_layout},{value.scale_layout},{factor}"
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return "tensor"
    numbers.append(value)
    return "number"


def flatten(
    groups: Sequence[Values], written: Sequence[str] = ("out",)
) -> tuple[list[torch.Tensor], list[float], str]:
    """What is not `written`, and a text such as `a=tensor b=nvfp4,row_major,128x4,number` for each group."""
    tensors: list[torch.Tensor] = []
    numbers: list[float] = []
    lines = [
        " ".join(
            [f"{name}={_flatten(v, tensors, numbers)}" for name, v in values.items() if name not in written]
        )
        for values in groups
    ]
    return tensors, numbers, ";".join(lines)


def _unflatten(kind: str, tensors: Iterator[torch.Tensor], numbers: Iterator[float]) -> Any:
    if kind in ("tensor", "number"):
        return next(tensors if kind == "tensor" else numbers)
    format, data_layout, scale_layout, factor = kind.split(",")
    return BlockScaled(
        next(tensors),
        next(tensors),
        format,
        scale_layout=scale_layout,
        data_layout=data_layout,
        global_scale=_unflatten(factor, tensors, numbers),
    )


def unflatten(tensors: Sequence[torch.Tensor], numbers: Sequence[float], text: str) -> list[dict[str, Any]]:
    rest = iter(tensors), iter(numbers)
    groups = ([entry.split("=") for entry in line.split()] for line in text.split(";"))
    return [{name: _unflatten(kind, *rest) for name, kind in entries} for entries in groups]
