"""What a layer's `weight` gives: a `BlockScaled` that model code can read as the tensor that it replaced."""

from __future__ import annotations

import copyreg
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree

from cutjit.errors import OperandError
from cutjit.runtime.block_scaled import SLICE_LIMITS, BlockScaled

# These need no values, so a tensor with no memory answers them.
_METADATA = frozenset(
    ("size", "dim", "numel", "nelement", "is_floating_point", "requires_grad", "is_leaf", "grad")
)
# A decoded copy's address would dangle.
_ADDRESSES = frozenset(("data_ptr", "storage", "untyped_storage"))
_DEVICE_TESTS = frozenset(("is_cuda", "is_cpu", "is_meta"))


def _is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")


def _write_refusal(name: str) -> OperandError:
    return OperandError(
        f"{name} cannot write to a cutjit layer's weight, which is packed. Change the weights before "
        "quantising them, or load a state dict."
    )


def _decoding(operator: str) -> Callable[..., Any]:
    def method(self: WeightView, *others: Any) -> Any:
        return getattr(self.decoded(), operator)(*others)

    return method


def _refusing(operator: str) -> Callable[..., Any]:
    def method(self: WeightView, *others: Any) -> Any:
        raise _write_refusal(operator)

    return method


class WeightView(BlockScaled):
    """cutjit's operations read it packed. torch's, and a tensor's methods, read a decoded copy."""

    dtype: torch.dtype
    """The dtype that a plain layer's weight would have in this model."""
    _pre_quant_scale: torch.Tensor | None
    _is_transposed: bool
    _is_hf_initialized = True
    """Keeps transformers from filling it with random numbers."""

    def __init__(
        self,
        weight: BlockScaled,
        dtype: torch.dtype,
        pre_quant_scale: torch.Tensor | None,
        is_transposed: bool,
    ) -> None:
        super().__init__(
            weight.data,
            weight.scales,
            weight.format,
            scale_layout=weight.scale_layout,
            data_layout=weight.data_layout,
            global_scale=weight.global_scale,
        )
        for limit in SLICE_LIMITS:
            if getattr(weight, limit):
                object.__setattr__(self, limit, True)
        object.__setattr__(self, "dtype", dtype)
        object.__setattr__(self, "_pre_quant_scale", pre_quant_scale)
        object.__setattr__(self, "_is_transposed", is_transposed)

    def decoded(self) -> torch.Tensor:
        """The weight of a plain layer that computes the same."""
        if self._pre_quant_scale is None:
            values = self.dequantize(self.dtype)
        else:
            values = (self.dequantize() * self._pre_quant_scale).to(self.dtype)
        return values.mT if self._is_transposed else values

    def hollow(self) -> torch.Tensor:
        """A tensor with the shape, dtype and device of `decoded()`, and the memory of one element."""
        values = self.data.new_empty((), dtype=self.dtype).expand(self.shape)
        return values.mT if self._is_transposed else values

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if torch.compiler.is_compiling() and func is torch.Tensor.matmul:
            # torch.compile brings both `x @ weight` and `weight @ x` here as (x, weight).
            torch._dynamo.graph_break(msg="`@` on a cutjit layer's weight; use torch.matmul instead")
        # torch.compile cannot read the name of a built-in method.
        kwargs, name = kwargs or {}, "out=" if torch.compiler.is_compiling() else func.__name__
        target = (*args, *kwargs.values())[0] if _is_in_place(name) else kwargs.get("out")
        if isinstance(target, WeightView):
            raise _write_refusal(name)
        args, kwargs = _pytree.tree_map(
            lambda value: value.decoded() if isinstance(value, WeightView) else value, (args, kwargs)
        )
        return func(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in _ADDRESSES or not hasattr(torch.Tensor, name):
            raise AttributeError(f"A cutjit layer's weight has no attribute {name!r}.")
        if _is_in_place(name):
            raise _write_refusal(name)
        if name in _DEVICE_TESTS:
            return getattr(self.data, name)
        if name in _METADATA or name.startswith("new_"):
            return getattr(self.hollow(), name)
        return getattr(self.decoded(), name)

    def __getitem__(self, index: Any) -> Any:
        """Matrices and rows stay packed. Any other index picks from the decoded copy."""
        if isinstance(index, int | slice) and self.ndim > 1 + self._is_transposed:
            return WeightView(
                super().__getitem__(index), self.dtype, self._pre_quant_scale, self._is_transposed
            )
        return self.decoded()[index]

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """A move keeps the weight packed. A cast, or a match with a tensor, decodes it."""
        if any(isinstance(value, torch.dtype | torch.Tensor) for value in (*args, *kwargs.values())):
            return self.decoded().to(*args, **kwargs)
        moved, factors = super().to(*args, **kwargs), self._pre_quant_scale
        factors = None if factors is None else factors.to(moved.device, copy=True)
        return WeightView(moved, self.dtype, factors, self._is_transposed)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy or a pickle is a plain BlockScaled.
        return copyreg._reconstructor, (BlockScaled, object, None), self.__getstate__()  # type: ignore[attr-defined]

    __matmul__, __rmatmul__ = _decoding("__matmul__"), _decoding("__rmatmul__")
    __mul__, __rmul__ = _decoding("__mul__"), _decoding("__rmul__")
    __add__, __radd__ = _decoding("__add__"), _decoding("__radd__")
    __sub__, __rsub__ = _decoding("__sub__"), _decoding("__rsub__")
    __truediv__, __pow__, __neg__ = _decoding("__truediv__"), _decoding("__pow__"), _decoding("__neg__")
    __rtruediv__, __abs__ = _decoding("__rtruediv__"), _decoding("__abs__")
    __lt__, __le__ = _decoding("__lt__"), _decoding("__le__")
    __gt__, __ge__ = _decoding("__gt__"), _decoding("__ge__")
    # Without these, Python would rebind the name to a changed copy, and leave the layer as it was.
    __iadd__, __isub__, __imul__ = _refusing("+="), _refusing("-="), _refusing("*=")
    __itruediv__, __ipow__, __setitem__ = _refusing("/="), _refusing("**="), _refusing("An assignment")
