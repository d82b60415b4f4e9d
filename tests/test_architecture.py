"""Who may import what."""

import ast
import subprocess
import sys

import pytest

import covstep.adapter
from support import ROOT


def imports(folder):
    """Each imported dotted name, with its file."""
    paths = list((ROOT / folder).rglob("*.py"))
    assert paths
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((path.name, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                yield from ((path.name, f"{node.module}.{alias.name}") for alias in node.names)


def test_the_engine_imports_no_adapter():
    assert [pair for pair in imports("src") if pair[1].startswith(("covstep_", "rpy2"))] == []


@pytest.mark.parametrize("adapter", ["covstep_mixedlm", "covstep_nlmixr2", "covstep_recorded"])
def test_an_adapter_uses_only_public_names_and_no_other_adapter(adapter):
    public = {f"covstep.adapter.{name}" for name in covstep.adapter.__all__}
    ours = [p for p in imports(f"adapters/{adapter}") if p[1].startswith("covstep")]
    assert [
        p for p in ours if p[1] not in public and not p[1].startswith((adapter, "covstep_shared"))
    ] == []


def test_the_rules_are_pure():
    allowed = ("covstep.rules.", "covstep.errors.", "scipy.special.", "collections.", "dataclasses")
    allowed += ("graphlib", "itertools", "math", "typing")
    assert [pair for pair in imports("src/covstep/rules") if not pair[1].startswith(allowed)] == []


def test_help_imports_neither_pandas_nor_r():
    command = [sys.executable, "-X", "importtime", "-m", "covstep", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "stability" in done.stdout
    assert loaded & {"typer", "numpy", "pandas", "rpy2"} == {"typer"}
