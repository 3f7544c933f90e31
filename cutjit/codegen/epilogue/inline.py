"""Lowers an epilogue to one C++ expression, for the families whose mainloop is ours."""

from cutjit.codegen.epilogue.parser import operands_of, parse
from cutjit.codegen.epilogue.tree import OPERANDS, Node, Number, Operand, float_literal, infix


def _cpp_name(node: Node) -> str:
    if isinstance(node, Number):
        return float_literal(node.value)
    return f"in.{node.name}" if isinstance(node, Operand) else f"cutjit::epilogue::{node.function}"


def inline_context(text: str) -> dict[str, str]:
    """The variables with which common/inline_epilogue.j2 defines `struct Epilogue`."""
    used = operands_of(text)
    flags = [f"cutjit::k{name.title().replace('_', '')}" for name in OPERANDS if name in used]
    return {"epilogue_flags": " | ".join(flags) or "0", "epilogue_expression": infix(parse(text), _cpp_name)}
