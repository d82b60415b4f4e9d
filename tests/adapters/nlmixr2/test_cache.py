import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from covstep_nlmixr2 import cache


@pytest.fixture
def private(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def make(name, *entries):
        (tmp_path / name).mkdir()
        for entry in entries:
            (tmp_path / name / entry).mkdir()
            for part in range(20):
                (tmp_path / name / entry / f"{part}.so").write_text(entry)
        return tmp_path / name

    return make


def restored(private, name="target", key="model"):
    cache.restore(key, target := private(name))
    return {entry.name: len(list(entry.iterdir())) for entry in target.iterdir()}


def test_runs_that_store_and_restore_at_once_see_only_whole_entries(private):
    def run(number):
        cache.store("model", private(f"source{number}", "a.rxd", f"own{number}.rxd"))
        return restored(private, f"target{number}")

    with ThreadPoolExecutor(6) as pool:
        assert {count for found in pool.map(run, range(6)) for count in found.values()} == {20}
    assert len(restored(private)) == 7


def test_a_store_that_is_cut_short_leaves_nothing_to_restore(private, monkeypatch):
    def die(source, target):
        (target / "0.so").parent.mkdir()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "copytree", die)
        cache.store("model", private("source", "a.rxd"))
    assert restored(private) == {}


def test_the_oldest_models_go_first(private, monkeypatch):
    monkeypatch.setattr(cache, "MOST_ENTRIES", 3)
    for key in ("old", "new"):
        cache.store(key, private(key, "a.rxd"))
    assert (restored(private, "a", "old"), restored(private, "b", "new")) == ({}, {"a.rxd": 20})
