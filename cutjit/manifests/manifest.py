"""Manifests: the kernels and workloads that a deployment needs, checked and in canonical form."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cutjit import settings
from cutjit.codegen.config import FIELDS, KernelConfig, as_config
from cutjit.codegen.gpus import GPUS, Gpu, read_arch, read_gpu_name, usual_gpus
from cutjit.codegen.render import Source
from cutjit.codegen.spelling import Reader, quoted, suggestion, text_of
from cutjit.errors import ConfigError
from cutjit.manifests import sources
from cutjit.manifests.shapes import EXTENTS, ShapeSet, listed
from cutjit.manifests.text import parse_text, read_text

VERSION = 1
MAX_ENTRIES = 2048
"""An entry counts once for each of its targets."""
MAX_COMBINATIONS = 16384
"""Of the extents that workloads list, in all. A range counts as one."""

_KINDS = ("kernel", "workload")
_OTHER_NAMES = {f"{name}s": name for name in (*_KINDS, "arch", "gpu")} | {"activation": "epilogue"}


@dataclass(frozen=True)
class KernelEntry:
    """One config for one target. Without an `arch` it is for the current GPU."""

    place: str
    """Where the entry was written, for messages."""
    config: KernelConfig
    own_source: Source | None = None
    written: Mapping[str, Any] | None = None
    """The entry as a manifest holds it, if it names a folder of source."""

    def copied_to(self, folder: str) -> tuple[KernelEntry, dict[str, bytes]]:
        """The entry with a copy of its own source below `folder`, and the files of that copy."""
        if self.own_source is None:
            return self, {}
        name = hashlib.sha256((self.config.to_json() + self.own_source.digest).encode()).hexdigest()[:16]
        files = sources.files_of(self.config, self.own_source)
        written = self.config.to_dict() | {"source": f"{folder}/{name}"}
        return replace(self, written=written), {f"{folder}/{name}/{n}": data for n, data in files.items()}


@dataclass(frozen=True)
class Workload:
    """Calls with a partial config on some GPU models of one target; with none, on the current GPU."""

    place: str
    config: KernelConfig
    shapes: ShapeSet
    gpus: tuple[Gpu, ...]

    def to_dict(self) -> dict[str, Any]:
        """Known models stand in for `arch`, which would pin the entry, so that `--gpu` can replace them."""
        fields = self.config.to_dict()
        if names := [gpu.name for gpu in self.gpus if gpu.name in GPUS]:
            fields = self.config.replace(arch=None).to_dict() | {"gpu": names}
        return fields | self.shapes.to_dict()


@dataclass(frozen=True)
class Manifest:
    kernels: tuple[KernelEntry, ...]
    workloads: tuple[Workload, ...]

    def to_dict(self) -> dict[str, Any]:
        """A document that reads back as this manifest, with each entry naming its own target."""
        workloads = [workload.to_dict() for workload in self.workloads]
        kernels = [entry.written or entry.config.to_dict() for entry in self.kernels]
        return {"version": VERSION, "workload": workloads, "kernel": kernels}

    def with_copies(self, folder: str) -> tuple[Manifest, dict[str, bytes]]:
        """The manifest with each own source copied below `folder`, and the files that must lie beside it."""
        copies = [entry.copied_to(folder) for entry in self.kernels]
        files = {name: data for _, own in copies for name, data in own.items()}
        return replace(self, kernels=tuple(entry for entry, _ in copies)), files


ManifestSource = str | os.PathLike[str] | Manifest | KernelConfig | Mapping[str, Any] | Iterable[Any]


@contextlib.contextmanager
def errors_at(place: str) -> Iterator[None]:
    """Says in each `ConfigError` where the fault was written."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{place}: {error}") from None


def _key(written: object) -> str:
    name = text_of(written).strip().lower().replace("-", "_").replace(" ", "_")
    return _OTHER_NAMES.get(name, name)


def _table(value: Any, known: Sequence[str], what: str) -> dict[str, Any]:
    """A table under its keys' canonical names. JSON's null is a key left out."""
    if not isinstance(value, Mapping):
        raise ConfigError(f"{what} is a table of {', '.join(known[:3])} and so on, not {quoted(value)}.")
    table: dict[str, Any] = {}
    for written, item in value.items():
        name = _key(written)
        if name not in known:
            raise ConfigError(f"{what} has no {quoted(written)}.{_remedy(name, known)}")
        if name in table:
            raise ConfigError(f"{name} is given twice, the second time as {quoted(written)}.")
        table[name] = item
    return {name: item for name, item in table.items() if item is not None}


def _remedy(name: str, known: Sequence[str]) -> str:
    if name in EXTENTS:
        return " Extents belong in a [[workload]] entry."
    if name == "source":
        return " It belongs in a [[kernel]] entry: selection never picks a kernel with its own source."
    if name in FIELDS:
        return " It belongs in a [[kernel]] or [[workload]] entry."
    return suggestion(name, known) or f" It takes {', '.join(known)}."


def _names(field: str, value: Any, read: Reader) -> tuple[str, ...]:
    if value is None:
        return ()
    items = [
        part
        for item in listed(value)
        for part in (re.split("[,;]", item) if isinstance(item, str) else [item])
    ]
    if not items:
        raise ConfigError(f"{field} is an empty list; name at least one, or leave it out.")
    return tuple(dict.fromkeys(read(field, item) for item in items))


@dataclass(frozen=True)
class _Targets:
    archs: tuple[str, ...]
    gpu_names: tuple[str, ...]

    @classmethod
    def pop(cls, table: dict[str, Any]) -> _Targets:
        archs = _names("arch", table.pop("arch", None), read_arch)
        gpu_names = _names("gpu", table.pop("gpu", None), read_gpu_name)
        for name in gpu_names:
            if archs and GPUS[name].arch not in archs:
                raise ConfigError(f"gpu={name} is {GPUS[name].arch}, but arch is {', '.join(archs)}.")
        return cls(archs, gpu_names)


class _Reader:
    def __init__(
        self, name: str, gpu_names: Sequence[str], allow_nvcc_flags: bool, allow_source: bool, home: Path
    ) -> None:
        self._name, self._allow_source, self._home = name, allow_source, home
        self._gpu_names = _names("gpu", gpu_names or None, read_gpu_name)
        self._allow_nvcc_flags = allow_nvcc_flags
        self._default = _Targets((), ())
        self._kernels: list[KernelEntry] = []
        self._workloads: list[Workload] = []
        self._combinations = 0

    def read(self, document: Any) -> Manifest:
        with errors_at(self._name):
            table = _table(_as_document(document), (*_KINDS, "arch", "gpu", "version"), "A manifest")
            if (version := table.get("version", VERSION)) not in (VERSION, str(VERSION)):
                raise ConfigError(f"version={quoted(version)}, but this cutjit reads version {VERSION}.")
            self._default = _Targets.pop(table)
        for kind in _KINDS:
            for number, entry in enumerate(listed(table.get(kind, [])), start=1):
                place = f"{self._name}, {kind} {number}"
                with errors_at(place):
                    self._add(kind, place, entry)
                    self._check_limits()
        return Manifest(tuple(self._kernels), tuple(self._workloads))

    def _add(self, kind: str, place: str, entry: Any) -> None:
        others = EXTENTS if kind == "workload" else ("source",)
        table = _table(entry, (*FIELDS, "gpu", *others), f"A {kind} entry")
        source, written = table.pop("source", None), None
        if not isinstance(source, Source | None):
            folder = self._source_folder(source)
            written = table | {"source": os.fspath(source)}
            source = sources.from_folder(folder)
            table = _with_config_in(folder, source, table)
        targets = self._gpus_by_arch(_Targets.pop(table))
        extents = {name: table.pop(name) for name in EXTENTS if name in table}
        config = KernelConfig(**table)
        if config.op is None:
            raise ConfigError("The entry needs op.")
        if config.nvcc_flags and not self._allow_nvcc_flags:
            raise ConfigError(
                "nvcc_flags can make the compiler run any program. If you trust this manifest, pass "
                "--allow-nvcc-flags (allow_nvcc_flags=True in Python)."
            )
        if kind == "kernel":
            self._kernels += [
                KernelEntry(place, config.replace(arch=arch), source, written) for arch in targets
            ]
            return
        shapes = ShapeSet.read(config, extents)
        self._workloads += [Workload(place, config.replace(arch=a), shapes, g) for a, g in targets.items()]
        self._combinations += shapes.combinations * len(targets)

    def _source_folder(self, written: Any) -> Path:
        if not self._allow_source:
            raise ConfigError(
                "source names code that would be compiled, and run by whoever loads it. If you trust this "
                "manifest, pass --allow-source (allow_source=True in Python)."
            )
        if not isinstance(written, str | os.PathLike) or not str(written).isprintable():
            raise ConfigError(f"source={quoted(written)} is not the path of a folder.")
        return (
            settings.read_path(written) if str(written).startswith("~") else (self._home / written).absolute()
        )

    def _gpus_by_arch(self, own: _Targets) -> dict[str | None, tuple[Gpu, ...]]:
        """An entry's own `arch` always holds. The caller's GPUs replace all else that the manifest says."""
        gpus = [GPUS[name] for name in self._gpu_names or own.gpu_names or self._default.gpu_names]
        inherited = () if self._gpu_names or own.gpu_names else self._default.archs
        archs = own.archs or inherited or [gpu.arch for gpu in gpus]
        if not archs:
            return {None: ()}
        return {arch: tuple([gpu for gpu in gpus if gpu.arch == arch] or usual_gpus(arch)) for arch in archs}

    def _check_limits(self) -> None:
        if len(self._kernels) + len(self._workloads) > MAX_ENTRIES:
            raise ConfigError(f"A manifest may hold only {MAX_ENTRIES} entries times targets; split it.")
        if self._combinations > MAX_COMBINATIONS:
            raise ConfigError(
                f"The workloads list {self._combinations} combinations of extents, but the limit is "
                f'{MAX_COMBINATIONS}. A range such as m = "1..4096" counts as one.'
            )


def _with_config_in(folder: Path, source: Source, table: dict[str, Any]) -> dict[str, Any]:
    """An entry's fields with those that its source was written for, which it may repeat but not change."""
    if "op" in table and not (folder / sources.CONFIG_FILE).exists():
        return table
    config = sources.config_in(folder, source)
    given = KernelConfig(**{name: value for name, value in table.items() if name not in ("arch", "gpu")})
    sources.check_same_kernel(given, config, given.to_dict(), "Leave it out.")
    return config.to_dict() | table


def _has_entries(table: Mapping[str, Any]) -> bool:
    return any(_key(name) in _KINDS for name in table)


def _as_document(value: Any) -> Any:
    """Takes a lone entry, or a list of entries, as the manifest that holds them."""
    if isinstance(value, Mapping) and "op" in map(_key, value) and not _has_entries(value):
        value = [value]
    if not isinstance(value, list):
        return value
    document: dict[str, list[Any]] = {kind: [] for kind in _KINDS}
    for entry in value:
        has_extents = isinstance(entry, Mapping) and any(_key(name) in EXTENTS for name in entry)
        document["workload" if has_extents else "kernel"].append(entry)
    return document


def _items(source: Any) -> list[Any]:
    """An expert layer's kernels, as `select` returns them, stand for each library of its steps."""
    is_one = isinstance(source, Mapping) or hasattr(source, "builds") or not isinstance(source, Iterable)
    given = [source] if is_one else source
    return [part for item in given for part in (item.builds if hasattr(item, "products") else [item])]


def _fields(item: Any) -> Any:
    """The fields of a mapping, a config, or a kernel."""
    if isinstance(item, Mapping):
        return item
    source = getattr(item, "own_source", None)
    return as_config(getattr(item, "config", item)).to_dict() | ({"source": source} if source else {})


def read_document(
    document: Any,
    name: str,
    *,
    gpus: Sequence[str] = (),
    allow_nvcc_flags: bool = False,
    allow_source: bool = False,
    home: Path | None = None,
) -> Manifest:
    """Checks parsed TOML or JSON, which may hold no entries. `name` stands for it in messages.

    Folders of source are looked for from `home`, or else from the current folder.
    """
    return _Reader(name, gpus, allow_nvcc_flags, allow_source, home or Path()).read(document)


def read_manifest(
    source: ManifestSource,
    *,
    gpus: Sequence[str] = (),
    allow_nvcc_flags: bool = False,
    allow_source: bool = False,
) -> Manifest:
    """Reads a TOML or JSON file, the same as a mapping, or one or more configs, kernels or entries.

    `gpus` replaces the manifest's default targets. Configs that a program passes may carry `nvcc_flags`,
    and its kernels their own source.

    Raises `ConfigError`, naming the file and the entry. Whether a config is legal is checked on expansion.
    """
    if isinstance(source, Manifest):
        return source
    if isinstance(source, str | os.PathLike):
        path = settings.read_path(source)
        name, document, home = str(source), parse_text(read_text(path), path), path.parent
    elif isinstance(source, Mapping) and "op" not in map(_key, source):
        name, document, home = "The manifest", source, None
    else:
        items = _items(source)
        return read_document(
            [*map(_fields, items)], "The configs", gpus=gpus, allow_nvcc_flags=True, allow_source=allow_source
        )
    manifest = read_document(
        document, name, gpus=gpus, allow_nvcc_flags=allow_nvcc_flags, allow_source=allow_source, home=home
    )
    if not manifest.kernels and not manifest.workloads:
        raise ConfigError(f"{name}: there is no [[kernel]] or [[workload]] entry.")
    return manifest
