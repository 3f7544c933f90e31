"""The explanation of a miss that may not be compiled."""

import tomllib

import pytest
from cache_kit import own_cache, put, stand_in
from tiny_kernel import tiny

from cutjit import cache
from cutjit.cache.storage import files
from cutjit.errors import CacheMissError


@pytest.fixture(autouse=True)
def local(tmp_path, monkeypatch):
    return own_cache(tmp_path, monkeypatch)


def refusal(monkeypatch, recipe):
    monkeypatch.setenv("CUTJIT_NO_COMPILE", "1")
    with pytest.raises(CacheMissError, match="CUTJIT_NO_COMPILE") as raised:
        cache.obtain(recipe)
    return str(raised.value)


def test_a_refusal_names_the_nearest_entry_and_the_manifest_entry(monkeypatch):
    put(stand_in(tiny(1, "sm_100a", tile=[64, 64, 64])))
    nearest = put(stand_in(tiny(tile=[128, 64, 64])))
    wanted = tiny(tile=[128, 128, 64])
    message = refusal(monkeypatch, wanted)
    assert f"{nearest.directory}, has tile=128x64x64 (wanted: 128x128x64)." in message
    assert tomllib.loads(message[message.index("[[kernel]]") :]) == {"kernel": [wanted.config]}


def test_a_refusal_says_what_has_changed_under_an_entry(monkeypatch, tmp_path):
    put(stand_in(tiny()))
    edited = cache.Recipe(tiny().config, tiny().source, {"tiny/answer.h": ""}, "sm_90a")
    assert "out of date: this cutjit's tiny/answer.h differs" in refusal(monkeypatch, edited)
    files.write_files(tmp_path, {"include/cutlass/cutlass.h": b""})
    monkeypatch.setenv("CUTLASS_PATH", str(tmp_path))
    assert "built with other CUTLASS headers" in refusal(monkeypatch, tiny())
