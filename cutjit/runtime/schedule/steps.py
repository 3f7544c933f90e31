"""The kinds of step that a call is made of. Each is one call of a library, or one copy in torch.

Steps read and write values by name. The call's own have its names for them, and a temporary is named after
the value whose place it takes, such as `a.quantized`.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from cutjit.codegen.config import KernelConfig
from cutjit.codegen.family import Shape
from cutjit.codegen.formats import FORMATS
from cutjit.codegen.gpus import Gpu
from cutjit.codegen.legality import Resolved
from cutjit.codegen.operands import UP
from cutjit.runtime.schedule.calls import layouts_of

_LAUNCH_US = 2.5


@dataclass(frozen=True)
class Step:
    source: str
    target: str

    @property
    def operand(self) -> str:
        return side_of(self.source.partition(".")[0])

    def moved_bytes(self, stored: KernelConfig, shape: Shape) -> float | None:
        """What it reads, and writes again. `None` if its time does not tell one kernel from another."""
        return None


def _elements(operand: str, shape: Shape) -> int:
    return (shape.m if operand == "a" else shape.n * shape.groups) * shape.k * shape.batch


def side_of(name: str) -> str:
    """The name that a config's fields have for an operand."""
    return "b" if name == UP else name


@dataclass(frozen=True)
class Copy(Step):
    """Of a plain tensor, to aligned memory."""

    layout: str = "row_major"

    def moved_bytes(self, stored: KernelConfig, shape: Shape) -> float:
        if self.operand in ("a", "b"):
            return _elements(self.operand, shape) * FORMATS[getattr(stored, self.operand)].element_bytes
        dtypes = {"out": stored.out_dtype} | {each.key: each.dtype for each in stored.operands}
        dtype = dtypes.get(self.operand)
        return shape.m * shape.n * shape.batch * FORMATS[dtype].element_bytes if dtype else 0

    def __str__(self) -> str:
        return f"copies {self.source}"


@dataclass(frozen=True)
class Gather(Copy):
    """Of the rows of an indexed A, for a kernel that cannot follow the indices."""

    def __str__(self) -> str:
        return f"gathers the rows of {self.source}"


@dataclass(frozen=True)
class CopyBack(Step):
    """Of a result that was written to a `Copy`, whose estimate stands for both."""

    def __str__(self) -> str:
        return f"copies {self.target} back"


@dataclass(frozen=True)
class CopyPart(Step):
    """Of a block-scaled operand's `data`, `scales` or `global_scale`. Scales get zeros for their padding."""

    part: str

    def moved_bytes(self, stored: KernelConfig, shape: Shape) -> float:
        format = FORMATS[(self.operand == "a" and stored.rounded_format) or getattr(stored, self.operand)]
        element_bytes = {"data": format.element_bits / 8, "scales": format.scale_bytes, "global_scale": 0}
        return _elements(self.operand, shape) * element_bytes[self.part]

    def __str__(self) -> str:
        return f"copies {self.source}'s {self.part}"


@dataclass(frozen=True)
class SplitVectors(Step):
    """Makes each row of a matrix in a tiled layout a matrix of its own, in these layouts."""

    layouts: tuple[str, str]

    def __str__(self) -> str:
        return f"copies the vectors of {self.source} apart"


@dataclass(frozen=True)
class MaskRows(Step):
    """Zeroes the rows past the last offset, which belong to no group and may hold anything."""

    def __str__(self) -> str:
        return f"copies the rows of {self.source} that are in a group"


@dataclass(frozen=True)
class SpreadScale(Step):
    """Turns a global scale for each group into one for each row."""

    def __str__(self) -> str:
        return f"copies {self.source} for each row"


@dataclass(frozen=True)
class OwnScale(Step):
    """Gives a quantised result a global scale of its own: a number, or a tensor that suits its rows."""

    def __str__(self) -> str:
        return f"copies {self.source} if it is a tensor"


@dataclass(frozen=True)
class Launch(Step):
    kernel: Resolved


@dataclass(frozen=True)
class Convert(Launch):
    """Changes layouts. Data that keeps its layout is shared."""

    def moved_bytes(self, stored: KernelConfig, shape: Shape) -> float:
        config = self.kernel.config
        format = FORMATS[str(config.a)]
        moves_data = config.a_layout != config.out_layout
        return _elements(self.operand, shape) * (
            format.element_bits / 8 if moves_data else format.scale_bytes
        )

    def __str__(self) -> str:
        data, scales = layouts_of(self.kernel.config, "out")
        return f"converts {self.source} to {data} data and {scales} scales"


@dataclass(frozen=True)
class FindScale(Launch):
    def __str__(self) -> str:
        return f"finds the global scale of {self.source}"


@dataclass(frozen=True)
class Quantize(Launch):
    global_scale: str | None
    """Without one, the kernel finds that of a format that has one."""

    def __str__(self) -> str:
        return f"quantises {self.source}"


@dataclass(frozen=True)
class Decode(Launch):
    """Writes wider elements. Where 16-bit ones take the place of scales, each row has a float32 factor."""

    factors: tuple[str, ...] = ()
    """The names of those. With two, they are of the gate's rows and of the others."""
    is_interleaved: bool = False
    offsets: str | None = None
    """They say which groups and rows can be left out."""

    def __str__(self) -> str:
        return f"decodes {self.source} to {self.kernel.config.out_dtype}"


@dataclass(frozen=True)
class Multiply(Launch):
    replaced: Mapping[str, str] = field(hash=False)
    """The temporaries that take the places of the call's operands. A target that is one is allocated."""

    def __str__(self) -> str:
        return f"multiplies {self.source} by {self.replaced.get('b', 'b')}"


@dataclass(frozen=True)
class Finish(Multiply):
    """Applies the epilogue to a product's sums. Those of a pair's second weights take the place of `b`."""

    def __str__(self) -> str:
        up = f" and {self.replaced['b']}" if "b" in self.replaced else ""
        return f"applies the epilogue to {self.source}{up}"


@dataclass(frozen=True)
class Sort(Launch):
    def __str__(self) -> str:
        return "sorts the slots by expert"


@dataclass(frozen=True)
class Combine(Launch):
    def __str__(self) -> str:
        return "sums each token's weighted results"


def is_encoding(step: Step) -> bool:
    """Whether it is one of those that turn a float32 result into a block-scaled one."""
    return isinstance(step, OwnScale) or (isinstance(step, Quantize) and step.target == "out")


def copies_us(steps: Iterable[Step], stored: KernelConfig, shape: Shape, gpu: Gpu) -> float:
    """The expected time of the steps that make operands suit a kernel: a launch, a read and a write each."""
    sizes = (step.moved_bytes(stored, shape) for step in steps)
    return sum(_LAUNCH_US + 2 * size / (gpu.memory_gb_per_s * 1e3) for size in sizes if size is not None)
