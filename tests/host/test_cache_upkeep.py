"""Eviction, the catalog, and the commands that prune, clear and verify."""

import json
import os
import time
from pathlib import Path

import pytest
from cache_kit import answers, command, fill, flip, make_a_pipe, own_cache, run, stand_in, truncate
from tiny_kernel import tiny

from cutjit import cache
from cutjit.cache.storage import catalog, files


@pytest.fixture(autouse=True)
def local(tmp_path, monkeypatch):
    return own_cache(tmp_path, monkeypatch)


def test_the_least_recently_used_entries_make_room(monkeypatch, caplog):
    size_bytes = fill(4)[0].size_bytes
    cache.lookup(tiny(0))
    monkeypatch.setenv("CUTJIT_CACHE_LIMIT", str(3 * size_bytes))
    cache.adopt(tiny(4), cache.pack(stand_in(tiny(4))))
    assert (answers(), caplog.text) == ([0, 3, 4], "")
    monkeypatch.setenv("CUTJIT_CACHE_LIMIT", "1")
    cache.adopt(tiny(5), cache.pack(stand_in(tiny(5))))
    assert answers() == [5]
    assert "raise CUTJIT_CACHE_LIMIT" in caplog.text


def lie_about_a_size(path):
    path.write_bytes(path.read_bytes().replace(b'", ', b'", 99999999999', 1))


@pytest.mark.parametrize("harm", [lie_about_a_size, truncate, flip, Path.unlink, make_a_pipe])
def test_a_damaged_catalog_evicts_nothing_and_hides_nothing(local, harm):
    fill(2)
    harm(local.catalog_file)
    catalog.of.cache_clear()
    cache.adopt(tiny(2), cache.pack(stand_in(tiny(2))))
    assert answers() == sorted(config["answer"] for config in cache.configs().values()) == [0, 1, 2]


def test_the_catalog_forgets_what_is_gone(local):
    for entry in fill(300)[1:]:
        local.discard(entry.key)
    assert list(cache.configs().values()) == [tiny(0).config]
    assert local.catalog_file.read_bytes().count(b"\n") == 1


def test_neither_a_miss_nor_eviction_opens_every_entry(tmp_path):
    entries = fill(30)
    cache.write_bundle(tmp_path / "bundle", [stand_in(tiny(100 + number)) for number in range(30)], {})
    code = """
        import re
        from cache_kit import stand_in
        blob, touched = cache.pack(stand_in(tiny(50))), set()
        sys.addaudithook(lambda _, arguments: touched.update(re.findall(r"/entries/(\\w+)", str(arguments))))
        try:
            cache.obtain(tiny(50))
        except LookupError as error:
            assert "The nearest entry" in str(error)
        cache.adopt(tiny(50), blob)
        print(len(cache.configs()), len(touched))
    """
    limit = str(sum(entry.size_bytes for entry in entries) + 100)
    out, _ = run(
        code, CUTJIT_NO_COMPILE="1", CUTJIT_BUNDLES=str(tmp_path / "bundle"), CUTJIT_CACHE_LIMIT=limit
    )
    assert out in ("60 2", "60 3")  # The nearest, the newcomer and the one that made room.


@pytest.mark.parametrize(
    ("age", "status", "left"),
    [("6M", 2, 1), ("6m", 2, 1), ("1.000d", 2, 1), ("6mo", 0, 1), ("1 Year", 0, 1), ("6min", 0, 0)],
)
def test_months_are_never_taken_for_minutes(capsys, age, status, left):
    os.utime(fill(1)[0].directory, (time.time() - 3600,) * 2)
    assert (command(capsys, "cache", "prune", "--unused-for", age)[0], len(answers())) == (status, left)


def test_prune_by_size_and_by_age(capsys):
    size_bytes = fill(4)[0].size_bytes
    status, out, _ = command(capsys, "cache", "prune", "--limit", 3 * size_bytes, "--json")
    assert (status, json.loads(out), answers()) == (0, {"removed": 1, "freed_bytes": size_bytes}, [1, 2, 3])
    cache.lookup(tiny(2))
    assert command(capsys, "cache", "prune", "--unused-for", "30d")[0] == 0
    assert answers() == [2]
    for option in ("--limit", "--unused-for"):
        status, _, err = command(capsys, "cache", "prune", option, "soon")
        assert (status, option in err, answers()) == (2, True, [2])


def test_clear_removes_only_what_cutjit_wrote(local, tmp_path, capsys):
    fill(2)
    theirs = [
        "notes.txt",
        "tuning/H100.json",
        "store-v1/entries/mine/x",
        "store-v1/work/x",
        "store-v1/locks/x",
    ]
    files.write_files(local.root, dict.fromkeys(theirs, b"keep"))
    files.write_files(tmp_path / "elsewhere", {"precious": b"keep"})
    (local.entries_dir / ("f" * 32)).symlink_to(tmp_path / "elsewhere")
    assert command(capsys, "cache", "clear")[0] == 0
    left = {str(path.relative_to(local.root)) for path in local.root.rglob("*") if not path.is_dir()}
    assert left == set(theirs)
    assert (tmp_path / "elsewhere/precious").exists()


def test_verify_reports_damage_and_repairs_it_when_told(capsys):
    damaged = fill(2)[0]
    flip(damaged.library)
    status, out, _ = command(capsys, "cache", "verify")
    assert status == 1
    assert f"{damaged.key}: kernel.so does not match its checksum" in out
    assert command(capsys, "cache", "verify", "--repair")[0] == 0
    assert (command(capsys, "cache", "verify")[0], answers()) == (0, [1])


@pytest.mark.parametrize("name", ["list", "verify", "prune", "clear"])
def test_commands_on_a_cache_that_does_not_exist_create_nothing(local, capsys, name):
    status, out, _ = command(capsys, "cache", name, "--json")
    assert (status, type(json.loads(out)), local.root.exists()) == (0, dict, False)
