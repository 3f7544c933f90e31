"""Reads safetensors checkpoints, and gathers each quantised weight's tensors into a `BlockScaled`."""

import json
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from cutjit.errors import OperandError
from cutjit.runtime.block_scaled import BlockScaled

Tensors = dict[str, torch.Tensor]
Weights = dict[str, torch.Tensor | BlockScaled]

_INDEX_PATTERN = "*.safetensors.index.json"
_MX_SCALE_DTYPES = (torch.uint8, torch.float8_e8m0fnu)
_FP4_DTYPES = (torch.uint8, torch.float4_e2m1fn_x2)


def _read_index(index: Path) -> dict[Path, list[str] | None]:
    try:
        weight_map = json.loads(index.read_bytes())["weight_map"]
        places = [(name, Path(shard)) for name, shard in weight_map.items()]
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise OperandError(f"{index} is not a safetensors index with a weight_map: {error!r}.") from None
    shards: dict[Path, list[str]] = {}
    for name, shard in places:
        if shard.is_absolute() or ".." in shard.parts:
            raise OperandError(f"{index} names the shard {str(shard)!r}, which is outside its folder.")
        shards.setdefault(index.parent / shard, []).append(name)
    return dict(shards)


def _shards(path: Path) -> dict[Path, list[str] | None]:
    """Each file of a checkpoint, and the names to read from it if not all."""
    if not path.is_dir():
        return _read_index(path) if path.suffix.lower() == ".json" else {path: None}
    # Copies made on macOS leave a hidden ._ file beside each real one.
    indexes, files = (
        sorted(file for file in path.glob(pattern) if not file.name.startswith("."))
        for pattern in (_INDEX_PATTERN, "*.safetensors")
    )
    if len(indexes) > 1:
        raise OperandError(f"{path} has several indexes; name one of {', '.join(i.name for i in indexes)}.")
    if not indexes and not files:
        raise OperandError(f"{path} holds no .safetensors file.")
    return _read_index(indexes[0]) if indexes else dict.fromkeys(files)


def _read_shard(shard: Path, names: list[str] | None) -> Iterator[tuple[str, torch.Tensor]]:
    if not shard.is_file():
        raise OperandError(f"{shard} does not exist. Name a local file or folder, with all its shards.")
    try:
        with safe_open(shard, framework="pt") as file:
            for name in file.keys() if names is None else names:
                yield name, file.get_tensor(name)
    except (SafetensorError, OSError) as error:
        raise OperandError(
            f"{shard} cannot be read as safetensors: {error}. It may be cut short, or a Git LFS pointer."
        ) from None


def _read_tensors(path: Path) -> Tensors:
    tensors: Tensors = {}
    for shard, names in _shards(path).items():
        for name, tensor in _read_shard(shard, names):
            if name in tensors:
                raise OperandError(f"{name} is in {shard.name} and in another file of {path}; name one file.")
            tensors[name] = tensor
    return tensors


def _take(tensors: Tensors, name: str) -> torch.Tensor:
    if name not in tensors:
        raise OperandError(f"{name} is missing. If the checkpoint is sharded, name its folder.")
    return tensors.pop(name)


def _compressed_tensors(tensors: Tensors, name: str) -> BlockScaled:
    """This library stores the reciprocals of global scales."""
    data, scales = tensors.pop(f"{name}_packed"), _take(tensors, f"{name}_scale")
    if data.dtype not in _FP4_DTYPES:
        raise OperandError(f"it is packed as {data.dtype}, but only NVFP4 and MXFP4 can be read.")
    if scales.dtype in _MX_SCALE_DTYPES:
        return BlockScaled(data, scales, "mxfp4")
    layer = name.removesuffix("weight")
    if (input_scale := tensors.pop(f"{layer}input_global_scale", None)) is not None:
        tensors[f"{layer}input_scale"] = input_scale.float().reciprocal()
    global_scale = _take(tensors, f"{name}_global_scale").float().reciprocal()
    return BlockScaled(data, scales, "nvfp4", global_scale=global_scale)


def _modelopt(tensors: Tensors, name: str) -> BlockScaled:
    data, scales = tensors.pop(name), _take(tensors, f"{name}_scale")
    if scales.dtype in _MX_SCALE_DTYPES:
        return BlockScaled(data, scales, "mxfp4")
    return BlockScaled(data, scales, "nvfp4", global_scale=_take(tensors, f"{name}_scale_2"))


def _gpt_oss(tensors: Tensors, name: str) -> BlockScaled:
    separator = "_" if f"{name}_blocks" in tensors else "."
    blocks, scales = tensors.pop(f"{name}{separator}blocks"), _take(tensors, f"{name}{separator}scales")
    return BlockScaled(blocks.flatten(-2), scales, "mxfp4")


def read(path: Path) -> Weights:
    """The checkpoint's tensors by name, on the CPU. Raises `OperandError`, naming the file or the weight."""
    tensors = _read_tensors(path)
    quantized: Weights = {}
    for key, tensor in list(tensors.items()):
        leaf = key.rpartition(".")[2]
        if leaf == "weight_packed":
            name, gather = key.removesuffix("_packed"), _compressed_tensors
        elif leaf == "weight" and tensor.dtype in _FP4_DTYPES:
            name, gather = key, _modelopt
        elif key.endswith(("_blocks", ".blocks")) and tensor.dtype in _FP4_DTYPES and tensor.ndim > 1:
            name, gather = key[: -len(".blocks")], _gpt_oss
        else:
            continue
        try:
            quantized[name] = gather(tensors, name)
        except OperandError as error:
            raise OperandError(f"Cannot read {name} from {path}: {error}") from None
    return dict(sorted((tensors | quantized).items()))
