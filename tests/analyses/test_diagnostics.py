from dataclasses import replace

import numpy as np
import pytest

import covstep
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
