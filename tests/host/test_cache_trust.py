"""Which folders code may be loaded from."""

import os
import stat

import pytest
from cache_kit import own_cache, put, stand_in
from tiny_kernel import tiny

from cutjit import cache
from cutjit.cache.build import building
from cutjit.errors import ToolchainError


@pytest.fixture(autouse=True)
def local(tmp_path, monkeypatch):
    return own_cache(tmp_path, monkeypatch)


def test_a_cache_is_created_private_whatever_the_umask(local):
    previous = os.umask(0)
    try:
        built = stand_in(tiny())
        building.keep(built.key, built.read(), replace=False)
    finally:
        os.umask(previous)
    assert stat.S_IMODE(local.root.stat().st_mode) == 0o700
    assert [path for path in local.root.rglob("*") if path.stat().st_mode & stat.S_IWOTH] == []


@pytest.mark.parametrize("levels_up", range(5))
def test_code_in_a_world_writable_place_is_refused_unless_trusted(monkeypatch, levels_up):
    library = put(stand_in(tiny())).library
    path = (library, *library.parents)[levels_up]
    path.chmod(0o777)
    with pytest.raises(ToolchainError, match=f"{path} is world-writable.*CUTJIT_TRUST_SHARED=1"):
        cache.obtain(tiny())
    monkeypatch.setenv("CUTJIT_TRUST_SHARED", "1")
    assert cache.obtain(tiny()).library == library


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_a_strangers_cache_in_a_shared_folder_is_refused(local, tmp_path):
    put(stand_in(tiny()))
    tmp_path.chmod(0o1777)
    assert cache.lookup(tiny())
    os.chown(local.root, 12345, 12345)
    with pytest.raises(ToolchainError, match="belongs to another user"):
        cache.lookup(tiny())


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
@pytest.mark.parametrize("levels_up", range(6))
def test_no_link_leads_around_the_rule_for_shared_folders(tmp_path_factory, levels_up):
    library = put(stand_in(tiny())).library
    ours, shared = (library, *library.parents)[levels_up], tmp_path_factory.mktemp("shared")
    shared.chmod(0o1777)
    theirs = ours.rename(shared / "moved")
    (shared / "hop").symlink_to("moved")
    ours.symlink_to(shared / "hop")
    assert cache.lookup(tiny())
    for path in (theirs, shared / "hop"):
        os.lchown(path, 12345, 12345)
        with pytest.raises(ToolchainError, match=f"{path} belongs to another user"):
            cache.lookup(tiny())
        os.lchown(path, 0, 0)
    ours.unlink()
    theirs.rename(ours)
