"""The `torch.library` operators behind the matrix operations. Only traced calls come this way.

Each operation has one that returns its results, `cutjit::gemm`, and one that writes them, `cutjit::gemm_out`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from cutjit.codegen.formats import BLOCK_FORMATS
from cutjit.codegen.operations import OPERATIONS
from cutjit.errors import OperandError
from cutjit.runtime.launch import gradients, plans
from cutjit.runtime.launch.checks import is_grouped
from cutjit.runtime.launch.requests import Request
from cutjit.runtime.ops import flattening, results
from cutjit.runtime.ops.group_lists import groups_of


def _compute(request: str, groups: list[dict[str, Any]]) -> list[Tensor]:
    origin, first = flattening.read_request(request), groups[0]
    with torch.no_grad():
        if OPERATIONS[origin.op].groupings and not is_grouped(first):
            computed = plans.run_list(request, origin, groups)
        else:
            computed = [
                plans.run(request, origin, first.pop("a"), first.pop("b"), first.pop("out", None), first)
            ]
    return [part for result in computed for part in results.parts(result)]


def _returning(tensors: list[Tensor], numbers: list[float], operands: str, request: str) -> list[Tensor]:
    return _compute(request, flattening.unflatten(tensors, numbers, operands))


def _writing(
    outs: list[Tensor], tensors: list[Tensor], numbers: list[float], operands: str, request: str
) -> None:
    """`outs` holds the parts of each group's result, and then each group's further outputs."""
    groups, kinds = flattening.unflatten(tensors, numbers, operands), results.of(request)
    further = [(values, name) for values in groups for name in kinds.further_outputs]
    count = len(outs) - len(further)
    for (values, name), tensor in zip(further, outs[count:], strict=True):
        values[name] = tensor
    if count == len(groups):
        _compute(request, [values | {"out": out} for values, out in zip(groups, outs, strict=False)])
    else:
        torch._foreach_copy_(outs[:count], _compute(request, groups))


def _fake(tensors: list[Tensor], numbers: list[float], operands: str, request: str) -> list[Tensor]:
    groups = flattening.unflatten(tensors, numbers, operands)
    return [part for values in groups for part in results.empty(results.of(request), values)]


# A compiler traces the backward pass ahead of time, so the refusal has to wait until that pass is run.
@torch.library.custom_op("cutjit::refuse_gradient", mutates_args=())
def _refuse_gradient(gradient: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    gradients.refuse_backward()


@_refuse_gradient.register_fake
def _(gradient: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return gradient.new_empty(shape, dtype=dtype)


def _note_inputs(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.likes = [(tensor.shape, tensor.dtype) if tensor.requires_grad else None for tensor in inputs[0]]
    ctx.has_numbers = bool(inputs[1])


def _backward(ctx: Any, outputs: list[Tensor]) -> tuple[Any, ...]:
    refusals = [like and _refuse_gradient(outputs[0], *like) for like in ctx.likes]
    # Autograd takes an empty list for one of tensors, and wants a list back.
    return refusals, None if ctx.has_numbers else [], None, None


def refuse_gradients_of(operator: Any) -> None:
    """For one that takes tensors, numbers and two texts."""
    operator.register_autograd(_backward, setup_context=_note_inputs)


def _define(op: str) -> tuple[Any, Any]:
    returning = torch.library.custom_op(f"cutjit::{op}", _returning, mutates_args=())
    returning.register_fake(_fake)
    refuse_gradients_of(returning)
    writing = torch.library.custom_op(f"cutjit::{op}_out", _writing, mutates_args=("outs",))
    return returning, writing


_OPERATORS = {
    op: _define(op) for op, operation in OPERATIONS.items() if operation.multiplies and not operation.is_layer
}


def traced(request: Request, a: Any, b: Any, out: Any, operands: Mapping[str, Any]) -> Any:
    """An operation, through its operator."""
    is_list = bool(OPERATIONS[request.op].groupings) and isinstance(a, (list, tuple))
    given = {"a": a, "b": b, "out": out, **operands}
    groups = (
        groups_of(a, b, out, operands) if is_list else [{n: v for n, v in given.items() if v is not None}]
    )
    if not groups:
        return []
    returning, writing = _OPERATORS[request.op]
    request_text = flattening.request_text(request)
    kinds = results.of(request_text)
    for name in (name for name in kinds.further_outputs if not isinstance(groups[0].get(name), Tensor)):
        raise OperandError(f"The epilogue writes {name}, so the call must give a tensor for it.")
    tensors, numbers, text = flattening.flatten(groups, ("out", *kinds.further_outputs))
    if kinds.out_dtype in BLOCK_FORMATS:
        tensors = [tensor.detach() for tensor in tensors]
    if out is None and not kinds.further_outputs:
        parts = returning(tensors, numbers, text, request_text)
    else:
        parts = [
            part for own in groups for part in (results.empty(kinds, own) if out is None else [own["out"]])
        ]
        written = [*parts, *[values[name] for values in groups for name in kinds.further_outputs]]
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in [*written, *tensors]):
            gradients.refuse_out()
        writing(written, tensors, numbers, text, request_text)
    computed = results.joined(kinds, groups, parts)
    return computed if is_list else computed[0]
