"""`KernelConfig`: what to compute, and how."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from cutjit.codegen import spelling
from cutjit.codegen.builder import class_names
from cutjit.codegen.epilogue import operands_of, read_epilogue
from cutjit.codegen.formats import OUT_DTYPES, suited_to
from cutjit.codegen.gpus import read_arch
from cutjit.codegen.operands import Operand
from cutjit.codegen.operations import OPERATIONS, Operation, operation_of
from cutjit.errors import ConfigError

Extents = tuple[int, int, int]

STEP_FIELDS = {"fusion": ("fused", "separate"), "decoding": ("fused", "widened", "separate")}
"""Each says whether some work is the product's own, or a step apart. Families never see them."""

_READERS: dict[str, spelling.Reader] = {
    "op": spelling.one_of(OPERATIONS),
    "a": spelling.element_format,
    "b": spelling.element_format,
    "out_dtype": spelling.element_format,
    "epilogue": read_epilogue,
    "dtypes": spelling.dtypes,
    "gating": spelling.one_of(("pair", "halves", "interleaved")),
    "quantize_a": spelling.way_to_quantize,
    "a_format": spelling.block_format,
    "scale_rounding": spelling.scale_rounding,
    "a_scale_layout": spelling.scale_layout,
    "b_scale_layout": spelling.scale_layout,
    "out_scale_layout": spelling.scale_layout,
    "a_layout": spelling.data_layout,
    "b_layout": spelling.data_layout,
    "out_layout": spelling.data_layout,
    "grouping": spelling.one_of(("offsets", "list", "ids")),
    "arch": read_arch,
    "tile": spelling.extents,
    "cluster": spelling.extents,
    "schedule": spelling.word,
    "tile_scheduler": spelling.one_of(("auto", "persistent", "stream_k")),
    "stages": spelling.count,
    "split_k": spelling.count,
    "raster": spelling.one_of(("auto", "along_m", "along_n"), {"m": "along_m", "n": "along_n"}),
    "swizzle": spelling.count,
    "epilogue_schedule": spelling.one_of(("tma", "direct"), {"no_smem": "direct"}),
    "epilogue_tile": spelling.sides_of_result,
    "swap_ab": spelling.truth,
    **{name: spelling.one_of(ways) for name, ways in STEP_FIELDS.items()},
    "nvcc_flags": spelling.flags,
}
FIELDS = tuple(_READERS)
HOW_FIELDS = (
    *("schedule", "tile", "cluster", "split_k", "tile_scheduler", "stages", "raster", "swizzle"),
    *("epilogue_schedule", "epilogue_tile", "swap_ab", *STEP_FIELDS),
)
"""The fields that change a kernel's speed and not its meaning. Each takes `auto`, as if left out."""


@dataclass(frozen=True, init=False, repr=False, eq=False)
class KernelConfig:
    """A frozen, hashable request for a kernel, with every value in its canonical spelling.

    A field that is `None` is open: `get_kernel` fills it with a default, and the operations leave it to
    selection. Construction raises `ConfigError` for an unknown field or an unreadable value; whether
    the values go together is checked when the config is resolved.
    """

    # The hash has a slot, so that `__dict__` holds the fields and nothing else.
    __slots__ = ("__dict__", "__weakref__", "_hash")

    op: str | None = None
    a: str | None = None
    b: str | None = None
    out_dtype: str | None = None
    epilogue: str | None = None
    dtypes: tuple[tuple[str, str], ...] | None = None
    gating: str | None = None
    quantize_a: bool | str | None = None
    a_format: str | None = None
    scale_rounding: str | None = None
    a_scale_layout: str | None = None
    b_scale_layout: str | None = None
    out_scale_layout: str | None = None
    a_layout: str | None = None
    b_layout: str | None = None
    out_layout: str | None = None
    grouping: str | None = None
    arch: str | None = None
    tile: Extents | None = None
    cluster: Extents | None = None
    schedule: str | None = None
    tile_scheduler: str | None = None
    stages: int | None = None
    split_k: int | None = None
    raster: str | None = None
    swizzle: int | None = None
    epilogue_schedule: str | None = None
    epilogue_tile: tuple[int, int] | None = None
    swap_ab: bool | None = None
    fusion: str | None = None
    decoding: str | None = None
    nvcc_flags: tuple[str, ...] | None = None

    def __init__(self, /, **fields: Any) -> None:
        self.__dict__.update(dict.fromkeys(FIELDS), **_read(fields, dict.fromkeys(FIELDS)))

    @property
    def operation(self) -> Operation:
        return operation_of(self.op)

    @property
    def operands(self) -> tuple[Operand, ...]:
        """The epilogue's, in the order in which it names them, and a kernel takes them."""
        return _operands(self.epilogue or "acc", self.op, self.matrix_dtype, self.dtypes or ())

    @property
    def matrix_dtype(self) -> str | None:
        """Of those of the epilogue's matrices that `dtypes` does not name."""
        return self.out_dtype if self.out_dtype in (None, *OUT_DTYPES) else "bfloat16"

    @property
    def rounded_format(self) -> str | None:
        """The format that a plain A is rounded to, if it is."""
        return self.a_format or (suited_to(self.b) if self.quantize_a else None)

    @property
    def takes_up(self) -> bool:
        """Whether the kernel has a second B."""
        return self.gating == "pair" and self.operation.multiplies

    @property
    def is_routed(self) -> bool:
        """Whether indices on the GPU say which row of A, or which group, each row of the result has."""
        return self.a_layout == "indexed" or self.grouping == "ids"

    def __hash__(self) -> int:
        try:
            return self._hash  # type: ignore[attr-defined, no-any-return]
        except AttributeError:
            object.__setattr__(self, "_hash", value := hash(tuple(self.__dict__.values())))
            return value

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, KernelConfig) and self.__dict__ == other.__dict__)

    def __getstate__(self) -> dict[str, Any]:
        """Without the hash, as those of strings differ between processes."""
        return self.__dict__

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self.__dict__.update(dict.fromkeys(FIELDS), **state)

    def replace(self, /, **changes: Any) -> KernelConfig:
        """A copy with some fields changed; `None` opens a field again."""
        return unchecked_replace(self, **_read(changes, self.__dict__))

    def to_dict(self) -> dict[str, Any]:
        """The fields that are set, as JSON's types."""
        values = self.__dict__.items()
        as_json = {name: list(v) if isinstance(v, tuple) else v for name, v in values if v is not None}
        return as_json | {"dtypes": dict(self.dtypes)} if self.dtypes else as_json

    def to_json(self) -> str:
        return json.dumps(self.to_dict())

    @classmethod
    def from_json(cls, text: str | bytes) -> KernelConfig:
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"The config is not JSON: {error}.") from None
        return as_config(fields)

    def __repr__(self) -> str:
        fields = (
            f"{name}={dict(v) if name == 'dtypes' else v!r}"
            for name, v in vars(self).items()
            if v is not None
        )
        return f"KernelConfig({', '.join(fields)})"


@functools.lru_cache(maxsize=1024)
def _operands(
    epilogue: str, op: str | None, matrix_dtype: str | None, dtypes: tuple[tuple[str, str], ...]
) -> tuple[Operand, ...]:
    return tuple(
        replace(each, dtype=dict(dtypes).get(each.name, matrix_dtype)) if each.is_matrix else each
        for each in operands_of(epilogue, operation_of(op).outputs_axis)
    )


def _read(fields: Mapping[str, Any], others: Mapping[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    if "activation" in fields and "epilogue" not in fields:  # As an expert layer's call names it.
        fields = {"epilogue" if name == "activation" else name: value for name, value in fields.items()}
    classes = list(class_names.named_in(fields))
    for name, value in {**fields, **{named.field: named.value for named in classes}}.items():
        if name not in _READERS:
            raise ConfigError(
                f"{spelling.quoted(name)} is not a config field."
                + (spelling.suggestion(name, FIELDS) or f" The fields are {', '.join(FIELDS)}.")
            )
        is_auto = name in HOW_FIELDS and isinstance(value, str) and value.strip().lower() == "auto"
        values[name] = None if value is None or is_auto else _READERS[name](name, value)
    values |= {name: None for name, value in values.items() if value == ()}
    for named in classes:
        values["schedule"] = class_names.schedule_with(named, {**others, **values})
    return values


def unchecked_replace(config: KernelConfig, /, **canonical: Any) -> KernelConfig:
    """`replace` for values that are canonical already, which is several times cheaper."""
    changed = object.__new__(KernelConfig)
    changed.__dict__.update(config.__dict__, **canonical)
    return changed


def with_a_format(config: KernelConfig) -> KernelConfig:
    """The one form of a request to round A: `quantize_a`, with `a_format` unless that is what suits B.

    An A that has the format already needs neither.
    """
    if config.a_format is None or not config.operation.multiplies:
        return config
    if config.a_format == config.a:
        return unchecked_replace(config, a_format=None, quantize_a=None)
    named = None if config.a_format == suited_to(config.b) else config.a_format
    return unchecked_replace(config, a_format=named, quantize_a=config.quantize_a or True)


def as_config(config: KernelConfig | Mapping[str, Any] | None = None, /, **fields: Any) -> KernelConfig:
    """A config from a config, a mapping or keywords; keywords take precedence."""
    if isinstance(config, KernelConfig):
        return config.replace(**fields) if fields else config
    if config is not None and not isinstance(config, Mapping):
        raise ConfigError(f"A config is a KernelConfig or a dict of fields, not {spelling.quoted(config)}.")
    return KernelConfig(**{str(name): value for name, value in (config or {}).items()} | fields)
