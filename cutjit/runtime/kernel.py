"""`Kernel`: one complete config, its source, its build and its call."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from cutjit import cache, runtime, settings
from cutjit.codegen.config import KernelConfig, as_config, unchecked_replace
from cutjit.codegen.legality import SWEPT_FIELDS, Resolved, completions, resolve
from cutjit.codegen.render import Source, render
from cutjit.codegen.spelling import quoted
from cutjit.errors import CacheMissError, ConfigError
from cutjit.manifests import sources
from cutjit.runtime import devices, inspection, libraries

if TYPE_CHECKING:
    from cutjit.cache.recipe import Recipe
    from cutjit.codegen.family import Family

ConfigLike = KernelConfig | Mapping[str, Any] | None

# Every own source of this process by its digest, which is all that a traced graph holds of it.
_own_sources: dict[str, Source] = {}


class Kernel:
    """A config and its source, generated or a person's own. Nothing is built until something needs the build.

    It may stand for several libraries, which are its `builds`. The source, key and reports are the product's.
    """

    def __init__(self, resolved: Resolved) -> None:
        self.resolved = resolved
        self.config: KernelConfig = resolved.requested
        self.config_json = resolved.config_json
        self.own_source = resolved.own_source
        """None unless the source or a header differs from what the config generates."""
        self.mark = resolved.mark

    @classmethod
    def from_folder(cls, folder: str | os.PathLike[str]) -> Kernel:
        """The kernel in a folder that `cutjit inspect --output` wrote, as its files are now.

        Reads config.json, kernel.cu and the headers that it reaches. Raises `ConfigError`.
        """
        path = settings.read_path(folder)
        source = sources.from_folder(path)
        return kernel_of(sources.config_in(path, source), source)

    def with_source(self, text: str, headers: Mapping[str, str] | None = None) -> Kernel:
        """A kernel with the same config and operands, built from `text`.

        `headers` replaces or adds headers, by their include paths. The others stay this kernel's.
        """
        given = {} if headers is None else headers
        if not isinstance(given, Mapping):
            raise ConfigError(f"headers is a dict of texts by include path, not {quoted(headers)}.")
        source = sources.from_text(text, {**self.headers, **given})
        for name in given.keys() - source.headers.keys():
            raise ConfigError(f"The source does not include {name}; it reaches {', '.join(source.headers)}.")
        return _with(self.resolved, source)

    def __repr__(self) -> str:
        own = f", source={self.own_source.digest[:12]!r}" if self.own_source else ""
        return f"{repr(self.config).replace('KernelConfig', 'Kernel', 1)[:-1]}{own})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Kernel) and self.config_json == other.config_json

    def __hash__(self) -> int:
        return hash(self.config_json)

    def __reduce__(self) -> tuple[Any, ...]:
        if source := self.own_source:
            return _unpickled, (self.config.to_dict(), source.text, dict(source.headers))
        return get_kernel, (self.config.to_dict(),)

    @property
    def family(self) -> Family:
        return self.resolved.family

    @property
    def builds(self) -> tuple[Kernel, ...]:
        """One kernel for each library that a call launches."""
        resolved = self.resolved
        parts = (resolved.library, *resolved.helpers)
        return tuple(self if part == resolved else Kernel(part) for part in parts)

    @functools.cached_property
    def recipe(self) -> Recipe:
        return libraries.recipe_of(self.resolved)

    @property
    def source(self) -> str:
        """The CUDA C++. Needs no compiler and no GPU."""
        return self.recipe.source

    @property
    def headers(self) -> dict[str, str]:
        """The text of each header that the source reaches, other than CUTLASS's, by its include path."""
        return dict(self.recipe.headers)

    @functools.cached_property
    def key(self) -> str:
        """The name of the kernel in caches and bundles. Needs no compiler and no GPU."""
        return cache.key_of(self.recipe)

    def build(self) -> Kernel:
        """Compiles the kernel unless it is cached, and returns it. Needs no GPU.

        Raises `ToolchainError` or `CompileError`; with compiling off, `CacheMissError`.
        """
        for part in self.builds:
            cache.obtain(part.recipe)
        return self

    def load(self) -> Kernel:
        """Like `build`, and also loads the library, so that the first call does not."""
        for part in self.builds:
            libraries.entry_points(part.resolved)
        return self

    @functools.cached_property
    def ptx(self) -> str:
        return inspection.ptx(cache.obtain(self.recipe))

    @functools.cached_property
    def sass(self) -> str:
        return inspection.sass(cache.obtain(self.recipe))

    @functools.cached_property
    def resources(self) -> inspection.Resources:
        """Registers, shared memory and spills."""
        return inspection.resources(cache.obtain(self.recipe))

    def __call__(self, a: Any, b: Any = None, *, out: Any = None, **operands: Any) -> Any:
        """Computes the config's `op`, with the operands of the operation of that name.

        Raises `OperandError` if the operands do not suit the config, and `LaunchError` if the GPU does not.
        """
        return runtime.operations.call_kernel(self, a, b, out, operands)


class LayerKernels(Kernel):
    """What `select` gives for an expert layer. It unpacks into its two products' kernels, and so pins both as
    `moe`'s `config`. Its config, source, key and reports are the first's, and its `builds` the whole layer's.
    """

    def __init__(self, first: Kernel, second: Kernel, builds: tuple[Kernel, ...]) -> None:
        super().__init__(first.resolved)
        self.products, self._builds = (first, second), builds

    @property
    def builds(self) -> tuple[Kernel, ...]:
        return self._builds

    def __iter__(self) -> Iterator[Kernel]:
        return iter(self.products)

    def __getitem__(self, index: int) -> Kernel:
        return self.products[index]

    def __repr__(self) -> str:
        return f"LayerKernels{self.products!r}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LayerKernels) and self._builds == other._builds

    def __hash__(self) -> int:
        return hash(self._builds)

    def __reduce__(self) -> tuple[Any, ...]:
        return LayerKernels, (*self.products, self._builds)


KernelLike = Kernel | ConfigLike
"""What an operation's `config` takes: a kernel to pin, or fields that bind selection."""


def _with(resolved: Resolved, source: Source) -> Kernel:
    """A source that is the generated one to the letter gives the generated kernel, and its key."""
    if source == render(resolved):
        return Kernel(dataclasses.replace(resolved, own_source=None))
    _own_sources[source.digest] = source
    return Kernel(dataclasses.replace(resolved, own_source=source))


def kernel_of(config: ConfigLike, source: Source | None) -> Kernel:
    kernel = get_kernel(config)
    return _with(kernel.resolved, source) if source else kernel


def _unpickled(fields: Mapping[str, Any], text: str, headers: Mapping[str, str]) -> Kernel:
    return kernel_of(fields, sources.from_text(text, headers))


def _stored_source(digest: str) -> Source:
    for key, fields in cache.configs().items():
        if fields.get("source") == digest:
            entry = cache.find(key)
            return sources.from_text(entry.source, entry.headers)
    raise CacheMissError(
        f"The program pins a kernel with its own source, {digest}, which neither this process, the bundles "
        "nor the cache has. Serve it from a bundle of that kernel, or call Kernel.from_folder first."
    )


def marked_kernel(fields: Mapping[str, Any]) -> Kernel:
    """The kernel of a config's fields and a kernel's `mark`, as traced graphs and cache entries hold them."""
    config = dict(fields)
    digest = config.pop("source", None)
    return kernel_of(config, digest and (_own_sources.get(digest) or _stored_source(digest)))


def with_arch(config: KernelConfig) -> KernelConfig:
    """The config, for the current GPU unless it names a target."""
    if config.arch or not (config.op and config.a):
        return config
    return unchecked_replace(config, arch=devices.current_gpu().arch)


def get_kernel(config: ConfigLike = None, /, **fields: Any) -> Kernel:
    """The kernel for a config, given as a `KernelConfig`, a dict or keywords. Open fields take defaults.

    Raises `ConfigError`, with the field, the rule and the nearest legal values, if it cannot be built.
    """
    return Kernel(resolve(with_arch(as_config(config, **fields))))


def configs(
    config: ConfigLike = None, /, *, sweep: Sequence[str] = SWEPT_FIELDS, **fields: Any
) -> list[KernelConfig]:
    """Every legal completion of a partial config, the default first.

    The open fields in `sweep` take each legal value, and the others their defaults. Raises `ConfigError` if
    there is no completion.
    """
    swept = tuple(sweep) if isinstance(sweep, Iterable) and not isinstance(sweep, str) else (sweep,)
    return [resolved.requested for resolved in completions(with_arch(as_config(config, **fields)), swept)]
