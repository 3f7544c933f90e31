"""cutjit in transformers' registry of quantisers.

transformers builds the model, places it on devices and loads its plain tensors. The quantiser hides the
others from it, and the cutjit layers' state too, and fills those layers afterwards.
"""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers.core_model_loading import WeightRenaming
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils import logging
from transformers.utils.quantization_config import QuantizationConfigMixin

from cutjit.errors import OperandError
from cutjit.nn.checkpoints.descriptions import OWN_CONFIG
from cutjit.nn.packed_module import PackedModule
from cutjit.nn.pretrained.conventions import is_pretrained, untie
from cutjit.nn.pretrained.streaming import Options, Stream

_METHOD = OWN_CONFIG["quant_method"]
_HIDDEN = "read_by_cutjit"


class Planned(Exception):
    """Carries a model out of `from_pretrained`, with its layers in place but still on the meta device."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model


@register_quantization_config(_METHOD)
class CutjitConfig(QuantizationConfigMixin):  # type: ignore[misc]
    def __init__(self, options: Options | None = None, **saved: Any) -> None:
        self.quant_method, self.options = _METHOD, options or Options()

    def to_dict(self) -> dict[str, Any]:
        return dict(OWN_CONFIG)


class _Hiding(WeightRenaming):  # type: ignore[misc]
    """Renames all but some tensors to one that the model has no place for."""

    def __init__(self, shown: set[str]) -> None:
        super().__init__(_HIDDEN, _HIDDEN)
        self._shown = shown

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return (source_key, None) if source_key in self._shown else (_HIDDEN, _HIDDEN)


def _hide_packed_state(layer: torch.nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for leaf in ("weight", *layer._buffers):
        state.pop(prefix + leaf, None)


@contextlib.contextmanager
def _unfilled(layer: PackedModule) -> Iterator[None]:
    """Keeps a layer's weight out of the state dict, and lets the model's initialisers do as they like."""
    layer._stand_in = layer.weight.hollow().clone()
    # transformers gives the buffers memory but no values, and a global scale must be finite.
    layer.weight_scale_2 = None
    with layer.register_state_dict_post_hook(_hide_packed_state):  # type: ignore[no-untyped-call]
        yield
    del layer._stand_in


@contextlib.contextmanager
def _as_unsaved_buffer(layer: torch.nn.Module, leaf: str) -> Iterator[None]:
    """transformers gives such a tensor memory on its device, and loads none of the same name into it."""
    parameter = layer._parameters.pop(leaf, None)
    layer.register_buffer(
        leaf, getattr(layer, leaf) if parameter is None else parameter.data, persistent=False
    )
    yield
    held = getattr(layer, leaf)
    if parameter is None:
        layer.register_buffer(leaf, held)
    else:
        setattr(layer, leaf, torch.nn.Parameter(held, parameter.requires_grad))


def _is_gpu(device: Any) -> bool:
    return device != "disk" and torch.device(device).type != "cpu"


@register_quantizer(_METHOD)
class CutjitQuantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = False
    is_compileable = True
    _stream: Stream | None = None
    _uses_gpu = False

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[None, dict[str, str]]:
        return None, {"quantization_config": json.dumps(OWN_CONFIG)}

    def validate_environment(self, device_map: Any = None, **others: Any) -> None:
        """transformers calls this before there is a model, and again once it has worked out a map."""
        if not isinstance(device_map, dict):
            self._uses_gpu = device_map is not None and torch.cuda.is_available()
            return
        self._uses_gpu = any(map(_is_gpu, device_map.values()))
        # What is offloaded is on the meta device by the time that it would be filled.
        filled = [*self._stream.layers, *sorted(self._stream.targets)] if self._stream else []
        for module, device in device_map.items():
            if device != "disk" and (_is_gpu(device) or not self._uses_gpu):
                continue
            if name := next(
                (name for name in filled if f"{name}.".startswith(module and f"{module}.")), None
            ):
                raise OperandError(
                    f"The device map offloads {name} to {device}, but what cutjit loads stays where it runs. "
                    "Give the model more GPU memory."
                )

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        is_unusable = dtype == torch.float32 and self._uses_gpu
        return (
            torch.bfloat16 if is_unusable and not self.quantization_config.options.is_dtype_given else dtype
        )

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None = None, device_map: Any = None, **others: Any
    ) -> None:
        options = self.quantization_config.options
        if not checkpoint_files:
            raise OperandError("cutjit loads a model from its files. For a state dict, use load_state_dict.")
        # transformers' modes make meta the default device, and slow down every look at a tensor.
        with torch._C.DisableTorchFunction():
            self._stream = stream = Stream(model, [Path(file) for file in checkpoint_files], options)
        if options.stops_when_planned:
            raise Planned(model)
        self.validate_environment(device_map)
        self._undo = contextlib.ExitStack()
        for layer in set(stream.layers.values()):
            self._undo.enter_context(_unfilled(layer))
        for name in stream.targets:
            module, _, leaf = name.rpartition(".")
            self._undo.enter_context(_as_unsaved_buffer(model.get_submodule(module), leaf))
        ignored = model._keys_to_ignore_on_load_unexpected
        self._undo.callback(setattr, model, "_keys_to_ignore_on_load_unexpected", ignored)
        model._keys_to_ignore_on_load_unexpected = {*(ignored or ()), _HIDDEN}
        # Jobs fill a tied weight under each of its names.
        untie(model, stream.theirs)

    def update_weight_conversions(
        self, weight_conversions: list[Any], *others: Any, **more: Any
    ) -> list[Any]:
        assert self._stream is not None
        keeps_names = self._stream.checkpoint.description.has_model_names
        return [_Hiding(self._stream.left), *([] if keeps_names else weight_conversions)]

    def _process_model_after_weight_loading(self, model: Any, **others: Any) -> Any:
        assert self._stream is not None
        self._undo.close()
        for job in logging.tqdm(self._stream.jobs, desc="Loading quantised weights"):
            self._stream.fill(job)
        for each in filter(is_pretrained, model.modules()):
            attach(each)
        model.config.quantization_config = model.hf_quantizer.quantization_config
        return model


def attach(model: Any) -> None:
    """Makes `save_pretrained` write the state dict as it is, and say so in the files' headers."""
    model.hf_quantizer, model._weight_conversions = CutjitQuantizer(CutjitConfig()), []
