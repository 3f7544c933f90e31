"""What a program needs of a call, and the same program for a product that is seen another way."""

import dataclasses
import functools
from collections.abc import Mapping

from cutjit.codegen.epilogue.parser import parse
from cutjit.codegen.epilogue.tree import (
    Accumulator,
    Call,
    Element,
    Node,
    Statement,
    Temporary,
    canonical_text,
    nodes_of,
    walk,
    with_elements,
    with_leaves,
)
from cutjit.codegen.operands import KEYWORDS, Operand, transposed_keyword


@functools.lru_cache(maxsize=1024)
def is_gated(text: str) -> bool:
    return any(isinstance(node, Accumulator) and node.name != "acc" for node in nodes_of(parse(text)))


@functools.lru_cache(maxsize=1024)
def operands_of(text: str, bias_axis: str = "n") -> tuple[Operand, ...]:
    """In the order in which the program first uses them, and as yet without dtypes."""
    program, axes_of = parse(text), KEYWORDS | {"bias": bias_axis}
    read = {node for statement in program for node in walk(statement.value)}
    results = {statement.target: statement.reduction or "value" for statement in program}
    return tuple(
        Operand(
            each.name,
            axes_of[each.name] if each.axes is None else each.axes,
            is_read=each in read,
            result=results.get(each),
        )
        for each in dict.fromkeys(node for node in nodes_of(program) if isinstance(node, Element))
    )


@functools.lru_cache(maxsize=1024)
def transposed(text: str) -> str:
    """The program of the transposed product. Its operands keep their order."""

    def turned(element: Element) -> Element:
        axes = {"m": "n", "n": "m"}.get(element.axes or "", element.axes)
        return Element(transposed_keyword(element.name), axes)

    return canonical_text(with_elements(parse(text), turned))


@functools.lru_cache(maxsize=1024)
def with_biased_sums(text: str) -> str:
    """The gated program with `gate_bias[n]` added to each `gate`, and `up_bias[n]` to each `up`."""

    def biased(leaf: Node) -> Node:
        return (
            Call("add", (leaf, Element(f"{leaf.name}_bias", "n"))) if isinstance(leaf, Accumulator) else leaf
        )

    statements = (dataclasses.replace(each, value=with_leaves(each.value, biased)) for each in parse(text))
    return canonical_text(tuple(statements))


def with_scaled_sums(text: str, factors: Mapping[str, str]) -> str:
    """The program behind statements that multiply its sums by operands. Raises `ConfigError` past a limit.

    `factors` names the operand of the rows under `a`, and those of the columns under `acc`, `gate` or `up`.
    """
    scalings = []
    for name in ("gate", "up") if is_gated(text) else ("acc",):
        value: Node = Accumulator(name)
        for owner, axis in (("a", "m"), (name, "n")):
            value = Call("mul", (value, Element(factors[owner], axis))) if owner in factors else value
        scalings += [Statement(Temporary(name), value)] * (value != Accumulator(name))
    scaled = canonical_text((*scalings, *parse(text)))
    parse(scaled)
    return scaled


def with_bias_along(axis: str, text: str, *, is_implied: bool = False) -> str:
    """The program with an index for its `bias`, which then means the same in any operation; or without."""
    bare, explicit = Element("bias"), Element("bias", axis)
    indexed = {explicit: bare} if is_implied else {bare: explicit}
    return canonical_text(with_elements(parse(text), lambda element: indexed.get(element, element)))
