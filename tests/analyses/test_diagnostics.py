from dataclasses import replace

import numpy as np
import pytest

import covstep
from covstep.adapter import Confirmation
from covstep_mixedlm.fitter import MixedFitter
from lmm_support import fit, simulate
from support import EXAMPLES

OVERLAP = EXAMPLES / "overlap/search.toml"


def messages(result, kind):
    return " ".join(d.message for d in result.diagnostics if d.kind == kind)


def test_collinearity_few_subjects_and_shrinkage_are_diagnosed():
    data = simulate(sds=(0.45, 0), visits=3)
    data = data.assign(near=data["x"] + 0.1 * np.sin(data["id"]), rare=data["id"].lt(2).astype(str))
    result = fit("y ~ t + (1 | id)", data, "x", "near", "rare")
    assert "near" in messages(result, "collinearity")
    assert "True (2)" in messages(result, "few subjects")
    assert "var((Intercept) | id)" in messages(result, "shrinkage")
    clean = covstep.run(OVERLAP)
    assert [d.kind for d in clean.diagnostics] == ["scattered starts"]


def test_a_better_optimum_from_a_scattered_start_makes_the_search_incomplete(monkeypatch):
    def better(self, effects, fit, seed):
        return replace(fit, loglik=fit.loglik + 0.5)

    monkeypatch.setattr(MixedFitter, "fit_scattered", better)
    result = covstep.run(OVERLAP)
    assert not result.complete
    assert "0.5 higher" in messages(result, "better optimum")


@pytest.mark.parametrize(("se", "message"), [(None, "no standard error"), (1e-6, "implausible")])
def test_missing_and_implausible_standard_errors_are_diagnosed(monkeypatch, se, message):
    real = MixedFitter.summarise

    def summarise(*arguments):
        summary = real(*arguments)
        return replace(summary, estimates=tuple(replace(e, se=se) for e in summary.estimates))

    monkeypatch.setattr(MixedFitter, "summarise", summarise)
    assert message in messages(covstep.run(OVERLAP), "standard errors")


def confirm_with(monkeypatch, verdicts):
    """`verdicts` is by the set of effects. Gives the list of the models that were asked about."""
    asked = []

    def confirm(self, models):
        asked.extend(frozenset(effects) for effects, _ in models)
        return [Confirmation("other", **verdicts.get(frozenset(e), {})) for e, _ in models]

    monkeypatch.setattr(MixedFitter, "confirm", confirm, raising=False)
    return asked


def test_the_base_and_each_model_moved_to_are_confirmed_once(monkeypatch, tmp_path):
    asked = confirm_with(monkeypatch, {frozenset(): {"difference": "other is 3 higher"}})
    result, visited = covstep.run(OVERLAP, tmp_path), [frozenset()]
    for move in result.path:
        visited.append(visited[-1] ^ {move[1:]})
    assert (asked, result.complete) == (visited, True)
    texts = result.fits["confirmation"]
    assert texts[texts != ""].tolist() == [
        "other is 3 higher",
        *["confirmed by other"] * len(result.path),
    ]
    assert "For the base model, other is 3 higher" in messages(result, "confirmation")
    assert covstep.run(OVERLAP, tmp_path).fits["confirmation"].equals(texts)
    assert asked == visited


@pytest.mark.parametrize("transient", [False, True])
def test_a_model_that_is_not_confirmed_is_undecided(transient, monkeypatch, tmp_path):
    first = covstep.run(OVERLAP).path[0][1:]
    confirm_with(monkeypatch, {frozenset([first]): {"failure": "no", "transient": transient}})
    result = covstep.run(OVERLAP, tmp_path)
    assert (result.complete, result.path[0][1:] == first) == (False, False)
    assert f"Step 1: {first}, given the base model, is undecided" in messages(result, "undecided")
    confirm_with(monkeypatch, {})
    assert covstep.run(OVERLAP, tmp_path).complete == transient


def test_a_parameter_that_jumps_with_no_new_effect_is_flagged(monkeypatch):
    real = MixedFitter.fit

    def with_typical(self, requests):
        for request, found in zip(requests, real(self, requests)):
            ka = 0.05 if request.effects else 0.8
            yield replace(found, typical={"ka": ka, "cl": 1 + len(request.effects), "q": 0.0})

    monkeypatch.setattr(MixedFitter, "fit", with_typical)
    result = covstep.run(OVERLAP)
    (found,) = (d.message for d in result.diagnostics if d.kind == "jump")
    assert found.startswith(f"Adding {result.path[0][1:]} takes ka from 0.8 to 0.05, with no new")
