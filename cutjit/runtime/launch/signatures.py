"""Reads a call's operands in one pass: what a plan depends on, and the addresses that it packs.

This runs at every call, so it asks torch for as little as it can, and checks nothing: operands with a
signature that has no plan yet go through the full checks.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from cutjit.codegen.operands import UP
from cutjit.errors import OperandError
from cutjit.runtime import abi
from cutjit.runtime.block_scaled import BlockScaled
from cutjit.runtime.schedule.calls import AMPLE_ALIGNMENT_BYTES
from cutjit.runtime.tensors.global_scales import FP32_LEAST, FP32_MAX

Signature = tuple[Any, ...]
Arguments = list[Any]
"""The fields of `abi.Arguments`, four for a second B, then a pointer and a value for each other operand."""

_FIELD_OF_TENSOR = {
    "a": "a_data",
    "a_scales": "a_scales",
    "a_global_scale": "a_global_pointer",
    "b": "b_data",
    "b_scales": "b_scales",
    "b_global_scale": "b_global_pointer",
    "out": "d",
    "offsets": "offsets",
}
_UP = len(abi.Arguments._fields)
_SLOTS = {name: abi.Arguments._fields.index(field) for name, field in _FIELD_OF_TENSOR.items()} | {
    UP + part: _UP + number for number, part in enumerate(("", "_scales", "_global_scale"))
}
_A, _B, OUT = _SLOTS["a"], _SLOTS["b"], _SLOTS["out"]
_UNUSED = [*abi.Arguments(), *abi.Arguments()[:4]]
_DIVISORS = {"a_global_scale": "; leave it out to compute one", "out_global_scale": ""}
_LOW_BITS = AMPLE_ALIGNMENT_BYTES - 1


def slots(named: Mapping[str, Any]) -> dict[str, int]:
    """Where `read` puts each tensor's address. A number's value follows its pointer."""
    others = [name for name, value in named.items() if value is not None and name not in _SLOTS]
    return _SLOTS | {name: len(_UNUSED) + 2 * number for number, name in enumerate(others)}


_as_text = functools.lru_cache(maxsize=4096)(repr)


def _form_of(matrix: BlockScaled, tensors: tuple[Any, ...]) -> str:
    """All of its signature but the addresses and the sign. It is text, because a string keeps its hash.

    A matrix that is read again keeps the text, with one of torch.compile's guards. That tells in a single
    call whether each tensor still has its shape, strides, dtype and device.
    """
    data, scales, factor = matrix.held
    kind = None
    if not isinstance(factor, float):
        kind = factor.shape, factor.stride(), factor.dtype, factor.device
    form = _as_text((
        matrix.format, matrix.data_layout, matrix.scale_layout, kind,
        data.shape, data.stride(), data.dtype, data.device,
        scales.shape, scales.stride(), scales.dtype, scales.device,
    ))  # fmt: skip
    guard = None
    if matrix.last_read[1]:  # Most activations are read only once, and a guard would be wasted on them.
        guard = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    object.__setattr__(matrix, "last_read", (guard, form))
    return form


def _read(value: Any, arguments: Arguments, slot: int) -> object:
    # `isinstance` is slow to say no.
    if type(value) is Tensor or not isinstance(value, BlockScaled):
        address = arguments[slot] = value.data_ptr()
        # Contiguous tensors of one shape differ at most in strides that lead to no element.
        return (
            value.shape, value.is_contiguous() or value.stride(), value.dtype, value.get_device(),
            value.requires_grad, value.is_neg(), address & _LOW_BITS,
        )  # fmt: skip
    tensors: tuple[Any, ...] = value.held
    data, scales, factor = tensors
    data_address = arguments[slot] = data.data_ptr()
    scales_address = arguments[slot + 1] = scales.data_ptr()
    if type(factor) is not Tensor and isinstance(factor, float):
        arguments[slot + 3], tensors, is_neg = factor, (data, scales), False
    else:
        # A guard is blind to the sign within `__torch_dispatch__`.
        arguments[slot + 2], is_neg = factor.data_ptr(), factor.is_neg()
    guard, form = value.last_read
    if not (guard and guard(*tensors)):
        form = _form_of(value, tensors)
    return form, is_neg, data_address & _LOW_BITS, scales_address & _LOW_BITS


def _read_number(name: str, value: Any, arguments: Arguments, slot: int) -> object:
    if FP32_MAX < abs(value) < math.inf:
        raise OperandError(f"{name} is beyond float32's largest number, {FP32_MAX:.4g}.")
    if name in _DIVISORS and not FP32_LEAST <= value < math.inf:
        raise OperandError(f"{name}={value} must be positive and finite{_DIVISORS[name]}.")
    arguments[slot + 1] = value
    return type(value)


def read(caller: object, a: Any, b: Any, out: Any, named: Mapping[str, Any]) -> tuple[Signature, Arguments]:
    """The signature starts with `caller`. May raise anything for operands that the full checks refuse."""
    arguments: Arguments = _UNUSED.copy()
    signature: Signature = (
        caller,
        _read(a, arguments, _A),
        _read(b, arguments, _B),
        None if out is None else _read(out, arguments, OUT),
    )
    if named:
        for name, value in named.items():
            if value is not None:
                if (slot := _SLOTS.get(name)) is None:
                    slot = len(arguments)
                    arguments += 0, 0.0
                if isinstance(value, Tensor) or slot == _UP:
                    signature += name, _read(value, arguments, slot)
                else:
                    signature += name, _read_number(name, value, arguments, slot)
    return signature, arguments


def at_any_m(signature: Signature, a: Any, out: Any) -> Signature | None:
    """What it shares with calls whose A and `out` have other rows. `None` unless both are plain matrices.

    A lone row is apart from the others, as it has no stride.
    """
    caller, of_a, of_b, of_out, *named = signature
    if not isinstance(a, Tensor) or len(shape := of_a[0]) != 2 or shape[0] < 2:
        return None
    if out is not None:
        if not isinstance(out, Tensor) or of_out[0][:-1] != shape[:1]:
            return None
        of_out = of_out[0][1], *of_out[1:]
    return caller, (shape[1], *of_a[1:]), of_b, of_out, *named


def of_value(value: Any) -> object:
    """The signature of one tensor, `BlockScaled` or number."""
    return _read(value, _UNUSED.copy(), _A) if isinstance(value, Tensor | BlockScaled) else type(value)
