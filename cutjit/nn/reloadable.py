"""A packed module's state dict, and loads that write to the addresses that it has."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from cutjit.codegen.formats import FP4_FORMATS
from cutjit.errors import OperandError
from cutjit.nn import packed
from cutjit.nn.inputs import Rounding
from cutjit.nn.packed_module import BUFFERS, PackedModule
from cutjit.runtime.block_scaled import BlockScaled
from cutjit.runtime.tensors.packed import DATA_DTYPES, SCALE_DTYPES

# Other tools' tensors, each of which changes what the weights beside it mean.
_FOREIGN_TENSORS = ("comfy_quant", "weight_zero_point", "weight_g_idx", "svdquant_lora_a", "svdquant_lora_b")


class Reloadable(PackedModule):
    """The state dict is row-major, under ModelOpt's names."""

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        plain = packed.in_layouts(self._held(), "row_major", "row_major")
        scales = plain.scales.view(SCALE_DTYPES["nvfp4"]) if self.format == "nvfp4" else plain.scales
        data = plain.data if self.format in FP4_FORMATS else plain.data.view(DATA_DTYPES[self.format])
        tensors = {"weight": data, "weight_scale": scales}
        for name, tensor in (tensors | {name: self._buffers[name] for name in BUFFERS[2:]}).items():
            if tensor is not None:
                destination[prefix + name] = tensor.detach().contiguous()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        others = dict(state_dict)
        names = ["weight", "weight_scale", *(["weight_scale_2"] if self.format == "nvfp4" else [])]
        found = {name: others.pop(prefix + name) for name in names if prefix + name in others}
        scales = [others.pop(prefix + name, None) for name in ("input_scale", "pre_quant_scale")]
        missing_keys += [prefix + name for name in names if name not in found]
        assigns = local_metadata.get("assign_to_params_buffers", False)
        try:
            if foreign := [name for name in _FOREIGN_TENSORS if prefix + name in others]:
                raise OperandError(f"{foreign[0]} changes what it means; use cutjit.nn.load_checkpoint.")
            if self.format != "nvfp4" and prefix + "weight_scale_2" in others:
                raise OperandError(f"it has a weight_scale_2, as nvfp4 does, but the layer is {self.format}.")
            if len(found) == len(names):
                self._load_weight(found, *scales, assigns=assigns)
            elif found:
                raise OperandError(f"{', '.join(names)} load only together; quantise plain weights first.")
            elif any(scale is not None for scale in scales):
                raise OperandError("input_scale and pre_quant_scale load only with the weights.")
        except OperandError as error:
            error_msgs.append(f"{prefix}weight: {error}")
            return
        if assigns and isinstance(bias := others.get(prefix + "bias"), torch.Tensor):
            others[prefix + "bias"] = packed.own(bias, bias.device)
        super()._load_from_state_dict(
            others, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _load_weight(self, found: dict[str, Any], *scales: Any, assigns: bool) -> None:
        factor = found.get("weight_scale_2")
        weight = BlockScaled(found["weight"], found["weight_scale"], self.format, global_scale=factor)
        held = self._held()
        if weight.shape != held.shape:
            raise OperandError(f"the weights have shape {list(weight.shape)}, not {list(held.shape)}.")
        if not assigns and (held.device.type == "meta") != (weight.device.type == "meta"):
            raise OperandError(
                "only one of the layer and the state dict is on the meta device; pass assign=True, or call "
                "to_empty first."
            )
        input_scale, pre_quant_scale = scales
        self._plan_load(packed.checked(weight), input_scale, pre_quant_scale, assigns=assigns)()

    def _plan_load(
        self,
        weight: BlockScaled,
        input_scale: Any,
        pre_quant_scale: Any,
        *,
        rounding: Rounding | None = None,
        assigns: bool = False,
    ) -> Callable[[], None]:
        """Checks a load, and returns what performs it: in place where there is room, for graphs to see."""
        held, rounding = self._held(), rounding if rounding and rounding.quantize_a else self._rounding
        weight = packed.widened(weight) if self.format == "fp8_1x128" else weight
        scales = self._read_scales(weight, rounding, input_scale, pre_quant_scale)
        if assigns or held.device.type == "meta":
            return functools.partial(self._adopt, weight, *scales, weight.device, rounding)
        if rounding != self._rounding:
            reason: str | None = "quantize_a or a_format changes"
        elif rounding.result(weight.format) == "nvfp4" and (input_scale is None) != (
            self.input_scale is None
        ):
            reason = "it gains or loses an input_scale"
        elif pre_quant_scale is not None and self.pre_quant_scale is None:
            reason = "it gains a pre_quant_scale"
        else:
            reason = packed.why_no_room(held, weight)
        if reason is not None:
            packed.refuse_to_move_under_graphs(held.device, reason)
        if (weight.format, rounding) == (self.format, self._rounding):
            return functools.partial(self._overwrite, weight, *scales)
        return functools.partial(self._adopt, weight, *scales, held.device, rounding)

    def _overwrite(
        self, weight: BlockScaled, input_scale: torch.Tensor | None, pre_quant_scale: torch.Tensor | None
    ) -> None:
        if packed.why_no_room(self._held(), weight):
            self.weight_scale_2 = self.weight_packed.new_ones(weight.shape[:-1], dtype=torch.float32)
        packed.overwrite(self._held(), weight)
        if pre_quant_scale is None and self.pre_quant_scale is not None:
            pre_quant_scale = torch.ones(())
        for name, value in (("input_scale", input_scale), ("pre_quant_scale", pre_quant_scale)):
            if value is not None and (buffer := self._buffers[name]) is not None:
                packed.write(buffer, value)
            else:
                setattr(self, name, None if value is None else packed.own(value, self.weight_packed.device))
