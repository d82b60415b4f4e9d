"""Who may import what."""

import ast
import subprocess
import sys
from graphlib import CycleError, TopologicalSorter

import pytest

import covstep.adapter.toolkit
from support import ROOT

ADAPTERS = sorted(path.name for path in (ROOT / "adapters").glob("covstep_*"))
MODULES = {
    ".".join(path.relative_to(ROOT / top).with_suffix("").parts).removesuffix(".__init__"): path
    for top in ("src", "adapters")
    for path in (ROOT / top).rglob("*.py")
}


def imports(package):
    """Each imported dotted name, with its importer. Those inside functions count too."""
    found = {name: path for name, path in MODULES.items() if f"{name}.".startswith(f"{package}.")}
    assert found
    for name, path in found.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((name, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                yield from ((name, f"{node.module}.{alias.name}") for alias in node.names)


def cycle(edges, depth):
    """Among the folders and files that lie `depth` below the top."""
    graph = {}
    for pair in edges:
        source, target = (".".join(name.split(".")[:depth]) for name in pair)
        if source != target:
            graph.setdefault(source, set()).add(target)
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1]
    return None


@pytest.mark.parametrize("depth", [1, 2, 3, 4])
def test_imports_point_one_way(depth):
    edges = [
        (source, name if name in MODULES else name.rpartition(".")[0])
        for package in ("covstep", *ADAPTERS)
        for source, name in imports(package)
    ]
    assert cycle(edges, depth) is None
    assert depth == 1 or cycle([*edges, ("covstep.rules.fit", "covstep.api")], depth)


def test_the_engine_imports_no_adapter():
    assert [pair for pair in imports("covstep") if pair[1].startswith(("covstep_", "rpy2"))] == []


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_an_adapter_uses_only_public_names_and_no_other_adapter(adapter):
    public = {f"covstep.adapter.{name}" for name in covstep.adapter.__all__}
    public |= {f"covstep.adapter.toolkit.{name}" for name in covstep.adapter.toolkit.__all__}
    ours = {name for _, name in imports(adapter) if name.startswith("covstep")} - public
    assert [name for name in ours if not name.startswith((adapter, "covstep_shared"))] == []


def test_the_rules_are_pure():
    allowed = ("covstep.rules.", "covstep.errors.", "scipy.special.", "collections.", "dataclasses")
    allowed += ("graphlib", "itertools", "math", "typing", "numpy", "abc", "functools")
    assert [pair for pair in imports("covstep.rules") if not pair[1].startswith(allowed)] == []


def test_reporting_names_no_backend():
    files = [*(ROOT / "src/covstep/reporting").rglob("*.py"), *(ROOT / "src").rglob("*.html")]
    text = "".join(path.read_text(encoding="utf-8") for path in files)
    assert [name for name in ("mixedlm", "nlmixr2", "glmmtmb") if name in text.lower()] == []


def test_every_public_class_says_what_it_is():
    trees = {name: ast.parse(path.read_text(encoding="utf-8")) for name, path in MODULES.items()}
    classes = [
        (n, c) for n, tree in trees.items() for c in tree.body if isinstance(c, ast.ClassDef)
    ]
    assert [(n, c.name) for n, c in classes if c.name[0] != "_" and not ast.get_docstring(c)] == []


def test_help_imports_neither_pandas_nor_r():
    command = [sys.executable, "-X", "importtime", "-m", "covstep", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "stability" in done.stdout
    assert loaded & {"typer", "numpy", "pandas", "rpy2"} == {"typer"}
