"""The model that is searched is the fit that was given, or the search stops and says why."""

from pathlib import Path

import numpy as np
import pytest
import statsmodels.formula.api as smf
from statsmodels.base._penalties import PSD
from statsmodels.regression.mixed_linear_model import MixedLMParams

import covstep
from lmm_support import simulate
from support import rscript

with_r = pytest.mark.r, pytest.mark.xdist_group("given fits")
pytestmark = pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.ModelWarning")


def needs_r(test):
    return with_r[0](with_r[1](test))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fits")
    lines = rscript(Path(__file__).with_name("given_fits.R"), folder).splitlines()
    return folder, {name: float(value) for _, name, value in map(str.split, lines)}


@needs_r
@pytest.mark.parametrize(
    ("name", "data", "backend"),
    [
        ("types", "shuffled.csv", "mixedlm"),
        ("knots", None, "mixedlm"),
        ("gaps", None, "mixedlm"),
        ("event", "shuffled.csv", "glmmtmb"),
        ("gamma", None, "glmmtmb"),
        ("structures", None, "glmmtmb"),
        ("symmetric", None, "glmmtmb"),
    ],
)
def test_the_base_model_has_the_fits_own_likelihood(saved, name, data, backend):
    folder, logliks = saved
    result = covstep.search(folder / f"{name}.rds", data and folder / data, ["arm"], enter=1e-9)
    assert (result.backend, result.complete) == (backend, True), result.diagnostics
    assert result.base_loglik == pytest.approx(logliks[name], abs=0.02)
    assert result.files["final_fit.rds"]
    values = result.estimates.set_index("name")["value"]
    assert name != "event" or values["week"] > 0
    assert name != "types" or {"visit[12]", "region[NA]", "start"} < set(values.index)


@needs_r
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("changed", r"log\(week\) differs in rows 1, 2"),
        ("contrasts", r"random term .*visit1.* has other columns.*contrasts"),
        ("cut", r"cut\(w, 3\).* cannot be made from the data.*`subset`"),
        ("twins", "its records cannot be told apart"),
        ("theta", "its theta is fixed"),
        ("tampered", "at its estimates the log likelihood is"),
        ("lme", "it is of class lme. covstep takes a fit of lmer"),
    ],
)
def test_a_difference_is_named(saved, name, words):
    with pytest.raises(covstep.InputError, match=words):
        data = saved[0] / "shuffled.csv" if name == "twins" else None
        covstep.search(saved[0] / f"{name}.rds", data, ["arm"])


def test_a_statsmodels_fit_is_held_against_its_data_and_its_likelihood():
    data = simulate(subjects=20)
    model = smf.mixedlm("y ~ t + z", data, groups="id", re_formula="~t")
    fit = model.fit(reml=False)
    assert covstep.search(fit, None, ["x"]).base_loglik == pytest.approx(fit.llf, abs=1e-3)
    with pytest.raises(covstep.InputError, match="the response differs in rows 4"):
        covstep.search(fit, data.assign(y=data["y"].mask(data.index == 3, 0)), ["x"])
    with pytest.raises(covstep.InputError, match="z cannot be made from the data"):
        covstep.search(fit, data.assign(z=data["z"] ** 2), ["x"])
    with pytest.raises(covstep.InputError, match="at its estimates the log likelihood is"):
        covstep.search(model.fit(reml=False, cov_pen=PSD(2.0)), None, ["x"])
    free = MixedLMParams.from_components(np.ones(3), np.diag([1.0, 0]))
    with pytest.raises(covstep.InputError, match="fixes a variance"):
        covstep.search(model.fit(reml=False, free=free), None, ["x"])


def test_the_plan_shapes_a_statsmodels_fits_data():
    fit = smf.mixedlm("y ~ t", simulate(subjects=20), groups="id").fit(reml=False)
    assert covstep.search(fit, None, ["w"], ignore="id < 2", derive={"w": "x^2"}).subjects == 18
