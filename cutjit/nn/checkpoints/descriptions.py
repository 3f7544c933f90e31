"""What a checkpoint says of itself: in config.json, hf_quant_config.json, headers and ComfyUI's markers."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from cutjit.codegen.formats import BLOCK_FORMATS, FP4_FORMATS
from cutjit.codegen.spelling import quoted
from cutjit.errors import OperandError
from cutjit.nn.checkpoints.files import Stored, parse_json
from cutjit.runtime.tensors import layouts

COMFY_MARKER = "comfy_quant"
OWN_CONFIG = {"quant_method": "cutjit", "version": 1}
"""The `quantization_config` of a saved model whose tensors are as its state dict has them."""

_MODELOPT_ALGORITHMS = {
    **dict.fromkeys(("nvfp4", "nvfp4_awq", "w4a16_nvfp4"), "nvfp4"),
    **dict.fromkeys(("mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8"), "mxfp4"),
}
_MODELOPT_FP8 = {"fp8": "fp8_rowwise", "fp8_per_channel_per_token": "fp8_rowwise", "fp8_pb_wo": "fp8_128x128"}
_FP8_METHODS = ("fp8", "fbgemm_fp8")
_FP8_PRESETS = {"fp8": "fp8_rowwise", "fp8_dynamic": "fp8_rowwise", "fp8_block": "fp8_128x128"}
_FP8_BLOCKS = {"fp8_128x128": [128, 128], "fp8_1x128": [1, 128]}
_MODELOPT_METHODS = ("modelopt", "modelopt_fp4", "modelopt_mixed")
_COMPRESSED_FORMATS = {"nvfp4-pack-quantized": "nvfp4", "mxfp4-pack-quantized": "mxfp4"}
# These leave it to each group of layers to say what it is.
_OPEN_FORMATS = ("", "dense", "fakequant", "mixed-precision", "float-quantized", "naive-quantized")
_FORMATS_BY_BLOCK = {BLOCK_FORMATS[format].block: format for format in FP4_FORMATS}
# A transform at one of these was multiplied into the weights before they were saved.
_FUSED_LOCATIONS = ("weight_input", "weight_output")
_EXTRA_ARITHMETIC = re.compile("rotat|hadamard|lora_rank|svd|has_zero_point|moe_sparsity", re.IGNORECASE)
_COMFY_FIELDS = ("format", "group_size", "orig_dtype", "orig_shape", "full_precision_matrix_mult")
_KV_CACHE_FIELDS = ("kv_cache_scheme", "kv_cache_quant_algo", "kv_cache_quantized_layers")


@dataclass
class Description:
    """The sum of a checkpoint's descriptions. With none, it allows whatever the tensors' names suggest."""

    formats: dict[str, set[str]] = field(default_factory=dict)
    """The formats that each description names, by its source."""
    other_schemes: list[str] = field(default_factory=list)
    """Why some layers are neither FP4 nor fp8. They can be read as stored, but no model takes them."""
    quantizes_kv_cache: bool = False
    comfy_layers: dict[str, str] = field(default_factory=dict)
    """The format of each layer that is stored in ComfyUI's way."""
    may_be_swizzled: bool = False
    """ModelOpt's exporter for diffusion models does not record whether it swizzled the block scales."""
    shows_row_major: bool = False
    """Whether some such scales have a shape that swizzled ones cannot have."""
    has_model_names: bool = False
    """Whether cutjit saved it, so that transformers has nothing to rename or convert."""


@dataclass(frozen=True)
class _Fields:
    """A JSON object, which knows where it came from. A null field is a missing one."""

    values: dict[str, Any]
    source: str
    prefix: str = ""

    @staticmethod
    def of(value: Any, source: str, name: str = "") -> _Fields:
        if not isinstance(value, dict):
            raise OperandError(
                f"{source}: {name or 'the description'} must be an object, not {quoted(value)}."
            )
        values = {key: item for key, item in value.items() if item is not None}
        return _Fields(values, source, name and f"{name}.")

    def says(self, key: str) -> str:
        return f"{self.source} says {self.prefix}{key}={quoted(self.values.get(key))}"

    def refusal(self, key: str, reason: str) -> OperandError:
        return OperandError(f"{self.says(key)}: {reason}.")

    def word(self, key: str) -> str:
        value = self.values.get(key, "")
        if not isinstance(value, str):
            raise self.refusal(key, "it must be a string")
        return value.lower()

    def child(self, key: str) -> _Fields:
        return _Fields.of(self.values.get(key, {}), self.source, self.prefix + key)

    def children(self, key: str) -> list[_Fields]:
        """The objects in a list, or the values of an object."""
        items = self.values.get(key)
        if isinstance(items, list):
            return [_Fields.of(item, self.source, f"{self.prefix}{key}[{i}]") for i, item in enumerate(items)]
        parent = self.child(key)
        return [parent.child(name) for name in parent.values]


def _check_group_size(fields: _Fields, format: str) -> None:
    block = BLOCK_FORMATS[format].block
    if fields.values.get("group_size", block) != block:
        raise fields.refusal("group_size", f"{format} has a scale for each {block} elements")


def _refuse_extra_arithmetic(fields: _Fields) -> None:
    for key, value in fields.values.items():
        if value and _EXTRA_ARITHMETIC.search(key):
            raise fields.refusal(key, "that changes the arithmetic, and cutjit does not apply it")
    sparsity = fields.child("sparsity_config")
    if sparsity.word("format") not in ("", "dense"):
        raise sparsity.refusal("format", "weights in a sparse format cannot be read; save them dense")
    transforms = fields.child("transform_config")
    if transforms.values and "config_groups" not in transforms.values:
        raise fields.refusal("transform_config", "it has no config_groups to say where the transforms apply")
    for scheme in transforms.children("config_groups"):
        for use in scheme.children("apply") or [scheme]:
            if use.word("location") not in _FUSED_LOCATIONS:
                raise use.refusal("location", "cutjit applies no transform, such as a rotation, at run time")


class _Reader:
    """Adds one description to a checkpoint's."""

    def __init__(self, description: Description, source: str) -> None:
        self._description, self._source = description, source

    def _allow(self, *formats: str) -> None:
        self._description.formats.setdefault(self._source, set()).update(formats)

    def _other_scheme(self, fields: _Fields, key: str) -> None:
        self._allow()
        self._description.other_schemes.append(fields.says(key))

    def quantization_config(self, config: _Fields) -> None:
        if "quantization" in config.values:  # ModelOpt's own form, as in hf_quant_config.json.
            _refuse_extra_arithmetic(config)
            config = config.child("quantization")
        method = config.word("quant_method").replace("compressed_tensors", "compressed-tensors")
        if method not in ("", "mxfp4", "compressed-tensors", *_MODELOPT_METHODS, *_FP8_METHODS):
            self._other_scheme(config, "quant_method")
            return
        _refuse_extra_arithmetic(config)
        self._description.quantizes_kv_cache |= any(config.values.get(key) for key in _KV_CACHE_FIELDS)
        if method == "mxfp4":
            self._allow("mxfp4")
        elif method in _FP8_METHODS:
            self._fp8_method(config)
        for layer in (config, *config.children("quantized_layers")):
            self._modelopt_algorithm(layer)
        self._compressed_format(config)
        groups = config.child("config_groups")
        for name, group in groups.values.items():
            if isinstance(group, list):  # The name of a preset, and the layers that it applies to.
                self._preset(groups, name)
            else:
                self._group(groups.child(name), config)

    def _fp8_method(self, config: _Fields) -> None:
        """As DeepSeek and transformers write it. With no block size, the scales' shapes tell."""
        if config.word("fmt") not in ("", "e4m3"):
            self._other_scheme(config, "fmt")
        elif "weight_block_size" in config.values:
            self._fp8_blocks(config, "weight_block_size")
        else:
            self._allow("fp8_rowwise", "fp8_128x128")

    def _fp8_blocks(self, fields: _Fields, key: str) -> None:
        if formats := [format for format, block in _FP8_BLOCKS.items() if fields.values.get(key) == block]:
            self._allow(*formats)
        else:
            self._other_scheme(fields, key)

    def _fp8_weights(self, weights: _Fields) -> None:
        if weights.values.get("symmetric", True) is not True:
            self._other_scheme(weights, "symmetric")
        elif weights.word("strategy") == "block":
            self._fp8_blocks(weights, "block_structure")
        elif weights.values.get("group_size", -1) == -1 and weights.word("strategy") in (
            "",
            "tensor",
            "channel",
        ):
            self._allow("fp8_rowwise")
        elif (
            weights.values.get("group_size") == BLOCK_FORMATS["fp8_1x128"].block
            and weights.word("strategy") == "group"
        ):
            self._allow("fp8_1x128")
        else:
            self._other_scheme(weights, "group_size" if "group_size" in weights.values else "strategy")

    def _modelopt_algorithm(self, fields: _Fields) -> None:
        algorithm = fields.word("quant_algo")
        if format := _MODELOPT_ALGORITHMS.get(algorithm):
            _refuse_extra_arithmetic(fields)
            _check_group_size(fields, format)
            self._allow(format)
        elif format := _MODELOPT_FP8.get(algorithm):
            if format == "fp8_128x128":
                _check_group_size(fields, format)
            self._allow(format)
        elif "fp4" in algorithm:
            raise fields.refusal("quant_algo", f"cutjit reads {', '.join(_MODELOPT_ALGORITHMS).upper()}")
        elif algorithm not in ("", "mixed_precision"):
            self._other_scheme(fields, "quant_algo")

    def _compressed_format(self, fields: _Fields) -> str | None:
        if format := _COMPRESSED_FORMATS.get(fields.word("format")):
            self._allow(format)
        elif fields.word("format") not in _OPEN_FORMATS:
            self._other_scheme(fields, "format")
        return format

    def _preset(self, groups: _Fields, name: str) -> None:
        if (format := name.lower().removesuffix("a16")) in FP4_FORMATS:
            self._allow(format)
        elif format in _FP8_PRESETS:
            self._allow(_FP8_PRESETS[format])
        elif format != "unquantized":
            self._other_scheme(groups, name)

    def _group(self, group: _Fields, config: _Fields) -> None:
        _refuse_extra_arithmetic(group)
        named, weights = self._compressed_format(group), group.child("weights")
        if not weights.values:
            # compressed-tensors describes quantised attention as a group with activations alone.
            self._description.quantizes_kv_cache |= "input_activations" in group.values
            return
        if weights.values.get("num_bits") not in (4, 8):
            self._other_scheme(weights, "num_bits")
            return
        if weights.word("type") != "float":
            self._other_scheme(weights, "type")
            return
        if group.values.get("output_activations"):
            raise group.refusal("output_activations", "cutjit does not quantise a layer's output")
        if weights.values["num_bits"] == 8:
            self._fp8_weights(weights)
        else:
            self._fp4_weights(weights, named or _COMPRESSED_FORMATS.get(config.word("format")))

    def _fp4_weights(self, weights: _Fields, format: str | None) -> None:
        if weights.values.get("symmetric", True) is not True:
            raise weights.refusal("symmetric", "FP4 weights with zero points cannot be read")
        if weights.values.get("actorder", False) not in (False, "weight", "static"):
            raise weights.refusal("actorder", "blocks must be runs of columns, not ordered by a g_idx")
        if weights.word("strategy") not in ("", "group", "tensor_group"):
            raise weights.refusal("strategy", "FP4 weights need a scale for each group of a row's elements")
        size = weights.values.get("group_size")
        format = format or (_FORMATS_BY_BLOCK.get(size) if isinstance(size, int) else None)
        if format is not None:
            _check_group_size(weights, format)
            self._allow(format)
        elif size is not None:
            raise weights.refusal("group_size", "nvfp4 has groups of 16 elements, and mxfp4 of 32")

    def comfy_layer(self, name: str, layer: _Fields) -> None:
        format = layer.word("format")
        if self._description.comfy_layers.setdefault(name, format) != format:
            raise layer.refusal("format", f"another description gives {name} another format")
        if format != "nvfp4":
            self._description.other_schemes.append(layer.says("format"))
            return
        _check_group_size(layer, format)
        for key, value in layer.values.items():
            if value and key not in _COMFY_FIELDS:
                raise layer.refusal(key, "that may change the arithmetic, and cutjit does not apply it")


def _beside(folder: Path, name: str) -> _Fields:
    file = folder / name
    try:
        return _Fields.of(parse_json(file.read_bytes(), file), str(file))
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not file.is_symlink():
            return _Fields({}, str(file))
        raise OperandError(f"{file} cannot be read: {error}.") from None


def _in_headers(stored: Stored, key: str) -> Iterator[_Fields]:
    for shard, metadata in stored.metadata.items():
        if key in metadata:
            source = f"{key} in the header of {shard}"
            yield _Fields.of(parse_json(metadata[key].encode(), source), source)


def _comfy_layers(stored: Stored) -> Iterator[tuple[str, _Fields]]:
    for header in _in_headers(stored, "_quantization_metadata"):
        if header.word("format_version").partition(".")[0] not in ("", "1"):
            raise header.refusal("format_version", "cutjit reads version 1")
        layers = header.child("layers")
        if not layers.values:
            raise header.refusal("layers", "it must describe each quantised layer")
        for name, layer in layers.values.items():
            fields = {"format": layer} if isinstance(layer, str) else layer
            yield name, _Fields.of(fields, header.source, f"layers.{name}")
    for key, tensor in stored.tensors.items():
        name, _, leaf = key.rpartition(".")
        if leaf == COMFY_MARKER:
            text, source = bytes(tensor.flatten().view(torch.uint8).tolist()), f"{key} in {stored.path}"
            yield name, _Fields.of(parse_json(text, source), source)


def read(stored: Stored) -> Description:
    """Raises `OperandError` for a field that is malformed, or that gives FP4 weights another meaning."""
    model = _beside(stored.folder, "config.json")
    embedded = list(_in_headers(stored, "quantization_config"))
    # A model that was converted in place keeps its old config.json, so the header comes first.
    for config in (*embedded, model.child("quantization_config")):
        if config.word("quant_method") == OWN_CONFIG["quant_method"]:
            if config.values.get("version") != OWN_CONFIG["version"]:
                raise config.refusal("version", f"this cutjit reads {OWN_CONFIG['version']}; upgrade it")
            return Description(has_model_names=True)
    description = Description(may_be_swizzled=any(c.word("quant_method") == "modelopt" for c in embedded))
    description.shows_row_major = description.may_be_swizzled and any(
        scales.ndim == 2 and layouts.scale_extents("128x4", *scales.shape) != scales.shape
        for name, scales in stored.tensors.items()
        if name.endswith("weight_scale") and f"{name}_2" in stored.tensors
    )
    for config in (
        model.child("quantization_config"),
        model.child("text_config").child("quantization_config"),
        model.child("compression_config"),
        _beside(stored.folder, "hf_quant_config.json"),
        *embedded,
    ):
        _Reader(description, config.source).quantization_config(config)
    for name, layer in _comfy_layers(stored):
        _Reader(description, layer.source).comfy_layer(name, layer)
    return description
