"""Entries, their damage, and races to publish them. No library is loaded here."""

import errno
import fcntl
import os
from pathlib import Path

import pytest
from cache_kit import answers, fill, flip, make_a_pipe, own_cache, put, run, stand_in, truncate
from tiny_kernel import tiny

from cutjit import cache
from cutjit.cache.build import building
from cutjit.cache.storage import files, locks, sealed
from cutjit.errors import CacheMissError, ConfigError, ToolchainError


@pytest.fixture(autouse=True)
def local(tmp_path, monkeypatch):
    return own_cache(tmp_path, monkeypatch)


def test_an_entry_gives_back_what_it_was_made_from():
    put(stand_in(tiny(), b"library"))
    found = cache.lookup(tiny())
    assert (found.recipe, found.log, found.library.read_bytes()) == (tiny(), "the log\n", b"library")
    assert found.size_bytes == files.size_bytes(found.directory)


def test_every_flipped_byte_of_a_record_is_noticed():
    record = stand_in(tiny()).record
    for position in range(len(record)):
        damaged = bytearray(record)
        damaged[position] ^= 1 << position % 8
        with pytest.raises(sealed.DamagedError):
            sealed.unseal(bytes(damaged), "entry.json")


@pytest.mark.parametrize("harm", [flip, truncate, Path.unlink, make_a_pipe])
@pytest.mark.parametrize("name", ["kernel.so", "entry.json", "kernel.cu", "tiny/answer.h"])
def test_damage_is_a_miss_that_says_why(monkeypatch, caplog, name, harm):
    harm(put(stand_in(tiny())).directory / name)
    assert cache.lookup(tiny()) is None
    assert f"damaged: {name}" in caplog.text
    monkeypatch.setenv("CUTJIT_NO_COMPILE", "1")
    with pytest.raises(CacheMissError, match=f"damaged: {name}"):
        cache.obtain(tiny())


def test_an_entry_under_another_key_is_not_served(local):
    put(stand_in(tiny(1))).directory.rename(local.entries_dir / cache.key_of(tiny(2)))
    assert cache.lookup(tiny(2)) is None


def test_a_record_cannot_name_files_outside_its_folder():
    sound = stand_in(tiny())
    fields = sealed.unseal(sound.record, "entry.json")
    fields["files"]["../outside"] = sealed.checksum(b"")
    with pytest.raises(sealed.DamagedError, match="does not describe an entry"):
        cache.Entry(sound.directory, sealed.seal(fields))


def test_the_loser_of_a_rename_uses_its_own_build(local, monkeypatch):
    ours, theirs = stand_in(tiny(), b"ours"), stand_in(tiny(), b"theirs")
    rename = Path.rename

    def lose(path, target):
        if path.name == "draft":
            files.write_files(target, theirs.read())
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", lose)
    assert local.publish(ours.key, ours.read()).read()["kernel.so"] == b"ours"
    assert cache.lookup(tiny()).read()["kernel.so"] == b"theirs"
    assert not list(local.workspaces.iterdir())


@pytest.mark.parametrize("can_exchange", [True, False])
def test_an_entry_is_replaced_whole(monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(files, "exchange", lambda *_: False)
    put(stand_in(tiny(), b"old"))
    put(stand_in(tiny(), b"new"))
    assert cache.lookup(tiny()).read()["kernel.so"] == b"new"


def test_a_disk_that_fills_while_publishing_leaves_nothing_partial(local, monkeypatch, caplog):
    built, write_files = stand_in(tiny()), files.write_files

    def fill_up(directory, contents):
        write_files(directory, {"kernel.so": b"half"})
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(files, "write_files", fill_up)
    assert building.keep(built.key, built.read(), replace=False).read() == built.read()
    assert "in memory only" in caplog.text
    assert not [*local.entries_dir.iterdir(), *local.workspaces.iterdir()]


def test_only_the_debris_of_dead_processes_is_cleared(local):
    run(
        "w = cache.storage.store.local().workspace(); w.__enter__(); os.kill(os.getpid(), 9)",
        status=-9,
    )
    foreign, ancient = (files.make_directory(local.workspaces / f"0123abcd-7-{name}") for name in "ab")
    os.utime(ancient, (1, 1))
    with local.workspace() as ours:
        assert local.clear_debris() == 2
        assert set(local.workspaces.iterdir()) == {ours, foreign}


def test_without_flock_no_marker_file_stands_in_for_a_lock(local, monkeypatch, caplog):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    local.create()
    with locks.building(local, "a" * 32, lambda: False), locks.exclusive(local.locks / "file.lock"):
        assert not any(path.read_bytes() for path in local.locks.iterdir())
    assert "building without the lock" in caplog.text and "has no file locks" in caplog.text


def test_find_takes_a_prefix_of_one_key():
    first, _ = fill(2)
    assert cache.find(first.key[:8].upper()).source == tiny().source
    with pytest.raises(ConfigError, match="2 keys start with"):
        cache.find("")
    with pytest.raises(CacheMissError, match="No kernel"):
        cache.find("../x")


def test_an_entry_built_elsewhere_for_another_key_is_refused():
    with pytest.raises(ToolchainError, match=r"another key.*same cutjit, CUTLASS"):
        cache.adopt(tiny(1), cache.pack(stand_in(tiny(2))))
    assert answers() == []
