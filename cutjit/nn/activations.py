"""Writes a module's activation as an epilogue, by watching what it does to a small tensor."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from cutjit.codegen.epilogue import read_epilogue
from cutjit.errors import ConfigError, OperandError

_WIDTH = 8
_PLACES = {
    "halves": (slice(_WIDTH // 2), slice(_WIDTH // 2, None)),
    "interleaved": (slice(0, None, 2), slice(1, None, 2)),
}
_FUNCTIONS = ("abs", "erf", "exp", "log", "relu", "rsqrt", "sigmoid", "silu", "sqrt", "tanh")
_FORMS = {
    **{name: f"{name}({{0}})" for name in _FUNCTIONS},
    **{
        name: f"({{0}} {sign} {{1}})"
        for name, sign in {"add": "+", "sub": "-", "mul": "*", "div": "/"}.items()
    },
    **dict.fromkeys(("minimum", "clamp_max"), "min({0}, {1})"),
    **dict.fromkeys(("maximum", "clamp_min"), "max({0}, {1})"),
    **dict.fromkeys(("_to_copy", "alias", "clone", "detach"), "{0}"),
    "neg": "(-{0})",
    "rsub": "({1} - {0})",
}


class _Watcher(TorchDispatchMode):
    """Keeps an expression for each tensor that is computed from the probe."""

    def __init__(self, probe: torch.Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.probe = probe
        self.texts: dict[torch.Tensor, str] = {}
        self.gatings: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.is_view and args[0] not in self.texts:
            for view in result if isinstance(result, list | tuple) else [result]:
                self._name(view)
        else:
            self.texts[result] = self._call(func.overloadpacket.__name__, args, kwargs or {})
        return result

    def _name(self, view: torch.Tensor) -> None:
        for gating, places in _PLACES.items():
            for name, place in zip(("gate", "up"), places, strict=True):
                if torch.equal(view, self.probe[:, place]):
                    self.texts[view] = name
                    self.gatings.add(gating)

    def text(self, value: Any) -> str:
        if isinstance(value, int | float):
            return f"({float(value)!r})"
        if not isinstance(value, torch.Tensor) or value not in self.texts:
            raise OperandError("it reads a tensor that is neither the gate nor the up projection")
        return self.texts[value]

    def _call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        if name == "gelu":
            return f"{'gelu_tanh' if kwargs.get('approximate') == 'tanh' else 'gelu'}({self.text(args[0])})"
        if name == "pow" and isinstance(args[1], int | float) and args[1] in (1, 2, 3):
            return f"({' * '.join([self.text(args[0])] * int(args[1]))})"
        if name == "clamp":
            text = self.text(args[0])
            for function, bound, neutral in zip(
                ("max", "min"), args[1:], (-math.inf, math.inf), strict=False
            ):
                if isinstance(bound, torch.Tensor) or bound not in (None, neutral):
                    text = f"{function}({text}, {self.text(bound)})"
            return text
        is_plain = kwargs.get("dtype", torch.float32).is_floating_point if name == "_to_copy" else not kwargs
        # A third argument is a factor, which rsub may be given by position.
        if name not in _FORMS or len(args) > 2 or not (is_plain or name == "clone"):
            raise OperandError(f"it calls {name}, which no epilogue can")
        return _FORMS[name].format(*map(self.text, args))


def trace(function: Callable[[torch.Tensor], torch.Tensor], is_gated: bool) -> tuple[str, str | None]:
    """The `activation` and the `gating` of `Experts`. Raises `OperandError` to say why there are none."""
    # Inference mode would hand over composite operations, such as chunk and square, whole.
    with torch.inference_mode(False), torch.no_grad():
        probe = torch.arange(_WIDTH, dtype=torch.float32, device="cpu").unsqueeze(0)
        watcher = _Watcher(probe)
        if not is_gated:
            watcher.texts[probe] = "up"
        try:
            with watcher:
                result = function(probe)
            text = read_epilogue("activation", watcher.text(result))
            if len(watcher.gatings) != is_gated:
                raise OperandError("it takes neither halves of its input nor alternate columns")
        except (OperandError, ConfigError, RuntimeError) as error:
            raise OperandError(f"its activation cannot be fused: {str(error).rstrip('.')}") from None
    return text, next(iter(watcher.gatings), None)
