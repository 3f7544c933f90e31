"""`from_pretrained`."""

import copy
import dataclasses
import importlib.util
import os
from pathlib import Path
from typing import Any

import torch

from cutjit import settings
from cutjit.codegen import spelling
from cutjit.codegen.formats import HALF_DTYPES
from cutjit.errors import ConfigError, CutjitError, OperandError, ToolchainError
from cutjit.nn.conversion import Filter, check_filter
from cutjit.nn.inputs import Rounding
from cutjit.nn.packed_module import read_weight_format
from cutjit.nn.pretrained.streaming import Options

_HUB_KEYWORDS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)
# A config would take these too, but the model must see them.
_MODEL_KEYWORDS: tuple[str, ...] = ("dtype", "torch_dtype", "attn_implementation", "experts_implementation")
_AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForSeq2SeqLM")
_SHARDING_KEYWORDS = ("tp_plan", "tp_size", "distributed_config", "device_mesh")
_read_dtype = spelling.one_of(HALF_DTYPES, {"bf16": "bfloat16", "fp16": "float16"})


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    format: str | None = None,
    filter: Filter | None = None,
    quantize_a: bool = False,
    a_format: str | None = None,
    model_class: Any = None,
    **keywords: Any,
) -> Any:
    """A transformers model whose quantised layers are `cutjit.nn.Linear` and `cutjit.nn.Experts`.

    The checkpoint is ModelOpt's, compressed-tensors', gpt-oss's, DeepSeek's or one that such a model saved.
    With `format` it is a plain one, and layers are rounded as they are read: those for which
    `filter(name, layer)` is true, or else all but the head and the routers. `model_class` defaults to the one
    that the config names. Other keywords, such as `device_map` and `dtype`, go to its `from_pretrained`.

    Raises `OperandError` for a checkpoint that cannot be read or served.
    """
    return _load(
        name_or_folder, _options(format, filter, Rounding.read(quantize_a, a_format)), model_class, keywords
    )


def skeleton(
    folder: Path,
    format: str | None,
    dtype: str | None,
    quantize_a: bool,
    a_format: str | None,
    **keywords: Any,
) -> torch.nn.Module:
    """What `from_pretrained` gives, on the meta device. Of the weights' files it reads only the headers."""
    options = _options(format, None, Rounding.read(quantize_a, a_format))
    if dtype is not None:
        keywords["dtype"] = _read_dtype("dtype", dtype)
    model: torch.nn.Module = _load(
        folder, dataclasses.replace(options, stops_when_planned=True), None, keywords
    )
    return model


def _options(format: str | None, filter: Filter | None, rounding: Rounding) -> Options:
    check_filter(filter)
    if filter is not None and format is None:
        raise ConfigError("filter says which layers to convert, so it needs a format.")
    return Options(None if format is None else read_weight_format(format), filter, rounding)


def _load(name: str | os.PathLike[str], options: Options, model_class: Any, keywords: dict[str, Any]) -> Any:
    if not (
        importlib.util.find_spec("transformers")
        and importlib.util.find_spec("transformers.core_model_loading")
    ):
        raise ToolchainError(
            "Loading a model needs transformers 5. Install it: pip install 'cutjit[models]'."
        )
    import transformers

    from cutjit.nn.pretrained.quantizer import CutjitConfig, Planned

    for keyword in ("quantization_config", "gguf_file", *_SHARDING_KEYWORDS):
        if keywords.get(keyword) is not None:
            raise ConfigError(f"{keyword} does not go with cutjit's layers; leave it out.")
    options = dataclasses.replace(
        options,
        key_mapping=keywords.get("key_mapping"),
        is_dtype_given=(keywords.get("dtype") or keywords.get("torch_dtype")) not in (None, "auto"),
    )
    # Kernels from the hub may replace a whole block, and read its weights as plain tensors.
    keywords.setdefault("use_kernels", False)
    hub = {keyword: keywords[keyword] for keyword in _HUB_KEYWORDS if keyword in keywords}
    try:
        if (folder := settings.read_path(name)).is_dir():
            name = folder
        config, keywords = _config(name, keywords, hub)
        # These land beside the weights, where the checkpoint's reader looks for them.
        for file in ("config.json", "hf_quant_config.json"):
            transformers.utils.cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub)
        model_class = model_class or _model_class(config, bool(keywords.get("trust_remote_code")))
        return model_class.from_pretrained(
            name, config=config, quantization_config=CutjitConfig(options), **keywords
        )
    except Planned as planned:
        return planned.model
    except (CutjitError, MemoryError, torch.OutOfMemoryError, Warning):
        raise
    except Exception as error:
        # transformers checks little of a config or an index, so a bad one may raise anything.
        raise OperandError(f"{name} cannot be loaded: {type(error).__name__}: {error}") from error


def _config(name: object, keywords: dict[str, Any], hub: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The model's config, without what would call up another quantiser, and the keywords left over."""
    import transformers

    config = keywords.pop("config", None)
    if isinstance(config, transformers.PreTrainedConfig):
        config = copy.deepcopy(config)
    else:
        kept = {key: keywords.pop(key) for key in _MODEL_KEYWORDS if key in keywords}
        kept |= {key: keywords[key] for key in (*hub, "trust_remote_code") if key in keywords}
        config, unused = transformers.AutoConfig.from_pretrained(
            config or name, return_unused_kwargs=True, **keywords
        )
        keywords = {key: value for key, value in keywords.items() if key in unused} | kept
    for each in (config, config.get_text_config(decoder=True)):
        vars(each).pop("quantization_config", None)
    return config, keywords


def _model_class(config: Any, trusts_code: bool) -> Any:
    import transformers

    if trusts_code and (remote := getattr(config, "auto_map", None)):
        return getattr(transformers, next((name for name in _AUTO_CLASSES if name in remote), "AutoModel"))
    for name in config.architectures or ():
        if (named := getattr(transformers, name, None)) is not None and named.config_class is type(config):
            return named
    autos = (getattr(transformers, name) for name in _AUTO_CLASSES)
    return next((auto for auto in autos if type(config) in auto._model_mapping), transformers.AutoModel)
