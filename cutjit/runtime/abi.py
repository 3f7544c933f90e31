"""The structures and functions of templates/common/abi.h, as Python sees them."""

import ctypes
import struct
from collections.abc import Callable
from typing import NamedTuple

PROBLEM = struct.Struct("@19q")
DTYPES = ("float32", "float16", "bfloat16")
"""The header's `Dtype`."""


def arguments_with(operands: int, has_up: bool = False, is_routed: bool = False) -> struct.Struct:
    """`Arguments`, and then each of the epilogue's operands: a pointer, a value, and an `OperandLayout`.

    The second of a pair of weights follows, as four fields like B's and its `OperandStrides`. Last comes the
    `Routing`: a pointer, a count and an item's bytes for each of its three arrays, and A's height.
    """
    return struct.Struct(
        "@PPPf PPPf PP" + " Pfiqq" * operands + " PPPf6q" * has_up + " Pqq Pqq Pqq q" * is_routed
    )


class Strides(NamedTuple):
    """Distances in bytes; zero broadcasts."""

    row: int = 0
    batch: int = 0


class OperandStrides(NamedTuple):
    data: Strides = Strides()
    scales: Strides = Strides()
    global_scale: Strides = Strides()


class Problem(NamedTuple):
    m: int
    n: int
    k: int
    batch: int = 1
    a: OperandStrides = OperandStrides()
    b: OperandStrides = OperandStrides()
    d: Strides = Strides()
    sm_count: int = 0

    def pack(self) -> bytes:
        m, n, k, batch, a, b, d, sm_count = self
        return PROBLEM.pack(m, n, k, batch, *a[0], *a[1], *a[2], *b[0], *b[1], *b[2], *d, sm_count)


class Arguments(NamedTuple):
    """The header's `Arguments`, flattened. A factor is read through its pointer unless that is null."""

    a_data: int = 0
    a_scales: int = 0
    a_global_pointer: int = 0
    a_global_value: float = 1.0
    b_data: int = 0
    b_scales: int = 0
    b_global_pointer: int = 0
    b_global_value: float = 1.0
    d: int = 0
    offsets: int = 0

    def pack(self) -> bytes:
        return ARGUMENTS.pack(*self)


ARGUMENTS = arguments_with(0)


class OperandLayout(NamedTuple):
    """The part of an `EpilogueOperand` that seldom changes."""

    dtype: int = 0
    row_stride: int = 0
    batch_stride: int = 0


class EntryPoints(NamedTuple):
    """A kernel library's functions. Problems and arguments are passed as their packed bytes."""

    workspace_bytes: Callable[[bytes, int], int]
    launch: Callable[[bytes, bytes, int, int, int], bytes | None]


def bind(library: ctypes.CDLL) -> EntryPoints:
    packed, address, count = ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int
    workspace_bytes = ctypes.CFUNCTYPE(ctypes.c_size_t, packed, count)
    launch = ctypes.CFUNCTYPE(ctypes.c_char_p, packed, packed, count, address, address)
    return EntryPoints(
        workspace_bytes(("cutjit_workspace_bytes", library)), launch(("cutjit_launch", library))
    )
