"""The epilogue language in torch."""

import functools
import operator
from collections.abc import Callable, Mapping

import torch
from torch.nn import functional

from cutjit.codegen.epilogue import Call, Node, Number, parse
from cutjit.codegen.epilogue.tree import COMPARISONS

Functions = dict[str, Callable[..., torch.Tensor]]

ARITHMETIC: Functions = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "abs": torch.abs,
    "relu": torch.relu,
    "min": torch.minimum,
    "max": torch.maximum,
    "clamp": torch.clamp,
}
APPROXIMATED: Functions = {
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    **{name: getattr(torch, name) for name in ("tanh", "exp", "log", "sqrt", "rsqrt", "erf")},
}
_FUNCTIONS: Functions = {
    **ARITHMETIC,
    **APPROXIMATED,
    **{name: getattr(operator, name) for name in COMPARISONS},
    "where": torch.where,
}


def evaluate(text: str, sums: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """The result of a program that has no operands, given `acc`, or `gate` and `up`."""
    named, like = dict(sums), next(iter(sums.values()))

    def evaluated(node: Node) -> torch.Tensor:
        if isinstance(node, Call):
            return _FUNCTIONS[node.function](*map(evaluated, node.arguments))
        return like.new_full((), node.value) if isinstance(node, Number) else named[node.name]

    for statement in parse(text):
        named[statement.target.name] = evaluated(statement.value)
    return named["out"].expand(like.shape)
