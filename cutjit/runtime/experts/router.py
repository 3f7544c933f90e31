"""Launches the routing library: its sort of a layer's slots, and its sum of their results."""

import torch

from cutjit.codegen.legality import Resolved
from cutjit.runtime import abi
from cutjit.runtime.experts.checks import Layer
from cutjit.runtime.launch.checks import Values
from cutjit.runtime.launch.launcher import Launcher
from cutjit.runtime.launch.matrices import DTYPE_NAMES

_pack = abi.arguments_with(3, is_routed=True).pack
_NO_OPERAND = (0, 0.0, 0, 0, 0)
_DTYPE_CODES = {dtype: abi.DTYPES.index(name) for dtype, name in DTYPE_NAMES.items() if name in abi.DTYPES}


def _indices(tensor: torch.Tensor | None) -> tuple[int, int, int]:
    return (0, 0, 0) if tensor is None else (tensor.data_ptr(), tensor.numel(), tensor.element_size())


def _matrix(tensor: torch.Tensor | None) -> tuple[int, float, int, int, int]:
    if tensor is None:
        return _NO_OPERAND
    (rows, columns), size = tensor.stride(), tensor.element_size()
    return tensor.data_ptr(), 0.0, _DTYPE_CODES[tensor.dtype], columns * size, rows * size


def readable(values: Values) -> dict[str, torch.Tensor]:
    """The routing as the kernels read it, which is a copy only where it is strided or of another dtype."""
    weights = values["expert_weights"]
    routing = {
        "expert_ids": values["expert_ids"].contiguous().view(-1),
        "expert_weights": weights if weights.dtype in _DTYPE_CODES else weights.float(),
    }
    return routing | ({"expert_map": values["expert_map"].contiguous()} if "expert_map" in values else {})


class Router:
    """For one signature. `values` are the call's, with `readable`'s in place."""

    def __init__(self, resolved: Resolved, layer: Layer, device: int, out_row_bytes: int) -> None:
        shape, self._device = layer.shape, layer.device
        sort = abi.Problem(shape.m, 0, shape.top_k, shape.groups)
        results = abi.OperandStrides(abi.Strides(shape.k * torch.float32.itemsize))
        self._sort = Launcher(resolved, device, [sort])
        self._combine = Launcher(
            resolved, device, [sort._replace(n=shape.k, a=results, d=abi.Strides(out_row_bytes))]
        )
        self._sizes = [shape.groups, *[shape.m * shape.top_k] * 2]

    def sort(self, values: Values) -> tuple[torch.Tensor, ...]:
        """The experts' offsets, each row's token, and each slot's row."""
        result = torch.empty(sum(self._sizes), dtype=torch.int32, device=self._device)
        routing = (*_indices(values["expert_ids"]), *_indices(values.get("expert_map")), *_indices(None), 0)
        self._sort(_pack(*abi.Arguments(d=result.data_ptr()), *_NO_OPERAND * 3, *routing))
        return tuple(result.split_with_sizes(self._sizes))

    def combine(
        self, values: Values, results: torch.Tensor, rows: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        """`results` has a row for each slot: the one that `rows` names, or else its own."""
        operands = (
            field
            for name in ("expert_weights", "down_bias", "residual")
            for field in _matrix(values.get(name))
        )
        routing = (
            *_indices(values["expert_ids"]),
            *_indices(values.get("expert_map")),
            *_indices(rows),
            len(results),
        )
        self._combine(_pack(*abi.Arguments(a_data=results.data_ptr(), d=out.data_ptr()), *operands, *routing))
