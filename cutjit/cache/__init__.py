"""Keys, the toolchain, the one `load_inline` call, and the places where built kernels are kept."""

from cutjit.cache.compiler import build_command, write_sources
from cutjit.cache.counters import Stats, stats
from cutjit.cache.entry import Entry
from cutjit.cache.keys import key_of
from cutjit.cache.loader import load
from cutjit.cache.recipe import Recipe
from cutjit.cache.service import entries, find, lookup, obtain

__all__ = [
    "Entry",
    "Recipe",
    "Stats",
    "build_command",
    "entries",
    "find",
    "key_of",
    "load",
    "lookup",
    "obtain",
    "stats",
    "write_sources",
]
