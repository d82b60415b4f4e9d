import os
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

import covstep
from covstep_nlmixr2 import cache
from pk_support import PHENO_MODEL
from support import pheno


@pytest.fixture
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return lambda: sorted((tmp_path / "cache/covstep/nlmixr2").iterdir())


@pytest.fixture
def private(entries, tmp_path):
    def make(name, *models):
        (tmp_path / name).mkdir()
        for model in models:
            (tmp_path / name / model).mkdir()
            for part in range(20):
                (tmp_path / name / model / f"{part}.so").write_text(model * 50)
        return tmp_path / name

    return make


def store(private, key="model", name="source"):
    folder = private(name, "a.rxd")
    cache.store(key, folder, cache.contents(folder))


def restored(private, name="target", key="model"):
    cache.restore(key, target := private(name))
    return {entry.name: len(list(entry.iterdir())) for entry in target.iterdir()}


def test_runs_that_store_and_restore_at_once_see_only_whole_entries(private):
    def run(number):
        store(private, name=f"source{number}")
        return restored(private, f"target{number}")

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(run, range(6))) == [{"a.rxd": 20}] * 6


def test_a_store_that_is_cut_short_leaves_nothing_to_restore(private, monkeypatch):
    def die(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(zipfile.ZipFile, "write", die)
        store(private)
    assert restored(private) == {}


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b.replace(b"a.rxda.rxd", b"b.rxda.rxd")],
)
def test_a_damaged_entry_gives_nothing_and_is_written_again(damage, private, entries):
    store(private)
    entries()[0].write_bytes(damage(entries()[0].read_bytes()))
    assert restored(private) == {}
    store(private, name="again")
    assert restored(private, "healed") == {"a.rxd": 20}


def test_a_read_only_entry_gives_files_that_r_may_write(private, entries):
    store(private)
    entries()[0].chmod(0o400)
    cache.restore("model", target := private("target"))
    assert {bool(path.stat().st_mode & 0o200) for path in target.rglob("*")} == {True}


def test_the_oldest_models_go_first(private, entries, monkeypatch):
    monkeypatch.setattr(cache, "MOST_ENTRIES", 1)
    store(private, "old", "old")
    os.utime(entries()[0], (0, 0))
    store(private, "new", "new")
    assert (restored(private, "a", "old"), restored(private, "b", "new")) == ({}, {"a.rxd": 20})


@pytest.mark.r
def test_libraries_that_are_missing_or_will_not_load_are_compiled_again(entries):
    def search():
        result = covstep.search(PHENO_MODEL, pheno(), ["v~power(WT)"], jobs=1, report=False)
        assert set(result.fits["confirmation"]) == {"confirmed by nlmixr2"}
        assert "final_fit.rds" in result.files
        return result.loglik

    def libraries():
        archives = map(zipfile.ZipFile, entries())
        return [a.read(n)[:4] for a in archives for n in a.namelist() if n.endswith(".so")]

    first, whole = search(), libraries()
    for number, entry in enumerate(entries()):
        with zipfile.ZipFile(entry) as archive:
            files = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(entry, "w") as archive:
            for name, content in files.items():
                if number % 2 or not name.endswith(".so"):
                    archive.writestr(name, b"junk" if name.endswith(".so") else content)
    assert search() == first
    assert libraries() == whole
