"""A call as scheduling sees it, with no tensor: what it computes, its extents, and how its operands lie."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple

from cutjit.codegen.config import HOW_FIELDS, KernelConfig, unchecked_replace
from cutjit.codegen.epilogue import configs
from cutjit.codegen.family import Shape, float_outputs
from cutjit.codegen.formats import BLOCK_FORMATS, ELEMENT_BITS, has_scale_rounding
from cutjit.codegen.legality import Resolved, resolve
from cutjit.codegen.operands import UP

AMPLE_ALIGNMENT_BYTES = 16
"""No kernel asks for more, so addresses that agree below this are alike."""

_WIDEST_SCALE_TILE = 128


def alignment_of(*distances: int, most: int = AMPLE_ALIGNMENT_BYTES) -> int:
    """The largest power of two that divides all the addresses and strides."""
    for distance in distances:
        most |= distance
    return most & -most


def layouts_of(config: KernelConfig, name: str) -> tuple[str, str]:
    """The data layout and the scale layout of `a`, `b` or `out`."""
    data, scales = getattr(config, f"{name}_layout"), getattr(config, f"{name}_scale_layout")
    return data or "row_major", scales or "row_major"


@functools.lru_cache(maxsize=512)
def described(config: KernelConfig) -> KernelConfig:
    """A request with defaults for all that it leaves open about what to compute, as a call would have."""
    operation = config.operation
    if not operation.multiplies:
        what = unchecked_replace(config, **dict.fromkeys(HOW_FIELDS))
        return unchecked_replace(resolve(what).config, **{name: getattr(config, name) for name in HOW_FIELDS})
    config = unchecked_replace(config, out_dtype=config.out_dtype or float_outputs(config).values[0])
    config, is_encoded = configs.checked(config), configs.is_encoded(config)
    rounded = (config.rounded_format, config.out_dtype if is_encoded else None)
    defaults = {
        "out_scale_layout": "row_major" if is_encoded else None,
        "epilogue": "acc",
        "a_layout": "row_major",
        "b_layout": "row_major",
        "grouping": next(iter(operation.groupings), None),
        "scale_rounding": "even" if any(map(has_scale_rounding, rounded)) else None,
    }
    for name in ("a", "b"):
        if getattr(config, name) in BLOCK_FORMATS and not getattr(config, f"{name}_scale_layout"):
            plain = KernelConfig(op=config.op, a=config.a, b=config.b, arch=config.arch)
            native = resolve(
                unchecked_replace(plain, quantize_a=config.quantize_a, a_format=config.a_format)
            ).requested
            is_prepared = getattr(config, f"{name}_layout") == "prepared"
            defaults[f"{name}_scale_layout"] = (
                "128x4" if is_prepared else getattr(native, f"{name}_scale_layout")
            )
    open_fields = {name: value for name, value in defaults.items() if getattr(config, name) is None}
    return unchecked_replace(config, quantize_a=config.quantize_a or None, **open_fields)


class Task(NamedTuple):
    """What calls compute, whatever their extents."""

    stored: KernelConfig
    """It is `described`, and its layouts are those that the operands have. Only how to compute is open."""
    allowed: tuple[Resolved, ...] | None = None
    """The only kernels that may be used, if the caller has pinned one or fixed a layout."""


class Placement(NamedTuple):
    """All that a kernel's steps depend on, besides the task."""

    alignments: tuple[tuple[str, int], ...]
    """In bytes, by name, of the tensors that are short of ample; 0 if no kernel can follow their strides."""
    k_multiple: int
    out_row_multiple: int
    """Of the elements in a row of the result."""
    a_global_scale: str | None
    has_tiled_vectors: bool


class Call(NamedTuple):
    task: Task
    shape: Shape
    """A list has its groups' total rows, and their median N and K."""
    listed: tuple[Shape, ...] = ()
    """The different shapes among a list's groups."""
    alignments: Mapping[str, int] | None = None
    """In bytes, by the tensor's name. `None` stands for freshly allocated operands."""
    can_fold: bool = False
    """Whether its batch shares B and lies evenly, so that it can be one product, which reads B once."""
    a_global_scale: str | None = None
    """The kind that the caller gives for `quantize_a`: `by_group`, or any `other`."""
    has_tiled_vectors: bool = False
    """Whether a gemv's vectors are rows of one matrix in a tiled layout, and so lie at no fixed distance."""

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return self.listed or (self.shape,)

    @property
    def placement(self) -> Placement:
        has_n, shapes = self.task.stored.operation.has_n, self.shapes
        alignments = self._dense_alignments() if self.alignments is None else self.alignments
        return Placement(
            tuple([item for item in alignments.items() if item[1] < AMPLE_ALIGNMENT_BYTES]),
            alignment_of(*[shape.k for shape in shapes], most=_WIDEST_SCALE_TILE),
            alignment_of(*[shape.n if has_n else shape.m for shape in shapes]),
            self.a_global_scale,
            self.has_tiled_vectors,
        )

    def _dense_alignments(self) -> dict[str, int]:
        config, shape = self.task.stored, self.shape
        if not config.operation.multiplies:
            return {}
        weights = (
            config.b,
            shape.n * (2 if config.gating and not config.takes_up else 1),
            shape.k,
            config.b_layout,
        )
        result = (shape.m, shape.n) if config.operation.has_n else (1, shape.m)
        matrices = {
            "a": (config.a, shape.m, shape.k, config.a_layout),
            **dict.fromkeys(("b", UP) if config.takes_up else ("b",), weights),
            "out": (config.out_dtype, *result, None),
            **{each.key: (each.dtype, *result, None) for each in config.operands if each.is_matrix},
        }
        return {
            name: alignment_of((rows if layout == "column_major" else columns) * ELEMENT_BITS[element] // 8)
            for name, (element, rows, columns, layout) in matrices.items()
            if element and rows * shape.batch * shape.groups > 1
        }

    @property
    def dense_placement(self) -> Placement:
        """That of the call which a workload of these extents describes."""
        stored, shape = self.task.stored, self.shape
        if self.alignments is None:
            return self.placement
        if self.listed:
            return Call(self.task, shape, self.listed).placement
        # Unless M is the length of a row, all that counts is whether there are several.
        m = shape.m if stored.a_layout == "column_major" or not stored.operation.has_n else min(shape.m, 2)
        return _dense_placement(stored, m, shape.n, shape.k, shape.batch, shape.groups)

    def folded(self) -> Call:
        shape = Shape(self.shape.m * self.shape.batch, self.shape.n, self.shape.k)
        return self._replace(shape=shape, can_fold=False)


@functools.lru_cache(maxsize=1024)
def _dense_placement(stored: KernelConfig, *extents: int) -> Placement:
    return Call(Task(stored), Shape(*extents)).placement


def is_foldable(stored: KernelConfig) -> bool:
    """Whether the rows of a batch of A can follow each other as those of one matrix."""
    operation = stored.operation
    is_plain_product = operation.has_n and not operation.groupings and not stored.quantize_a
    shares_scales = stored.a in BLOCK_FORMATS and BLOCK_FORMATS[stored.a].block_rows > 1
    return is_plain_product and not shares_scales and layouts_of(stored, "a") == ("row_major", "row_major")
