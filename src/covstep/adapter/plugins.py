"""Finding adapters and observers."""

from collections.abc import Iterable, Mapping
from functools import cache
from importlib.metadata import entry_points
from inspect import getattr_static, isroutine
from pathlib import Path
from typing import Any

import pluggy

from covstep.adapter.hooks import AdapterHooks, Backend, Draft
from covstep.adapter.problem import Study
from covstep.errors import InputError, listing, suggestion


def _manager(hooks: type, plugins: Iterable[object]) -> pluggy.HookRelay:
    """A pluggy relay that calls `hooks` on these plugins."""
    manager = pluggy.PluginManager("covstep")
    manager.add_hookspecs(hooks)
    for plugin in plugins:
        try:
            manager.register(plugin)
        except pluggy.PluginValidationError as error:
            raise InputError(" ".join(str(error).split())) from None
    return manager.hook


def _refuse_idle_hooks(plugin: object, specifications: Iterable[type]) -> None:
    """Refuses a hook that is misspelt or unmarked. pluggy would pass over it in silence."""
    known = [name for hooks in specifications for name in vars(hooks) if name[0] != "_"]
    who = getattr(plugin, "__name__", type(plugin).__name__)
    routines = (n for n in dir(plugin) if isroutine(getattr_static(plugin, n, None)))
    marks = {name: getattr(getattr(plugin, name), "covstep_impl", None) for name in routines}
    for name, mark in marks.items():
        hook = (mark and mark["specname"]) or name
        if hook in known and not mark:
            raise InputError(f"{who}.{name} would never be called. Mark it with @covstep.hookimpl.")
        if mark and hook not in known and not mark["optionalhook"]:
            raise InputError(
                f"{who} has a hook {hook!r}, which covstep lacks. {suggestion(hook, known)}"
            )
    if not any(marks.values()) or isinstance(plugin, type):
        raise InputError(
            f"{who} would never be called. Give an object whose methods are marked with "
            f"@covstep.hookimpl and named from: {listing(known, 20)}."
        )


@cache
def _installed() -> dict[str, object]:
    """Each plugin by name, or the error that loading it raised: one must not break the others."""
    plugins: dict[str, object] = {}
    for entry in sorted(entry_points(group="covstep"), key=lambda entry: entry.name):
        try:
            plugins[entry.name] = entry.load()
        except Exception as error:
            plugins[entry.name] = error
    return plugins


@cache
def _adapters() -> dict[str, pluggy.HookRelay]:
    plugins = {name: p for name, p in _installed().items() if hasattr(p, "covstep_backend")}
    return {name: _manager(AdapterHooks, [plugin]) for name, plugin in plugins.items()}


def backends() -> dict[str, Backend]:
    """Every installed adapter, and whether it can run."""
    described = {name: hooks.covstep_backend(thorough=True) for name, hooks in _adapters().items()}
    for name, plugin in _installed().items():
        if isinstance(plugin, Exception):
            described[name] = Backend("", f"its package fails to load: {plugin}")
    return described


def adapter(name: str) -> pluggy.HookRelay:
    """The hooks of the backend `name`, which must be installed and able to run."""
    if isinstance(error := _installed().get(name), Exception):
        raise InputError(f"The backend {name} fails to load: {error}. Reinstall its package.")
    if name not in _adapters():
        raise InputError(f"There is no backend {name!r}. {suggestion(name, _adapters())}")
    hooks = _adapters()[name]
    if obstacle := hooks.covstep_backend(thorough=False).obstacle:
        raise InputError(f"The backend {name} cannot run: {obstacle}")
    return hooks


def model_section(
    model: object, /, backend: str | None = None, **settings: Any
) -> Mapping[str, Any]:
    """The `[model]` table for anything that exactly one adapter accepts."""
    asked = {backend: adapter(backend)} if backend else _adapters()
    offers = {
        name: hooks.covstep_accepts(model=model, settings={"backend": backend, **settings})
        for name, hooks in asked.items()
    }
    offers = {name: section for name, section in offers.items() if section is not None}
    if len(offers) > 1:
        raise InputError(f"{' and '.join(offers)} all accept this model. Choose with backend=.")
    if not offers:
        shown = repr(model) if isinstance(model, str) else f"a {type(model).__name__}"
        raise InputError(
            f"No backend accepts {shown} as a model. Give a formula with random effects, an .R or "
            ".rds file, a control stream, a fitted model, or a table of recorded likelihoods."
        )
    ((name, section),) = offers.items()
    return {"backend": name, **section, **settings}


def draft(file: Path, study: Study) -> tuple[str, Draft] | None:
    """What another tool's file says of a plan, and the backend that could read it."""
    drafts = (
        (name, hooks.covstep_draft(file=file, study=study)) for name, hooks in _adapters().items()
    )
    return next(((name, found) for name, found in drafts if found), None)


def relay(hooks: type, given: Iterable[object], backend: str) -> pluggy.HookRelay:
    """Calls `hooks` on every installed plugin, and on the `given` ones."""
    installed = {n: p for n, p in _installed().items() if not isinstance(p, Exception)}
    given = list(given)
    # A fault in an adapter that is not in use must not stop this run.
    for name, plugin in installed.items():
        if name == backend or not hasattr(plugin, "covstep_backend"):
            _refuse_idle_hooks(plugin, (AdapterHooks, hooks))
    for plugin in given:
        _refuse_idle_hooks(plugin, (hooks,))
    return _manager(hooks, [*installed.values(), *given])
