"""Keys, the toolchain, the one `load_inline` call, and the places where built kernels are kept."""

from cutjit.cache.build.build_worker.client import stop_builds
from cutjit.cache.build.export import write_project
from cutjit.cache.bundle import Bundle, DamagedBundleError, bundles
from cutjit.cache.bundle_writer import check_bundle_target, write_bundle
from cutjit.cache.keys import key_of
from cutjit.cache.loader import load
from cutjit.cache.recipe import Recipe
from cutjit.cache.remote import RemoteError, check_remote, upload
from cutjit.cache.service import adopt, configs, find, is_damaged, lookup, obtain
from cutjit.cache.storage.archive import pack
from cutjit.cache.storage.counters import stats
from cutjit.cache.storage.entry import Entry
from cutjit.cache.tools.jobs import job_limit

__all__ = [
    "Bundle",
    "DamagedBundleError",
    "Entry",
    "Recipe",
    "RemoteError",
    "adopt",
    "bundles",
    "check_bundle_target",
    "check_remote",
    "configs",
    "find",
    "is_damaged",
    "job_limit",
    "key_of",
    "load",
    "lookup",
    "obtain",
    "pack",
    "stats",
    "stop_builds",
    "upload",
    "write_bundle",
    "write_project",
]
