"""Finding adapters and observers."""

from collections.abc import Iterable, Mapping
from functools import cache
from importlib.metadata import entry_points
from typing import Any

import pluggy

from covstep.errors import InputError, suggestion
from covstep.hooks import AdapterHooks, Backend, ObserverHooks


def _manager(hooks: type, plugins: Iterable[object]) -> pluggy.HookRelay:
    manager = pluggy.PluginManager("covstep")
    manager.add_hookspecs(hooks)
    for plugin in plugins:
        manager.register(plugin)
    return manager.hook


@cache
def _installed() -> dict[str, object]:
    """Each plugin by name, or the error that loading it raised: one must not break the others."""
    found: dict[str, object] = {}
    for entry in sorted(entry_points(group="covstep"), key=lambda entry: entry.name):
        try:
            found[entry.name] = entry.load()
        except Exception as error:
            found[entry.name] = error
    return found


@cache
def _adapters() -> dict[str, pluggy.HookRelay]:
    plugins = {name: p for name, p in _installed().items() if hasattr(p, "covstep_backend")}
    return {name: _manager(AdapterHooks, [plugin]) for name, plugin in plugins.items()}


def backends() -> dict[str, Backend]:
    """Every installed adapter, and whether it can run."""
    found = {name: hooks.covstep_backend(thorough=True) for name, hooks in _adapters().items()}
    for name, plugin in _installed().items():
        if isinstance(plugin, Exception):
            found[name] = Backend("", f"its package fails to load: {plugin}")
    return found


def adapter(name: str) -> pluggy.HookRelay:
    if isinstance(error := _installed().get(name), Exception):
        raise InputError(f"The backend {name} fails to load: {error}. Reinstall its package.")
    if name not in _adapters():
        raise InputError(f"There is no backend {name!r}. {suggestion(name, _adapters())}")
    hooks = _adapters()[name]
    if obstacle := hooks.covstep_backend(thorough=False).obstacle:
        raise InputError(f"The backend {name} cannot run: {obstacle}")
    return hooks


def model_section(model: object, backend: str | None = None) -> Mapping[str, Any]:
    """The `[model]` table for anything that exactly one adapter accepts."""
    asked = {backend: adapter(backend)} if backend else _adapters()
    offers = {name: hooks.covstep_accepts(model=model) for name, hooks in asked.items()}
    offers = {name: section for name, section in offers.items() if section is not None}
    if len(offers) > 1:
        raise InputError(f"{' and '.join(offers)} all accept this model. Choose with backend=.")
    if not offers:
        shown = repr(model) if isinstance(model, str) else f"a {type(model).__name__}"
        raise InputError(
            f"No backend accepts {shown} as a model. Give a formula with random effects, an .R or "
            ".rds file, a fitted model, or a table of recorded likelihoods."
        )
    ((name, section),) = offers.items()
    return {"backend": name, **section}


def observers(extra: Iterable[object] = ()) -> pluggy.HookRelay:
    installed = (p for p in _installed().values() if not isinstance(p, Exception))
    return _manager(ObserverHooks, [*installed, *extra])
