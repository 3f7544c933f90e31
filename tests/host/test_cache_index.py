"""The index of counters, which no hit depends on."""

import os
import pickle
import sqlite3
from pathlib import Path

import pytest
from cache_kit import fill, own_cache, run, truncate

from cutjit.cache.storage import index, upkeep


@pytest.fixture(autouse=True)
def local(tmp_path, monkeypatch):
    return own_cache(tmp_path, monkeypatch)


HIT = "print(cache.obtain(tiny(0)).config['answer'])"


@pytest.mark.parametrize("harm", [Path.unlink, truncate, lambda path: path.write_bytes(b"rubbish" * 999)])
def test_a_lost_or_corrupt_index_is_rebuilt(local, harm):
    fill(1)
    index.add(local, {"hits": 5})
    harm(local.index / "cache.db")
    assert run(HIT) == ("0", "")
    assert upkeep.totals(local)["hits"] == 1


def test_a_locked_index_is_not_waited_for(local):
    """diskcache would hold on until the lock went, which here is never, or else fail after a minute."""
    fill(1)
    index.add(local, {"hits": 5})
    holder = sqlite3.connect(local.index / "cache.db", isolation_level=None)
    holder.execute("BEGIN EXCLUSIVE")
    assert run("import signal; signal.alarm(50);" + HIT) == ("0", "")
    holder.close()
    assert upkeep.totals(local)["hits"] == 5


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("assignment", ["mode = 4, value = ?", "raw = 0, key = ?"])
def test_a_pickle_in_the_index_is_never_loaded(local, tmp_path, assignment):
    fill(1)
    index.add(local, {"hits": 5})
    with sqlite3.connect(local.index / "cache.db") as database:
        database.execute(f"UPDATE Cache SET {assignment}", (pickle.dumps(MakesAFolder(tmp_path / "ran")),))
    database.close()
    assert run(HIT) == ("0", "")
    assert upkeep.totals(local)["hits"] <= 1
    assert not (tmp_path / "ran").exists()


def test_counters_are_kept_for_the_process_and_for_the_cache(local):
    fill(1)
    code = """
        cache.obtain(tiny(0)), cache.obtain(tiny(0)), cache.lookup(tiny(0))
        try:
            cache.obtain(tiny(1))
        except LookupError:
            print(cache.stats())
    """
    for _ in range(2):
        out, _ = run(code, CUTJIT_NO_COMPILE="1")
        assert out == "{'hits': 2, 'misses': 1, 'compiles': 0, 'compile_seconds': 0.0}"
    assert upkeep.totals(local) == {"hits": 4, "misses": 2, "compiles": 0, "compile_seconds": 0}
