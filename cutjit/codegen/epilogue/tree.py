"""An epilogue's statements and trees, and how they are written out."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from cutjit.codegen.operands import KEYWORDS

FUNCTIONS = {
    **dict.fromkeys(("relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "abs"), 1),
    **dict.fromkeys(("exp", "log", "sqrt", "rsqrt", "erf"), 1),
    "min": 2,
    "max": 2,
    "clamp": 3,
    "where": 3,
}
"""The number of arguments of each function that is called by name."""

REDUCTIONS = ("sum", "amax")
COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
SUMS = {"add": "+", "sub": "-"}
PRODUCTS = {"mul": "*", "div": "/"}


@dataclass(frozen=True)
class Accumulator:
    """`acc`, or in a gated product `gate` or `up`."""

    name: str


@dataclass(frozen=True)
class Temporary:
    """`out` is one too. The result is its last value."""

    name: str


@dataclass(frozen=True)
class Element:
    """Of an operand or a further output."""

    name: str
    axes: str | None = None
    """Its index: "", "m", "n" or "mn". A keyword of the call needs none."""


@dataclass(frozen=True)
class Number:
    """A finite constant that float32 holds exactly."""

    value: float


@dataclass(frozen=True)
class Call:
    """One of `FUNCTIONS`, or an operator: `neg`, or one of `SUMS`, `PRODUCTS` and `COMPARISONS`.

    common/epilogue_functions.cuh defines each function under its name, in the namespace `cutjit::epilogue`.
    """

    function: str
    arguments: tuple[Node, ...]


Node = Accumulator | Temporary | Element | Number | Call
OUT = Temporary("out")


@dataclass(frozen=True)
class Statement:
    target: Temporary | Element
    value: Node
    reduction: str | None = None
    """One of `REDUCTIONS`, over the axes that the target lacks."""


Program = tuple[Statement, ...]


def walk(node: Node) -> Iterator[Node]:
    """Every node of a tree, parents first, from left to right."""
    yield node
    if isinstance(node, Call):
        for argument in node.arguments:
            yield from walk(argument)


def to_float32(value: float) -> float:
    """The nearest float32, which is infinite past its range."""
    try:
        return float(struct.unpack("<f", struct.pack("<f", value))[0])
    except OverflowError:
        return math.copysign(math.inf, value)


def _shortest(value: float) -> str:
    """The decimal with the fewest digits that rounds to this float32."""
    candidates = (float(f"{value:.{digits}g}") for digits in range(1, 10))
    return repr(next(candidate for candidate in candidates if to_float32(candidate) == value))


def float_literal(value: float) -> str:
    """A `Number`'s value in C++."""
    return _shortest(value) + "f"


def _binding(node: Node) -> int:
    """How tightly a node's outermost operator binds."""
    function = node.function if isinstance(node, Call) else ""
    levels = (COMPARISONS, SUMS, PRODUCTS, ("neg",))
    return next((level for level, functions in enumerate(levels) if function in functions), len(levels))


def infix(node: Node, name_of: Callable[[Node], str]) -> str:
    """A tree with the fewest brackets that keep its shape. `name_of` spells leaves and functions."""

    def part(child: Node, least_binding: int) -> str:
        text = infix(child, name_of)
        return text if _binding(child) >= least_binding else f"({text})"

    if not isinstance(node, Call):
        return name_of(node)
    if node.function in FUNCTIONS:
        return f"{name_of(node)}({', '.join(part(argument, 0) for argument in node.arguments)})"
    if node.function == "neg":
        return "-" + part(node.arguments[0], _binding(node) + 1)
    # Floating-point arithmetic is not associative, so `a + (b + c)` keeps its brackets.
    left, right = node.arguments
    symbol = (COMPARISONS | SUMS | PRODUCTS)[node.function]
    return f"{part(left, _binding(node))} {symbol} {part(right, _binding(node) + 1)}"


def source_name(node: Node) -> str:
    if isinstance(node, Number):
        return _shortest(node.value).removesuffix(".0")
    if isinstance(node, Element) and node.axes is not None:
        return f"{node.name}[{', '.join(node.axes)}]"
    return node.function if isinstance(node, Call) else node.name


def _target_name(target: Temporary | Element) -> str:
    is_keyword = isinstance(target, Element) and target.axes is None
    return source_name(Element(target.name, KEYWORDS[target.name]) if is_keyword else target)


def canonical_text(program: Program) -> str:
    """The one spelling of a program, which parses back to it."""
    values = [infix(statement.value, source_name) for statement in program]
    if len(program) == 1:
        return values[0]
    return "; ".join(
        f"{_target_name(each.target)} = " + (f"{each.reduction}({value})" if each.reduction else value)
        for each, value in zip(program, values, strict=True)
    )


def nodes_of(program: Program) -> Iterator[Node]:
    """Each statement's tree, and then its target."""
    for statement in program:
        yield from walk(statement.value)
        yield statement.target


def with_leaves(node: Node, change: Callable[[Node], Node]) -> Node:
    if isinstance(node, Call):
        return Call(node.function, tuple(with_leaves(argument, change) for argument in node.arguments))
    return change(node)


def with_elements(program: Program, change: Callable[[Element], Element]) -> Program:
    def changed(node: Node) -> Node:
        return with_leaves(node, lambda leaf: change(leaf) if isinstance(leaf, Element) else leaf)

    return tuple(
        Statement(
            change(each.target) if isinstance(each.target, Element) else each.target,
            changed(each.value),
            each.reduction,
        )
        for each in program
    )
