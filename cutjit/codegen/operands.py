"""An epilogue's operands: one record for each, which yields its checks, its packing and its loads in C++."""

from __future__ import annotations

import functools
from dataclasses import dataclass

KEYWORDS = {"alpha": "", "beta": "", "bias": "n", "c": "mn", "col_scale": "n", "row_scale": "m"}
"""The operands that are keywords of a call, and the axes of a gemm's result along which they vary."""

UP = "b[1]"
"""Among a call's values, the second of a pair of weights. The first is `b`."""

INDICES = ("expert_ids", "expert_map", "a_rows")
"""The keywords by which a grouped product is routed, in the order in which a kernel takes them."""

_TRANSPOSED_KEYWORDS = {"row_scale": "col_scale", "col_scale": "row_scale"}


@dataclass(frozen=True)
class Operand:
    name: str
    axes: str
    """Those of the result along which it varies: "", "m", "n" or "mn"."""
    dtype: str | None = None
    """Of a matrix. Scalars and vectors are of any float dtype, which the kernel is told at each launch."""
    is_read: bool = True
    result: str | None = None
    """What a further output gets: each element's `value`, or their `sum` or `amax`."""

    @property
    def is_matrix(self) -> bool:
        return self.axes == "mn"

    @functools.cached_property
    def key(self) -> str:
        return key_of(self.name)


def key_of(name: str) -> str:
    """An operand's name among a call's values and in messages, where a user's `a` is not the product's."""
    return name if name in KEYWORDS else f"operands[{name}]"


def transposed_keyword(name: str) -> str:
    """The name that an operand has in the transposed product. A view also turns the axis of a bias."""
    return _TRANSPOSED_KEYWORDS.get(name, name)
