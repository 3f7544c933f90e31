"""Finds a checkpoint's shards, checks that they are one whole set, and maps their tensors."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from cutjit.codegen.spelling import quoted
from cutjit.errors import OperandError

Tensors = dict[str, torch.Tensor]

_NUMBERED = re.compile(r"(?P<stem>.*)-(?P<number>\d{1,9})-of-(?P<count>\d{1,9})\.safetensors")


@dataclass(frozen=True)
class Stored:
    """A checkpoint as it lies on disk."""

    path: Path
    folder: Path
    tensors: Tensors
    metadata: dict[Path, dict[str, str]]
    """The text in each shard's header."""
    shards: dict[str, Path]
    """The file of each tensor."""


def parse_json(text: bytes, source: object) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise OperandError(f"{source} is not valid JSON: {error}.") from None


def _visible(folder: Path, pattern: str) -> list[Path]:
    # Copies made on macOS leave a hidden ._ file beside each real one.
    return sorted(file for file in folder.glob(pattern) if not file.name.startswith("."))


def _read_index(index: Path) -> dict[str, Path]:
    """The shard of each tensor."""
    match parse_json(index.read_bytes(), index):
        case {"weight_map": dict(names)} if names and all(isinstance(file, str) for file in names.values()):
            for file in map(Path, set(names.values())):
                if file.is_absolute() or ".." in file.parts:
                    raise OperandError(f"{index} names the shard {str(file)!r}, which is outside its folder.")
            return {name: index.parent / file for name, file in names.items()}
    raise OperandError(f"{index} is not a safetensors index: it needs a weight_map of names and their files.")


def _series(file: Path) -> tuple[str, str] | None:
    found = _NUMBERED.fullmatch(file.name)
    return (found["stem"], found["count"]) if found else None


def _check_none_is_missing(shards: Collection[Path], folder: Path) -> None:
    numbers: dict[tuple[str, int], set[int]] = defaultdict(set)
    for shard in shards:
        if found := _NUMBERED.fullmatch(shard.name):
            numbers[found["stem"], int(found["count"])].add(int(found["number"]))
    for (stem, count), present in numbers.items():
        if others := [other for its_stem, other in numbers if its_stem == stem and other != count]:
            raise OperandError(
                f"{folder} mixes shards of two saves of {stem}, one in {count} files and one in {others[0]}. "
                "Remove the older ones."
            )
        # gpt-oss has a shard 0 as well as 1 to `count`.
        if missing := next((number for number in range(1, count + 1) if number not in present), None):
            raise OperandError(f"{folder} lacks shard {missing} of {count} of {stem}. Fetch it again.")
        if max(present) > count:
            raise OperandError(f"{folder} has a shard {max(present)} of only {count} of {stem}. Remove it.")


def _check_none_is_left_out(shards: Collection[Path], index: Path) -> None:
    series = {_series(shard) for shard in shards} - {None}
    for file in _visible(index.parent, "*.safetensors"):
        if file not in shards and _series(file) in series:
            raise OperandError(f"{index} leaves out the shard {file.name}. Fetch the index again.")


def _locate(path: Path) -> tuple[list[Path], dict[str, Path]]:
    """The shards, and where the index, if there is one, puts each tensor."""
    index = path
    if path.is_dir():
        indexes, shards = _visible(path, "*.safetensors.index.json"), _visible(path, "*.safetensors")
        if len(indexes) > 1:
            raise OperandError(
                f"{path} has several indexes; name one of {', '.join(i.name for i in indexes)}."
            )
        if not indexes and not shards:
            raise OperandError(f"{path} holds no .safetensors file.")
        if not indexes:
            _check_none_is_missing(shards, path)
            return shards, {}
        index = indexes[0]
    elif path.suffix.lower() != ".json":
        return [path], {}
    places = _read_index(index)
    shards = sorted(set(places.values()))
    whole = index.with_name(index.name.removesuffix(".index.json"))
    if index != path and whole not in shards and whole.is_file():
        raise OperandError(f"{path} holds two saves, {whole.name} and {index.name}; name one of them.")
    _check_none_is_left_out(shards, index)
    return shards, places


def _read_shard(shard: Path, names: Iterable[str] | None = None) -> tuple[Tensors, dict[str, str]]:
    if not shard.is_file():
        raise OperandError(f"{shard} does not exist. Name a local file or folder, with all its shards.")
    try:
        with safe_open(shard, framework="pt") as file:
            names = file.keys() if names is None else names
            return {name: file.get_tensor(name) for name in names}, file.metadata() or {}
    except (SafetensorError, RuntimeError) as error:
        raise OperandError(
            f"{shard} cannot be read as safetensors: {error}. It may be cut short, or a Git LFS pointer."
        ) from None


def _locate_listed(shards: Sequence[Path]) -> tuple[list[Path], dict[str, Path]]:
    """The same shards, and their index if one lists just these."""
    for index in _visible(shards[0].parent, "*.safetensors.index*.json") if len(shards) > 1 else ():
        if set((places := _read_index(index)).values()) == set(shards):
            _check_none_is_left_out(shards, index)
            return list(shards), places
    return list(shards), {}


def _read(path: Path, listed: Sequence[Path]) -> Stored:
    shards, places = _locate_listed(listed) if listed else _locate(path)
    stored = Stored(path, path if path.is_dir() else path.parent, {}, {}, {})
    for shard in shards:
        tensors, stored.metadata[shard] = _read_shard(shard)
        # The index picks among copies. What it does not list is read too, as transformers reads it.
        for name in (name for name in tensors if places.get(name, shard) == shard):
            if name in stored.tensors:
                raise OperandError(f"{name} is in {shard.name} and in another file of {path}; name one file.")
            stored.tensors[name], stored.shards[name] = tensors[name], shard
    for name, shard in places.items():
        if name not in stored.tensors:
            raise OperandError(
                f"The index puts {quoted(name)} in {shard}, which lacks it. They are of different saves."
            )
    return stored


def read(path: Path, listed: Sequence[Path] = ()) -> Stored:
    """The checkpoint in a safetensors file, an index of shards, or their folder; or in `listed` shards."""
    try:
        return _read(path, listed)
    except OSError as error:
        raise OperandError(f"{path} cannot be read: {error}.") from None


def hollow(stored: Stored) -> Stored:
    """With the tensors on the meta device, so that no file stays mapped."""
    return replace(stored, tensors={name: tensor.to("meta") for name, tensor in stored.tensors.items()})


def reread(stored: Stored, names: Iterable[str]) -> Stored:
    """Only these tensors, mapped anew. The memory of what was read from them is freed when they are."""
    by_shard = defaultdict(list)
    for name in names:
        by_shard[stored.shards[name]].append(name)
    tensors: Tensors = {}
    for shard, its_names in by_shard.items():
        tensors |= _read_shard(shard, its_names)[0]
    return replace(stored, tensors=tensors)
