"""Reads a call's operands in one pass: what a plan depends on, and the addresses that it packs.

This runs at every call, so it asks torch for as little as it can, and checks nothing: operands with a
signature that has no plan yet go through the full checks.
"""

import math
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from cutjit.errors import OperandError
from cutjit.runtime import abi
from cutjit.runtime.block_scaled import BlockScaled
from cutjit.runtime.fit import AMPLE_ALIGNMENT_BYTES

Signature = tuple[Hashable, ...]
Arguments = list[Any]
"""The fields of `abi.Arguments`, in its order."""

_FIELD_OF_TENSOR = {
    "a": "a_data",
    "a_scales": "a_scales",
    "a_global_scale": "a_global_pointer",
    "b": "b_data",
    "b_scales": "b_scales",
    "b_global_scale": "b_global_pointer",
    "out": "d",
    "alpha": "alpha_pointer",
    "beta": "beta_pointer",
    **{name: name for name in ("c", "bias", "col_scale", "row_scale", "offsets")},
}
SLOTS = {name: abi.Arguments._fields.index(field) for name, field in _FIELD_OF_TENSOR.items()}
"""Where each tensor's address goes. A factor's value follows its pointer."""

_OUT = SLOTS["out"]
_UNUSED = list(abi.Arguments())
_LOW_BITS = AMPLE_ALIGNMENT_BYTES - 1
_FP32_MAX = torch.finfo(torch.float32).max


def _read(value: Any, arguments: Arguments, slot: int) -> Hashable:
    if isinstance(value, Tensor):
        address = arguments[slot] = value.data_ptr()
        return (
            value.shape,
            value.stride(),
            value.dtype,
            value.get_device(),
            value.requires_grad,
            address & _LOW_BITS,
        )
    return type(value)


def _read_block_scaled(value: BlockScaled, arguments: Arguments, slot: int) -> Hashable:
    data = arguments[slot] = value.data.data_ptr()
    scales = arguments[slot + 1] = value.scales.data_ptr()
    factor = value.global_scale
    if isinstance(factor, float):
        arguments[slot + 3] = factor
        return value.signature, data & _LOW_BITS, scales & _LOW_BITS
    address = arguments[slot + 2] = factor.data_ptr()
    return value.signature, data & _LOW_BITS, scales & _LOW_BITS, address & _LOW_BITS, factor.requires_grad


def _read_named(name: str, value: Any, arguments: Arguments) -> Hashable:
    slot = SLOTS[name]
    if isinstance(value, Tensor) or not hasattr(value, "__float__"):
        return name, _read(value, arguments, slot)
    if _FP32_MAX < abs(value) < math.inf:
        raise OperandError(f"{name} is beyond float32's largest number, {_FP32_MAX:.4g}.")
    arguments[slot + 1] = value
    return name, type(value)


def read(a: Any, b: Any, out: Any, operands: Mapping[str, Any]) -> tuple[Signature, Arguments]:
    """May raise anything for operands that the full checks would refuse."""
    arguments: Arguments = _UNUSED.copy()
    signature: Signature = (
        (_read_block_scaled if isinstance(a, BlockScaled) else _read)(a, arguments, 0),
        (_read_block_scaled if isinstance(b, BlockScaled) else _read)(b, arguments, 4),
        _read(out, arguments, _OUT),
    )
    for name, value in operands.items():
        if value is not None:
            signature += (_read_named(name, value, arguments),)
    return signature, arguments
