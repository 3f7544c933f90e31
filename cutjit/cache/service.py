"""The path of a request: the cache, and then the compiler."""

import logging
import os

from cutjit import settings
from cutjit.cache import compiler, counters, cutlass, entry, files, locks, store, toolchain
from cutjit.cache.entry import Entry
from cutjit.cache.keys import key_of
from cutjit.cache.recipe import Recipe
from cutjit.cache.sealed import DamagedError
from cutjit.errors import CacheMissError, CompileError

_log = logging.getLogger("cutjit.cache")


def _read(key: str) -> Entry | None:
    cache = store.local()
    try:
        found = cache.read(key)
    except DamagedError as error:
        _log.warning("cutjit: ignoring %s: %s", cache.entries / key, error)
        return None
    if found:
        cache.check_trust(found)
        cache.mark_used(key)
    return found


def lookup(recipe: Recipe) -> Entry | None:
    """The verified entry, if there is one. Never compiles, and is not counted in `stats`."""
    return _read(key_of(recipe))


def obtain(recipe: Recipe) -> Entry:
    """The verified entry, compiled if need be."""
    key, cache = key_of(recipe), store.local()
    if found := _read(key):
        counters.add(hits=1)
        return found
    if settings.no_compile():
        counters.add(misses=1)
        raise CacheMissError(f"CUTJIT_NO_COMPILE is set, and there is no kernel for {dict(recipe.config)}.")
    tools = toolchain.find(recipe.arch)
    cache.create()
    with locks.building(cache, key, lambda: cache.is_sound(key)):
        if found := _read(key):
            counters.add(hits=1)
            return found
        cache.clear_debris()
        _log.warning("cutjit: compiling %s", " ".join(f"{k}={v}" for k, v in recipe.config.items()))
        with cache.workspace() as folder:
            outcome = compiler.run(recipe, tools, folder)
        counters.add(misses=1, compiles=outcome.library is not None, compile_seconds=outcome.seconds)
        if outcome.library is None:
            kept = cache.failures / key
            files.write_files(kept, {entry.LOG: outcome.log.encode(), **entry.source_files(recipe)})
            raise CompileError(f"The build failed: {outcome.fault}\nThe log is {kept / entry.LOG}")
        built = entry.Provenance(
            nvcc=tools.toolkit.version,
            host_compiler=tools.host_compiler_version,
            libc=os.confstr("CS_GNU_LIBC_VERSION") or "an unknown libc",
            cutlass=cutlass.digest(),
            compile_seconds=round(outcome.seconds, 2),
        )
        return cache.publish(key, entry.new_files(key, recipe, outcome.library, outcome.log, built))


def entries() -> list[Entry]:
    cache = store.local()
    return [Entry.open(cache.entries / key) for key in cache.keys()]


def find(key_prefix: str) -> Entry:
    matches = [found for found in entries() if found.key.startswith(key_prefix)]
    if len(matches) != 1:
        raise CacheMissError(f"{len(matches)} keys start with {key_prefix!r}. See `cutjit cache list`.")
    return matches[0]
