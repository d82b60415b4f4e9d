"""Installed copies and the docs' recipes, outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

import covstep
from pk_support import PHENO_MODEL, R, check_final
from support import EXAMPLES, ROOT, rscript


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
def test_the_recipe_for_r_with_a_fit_that_brings_its_data_method_and_controls(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (recipe,) = re.findall(r"```r\n(.*?)```", (ROOT / "docs/from-r.md").read_text(), re.DOTALL)
    ending = 'cat("\\nfound", comparisons$decision[1], final$est, final$nobs)'
    (tmp_path / "recipe.R").write_text((R / "laplace_fit.R").read_text() + recipe + ending)
    printed = rscript("recipe.R", PHENO_MODEL, EXAMPLES / "phenobarbital/pheno.csv")
    assert printed.endswith("found added laplace 155")
    assert "covsInterpolation" in (tmp_path / "run1/final_model.R").read_text()
    check_final(tmp_path / "run1", covstep.load(tmp_path / "run1"))
