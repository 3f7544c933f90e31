"""The epilogue language: text is parsed to statements, and C++ is generated from those alone."""

from cutjit.codegen.epilogue.parser import parse, read_epilogue
from cutjit.codegen.epilogue.programs import (
    is_gated,
    operands_of,
    transposed,
    with_bias_along,
    with_biased_sums,
    with_scaled_sums,
)
from cutjit.codegen.epilogue.tree import (
    FUNCTIONS,
    Accumulator,
    Call,
    Element,
    Node,
    Number,
    Temporary,
    nodes_of,
)

__all__ = [
    "FUNCTIONS",
    "Accumulator",
    "Call",
    "Element",
    "Node",
    "Number",
    "Temporary",
    "is_gated",
    "nodes_of",
    "operands_of",
    "parse",
    "read_epilogue",
    "transposed",
    "with_bias_along",
    "with_biased_sums",
    "with_scaled_sums",
]
