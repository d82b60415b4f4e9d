"""A plan that needs what its backend lacks is refused before any fit."""

from dataclasses import replace

import pytest

import covstep
import covstep_mixedlm
from covstep_mixedlm.fitter import MixedFitter
from support import overlap_plan


class Fits(list):
    @covstep.hookimpl
    def covstep_fit_finished(self, label):
        self.append(label)


def declare(monkeypatch, abilities):
    prepare = covstep_mixedlm.prepare.prepare
    monkeypatch.setattr(
        covstep_mixedlm.prepare, "prepare", lambda *x: replace(prepare(*x), abilities=abilities)
    )


def misspell(monkeypatch, method):
    members = {name: one for name, one in vars(MixedFitter).items() if name != "__dict__"}
    members[f"{method}_"] = members.pop(method)
    monkeypatch.setattr(covstep_mixedlm, "MixedFitter", type("Misspelt", (), members))


@pytest.mark.parametrize("abilities", [(), None], ids=["declared", "asked"])
@pytest.mark.parametrize(
    ("command", "tables", "method", "message"),
    [
        ("run", {"search": {"shortcut": True}}, "predict", "`shortcut = true` needs predicted"),
        ("run", {"search": {"test": "simulated"}}, "null_drops", "needs simulations"),
        ("run", {"report": {"intervals": "plain"}}, "summarise", "needs estimates"),
        ("full", {}, "summarise", "`full` needs estimates"),
        ("stability", {}, "resample", "`stability` needs fits of other records"),
        ("validate", {}, "held_out", "`validate` needs likelihoods of held-out"),
    ],
)
def test_a_missing_ability(tmp_path, monkeypatch, abilities, command, tables, method, message):
    declare(monkeypatch, abilities)
    if abilities is None:
        misspell(monkeypatch, method)
    fits = Fits()
    with pytest.raises(covstep.InputError, match=message):
        getattr(covstep, command)(overlap_plan(tmp_path, **tables), jobs=1, observers=[fits])
    assert fits == []


def test_a_backend_that_declares_nothing_has_what_its_fitter_has(tmp_path, monkeypatch):
    declare(monkeypatch, None)
    result = covstep.full(overlap_plan(tmp_path, search={"shortcut": True}))
    assert len(result.table("predictions")) > 0 < len(result.table("full_estimates"))


def test_a_declared_ability_whose_method_is_misspelt(tmp_path, monkeypatch):
    misspell(monkeypatch, "summarise")
    with pytest.raises(covstep.InputError, match=r"Summariser, but .* no method summarise"):
        covstep.run(overlap_plan(tmp_path))
