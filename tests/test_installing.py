"""Installed copies and the docs' recipes, outside the checkout."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

import covstep
from support import EXAMPLES, ROOT, command


def run(*arguments, **options):
    done = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def install(source, target):
    """An environment in which `source` comes first. Nothing is downloaded."""
    options = "--no-deps", "--no-build-isolation", "--no-index", "--no-compile", "--target", target
    run(sys.executable, "-m", "pip", "install", *options, source)
    return {**os.environ, "PYTHONPATH": str(target)}


@pytest.fixture
def checkout(tmp_path):
    copy = tmp_path / "checkout"
    for folder in ("src", "adapters"):
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / file, copy)
    return copy


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_runs_a_search(route, checkout, tmp_path):
    if route == "wheel":
        run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=checkout)
        (source,) = tmp_path.glob("*.whl")
        assert "covstep_nlmixr2/R/main.R" in zipfile.ZipFile(source).namelist()
    else:
        identity = "-c", "user.name=test", "-c", "user.email=test@example.org"
        for step in (["init"], ["add", "."], [*identity, "commit", "-m", "copy"]):
            run("git", *step, cwd=checkout)
        source = f"git+{checkout.as_uri()}"
    there = {"env": install(source, tmp_path / "site"), "cwd": tmp_path}
    shutil.rmtree(checkout)
    where = "import covstep_mixedlm as m, covstep; print(m.__file__, covstep.__file__)"
    assert run(sys.executable, "-c", where, **there).count(str(tmp_path / "site")) == 2
    plan = EXAMPLES / "overlap/search.toml"
    printed = run(tmp_path / "site/bin/covstep", "run", plan, "--out", "out", **there)
    assert "Selected: weight, height" in printed
    assert (tmp_path / "out/report.html").exists()


def test_the_adapter_in_the_docs_installs_passes_the_contract_and_searches(tmp_path):
    page = (ROOT / "docs/writing-an-adapter.md").read_text()
    for name, text in re.findall(r"`(\S+)`:\n\n```\w+\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(text)
    there = {"env": install(tmp_path, tmp_path / "site"), "cwd": tmp_path}
    (tmp_path / "covstep_poisson.py").unlink()
    assert "12 passed" in run(sys.executable, "-m", "pytest", "-q", "test_poisson.py", **there)


@pytest.mark.r
def test_the_r_package_passes_its_checks_and_tests(tmp_path, monkeypatch):
    monkeypatch.setenv("COVSTEP_COMMAND", str(Path(sys.executable).with_name("covstep")))
    # The check would ask CRAN about circular dependencies. It gets an empty folder instead.
    (tmp_path / "src/contrib").mkdir(parents=True)
    (tmp_path / "src/contrib/PACKAGES").touch()
    (tmp_path / "profile.R").write_text(f'options(repos = c(CRAN = "{tmp_path.as_uri()}"))\n')
    monkeypatch.setenv("R_PROFILE_USER", str(tmp_path / "profile.R"))
    check = ["R", "CMD", "check", "--no-manual", "covstep_0.2.0.tar.gz"]
    for step in (["R", "CMD", "build", ROOT / "r"], check):
        done = subprocess.run(step, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    assert "Status: OK" in done.stdout, done.stdout


@pytest.mark.r
def test_the_tutorial(tmp_path):
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    for line in "".join(blocks).splitlines():
        done = command(*shlex.split(line, comments=True)[1:], cwd=tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr
    (proposed,) = tomllib.loads((tmp_path / "search.toml").read_text())["candidates"]
    assert proposed == {"parameters": ["CL", "V"], "covariates": ["WT", "APGR"]}
    first = covstep.load(tmp_path / "runs/scm1")
    assert set(first.selected) == {"CL~power(WT)", "V~power(WT)"}
    assert {diagnostic.severity for diagnostic in first.diagnostics} == {"note"}
    shown = re.findall(r"```text\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)[0]
    assert shown in (tmp_path / "runs/scm1/final_model.mod").read_text()
    result = covstep.load(tmp_path / "runs/warfarin")
    assert result.table("endpoints")["observations"].tolist() == [247, 232]
    assert {"residuals", "residuals_2", "random_effects_5"} <= set(result.figures())
    assert "(WT/70)^" in "".join(result.base_equations)
    assert "Clearance (L/h)" in (tmp_path / "runs/warfarin/report.html").read_text()
