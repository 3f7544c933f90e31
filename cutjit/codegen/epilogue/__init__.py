"""The epilogue language: text is parsed to a tree, and C++ is generated from the tree alone."""

from cutjit.codegen.epilogue.inline import inline_context
from cutjit.codegen.epilogue.parser import operands_of, parse, read_epilogue
from cutjit.codegen.epilogue.tree import (
    FUNCTIONS,
    OPERANDS,
    Call,
    Node,
    Number,
    Operand,
    float_literal,
    walk,
)

__all__ = [
    "FUNCTIONS",
    "OPERANDS",
    "Call",
    "Node",
    "Number",
    "Operand",
    "float_literal",
    "inline_context",
    "operands_of",
    "parse",
    "read_epilogue",
    "walk",
]
