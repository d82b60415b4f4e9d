"""What is reported of an nlmixr2 model, against closed forms."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats

import covstep
from pk_support import PHENO_MODEL
from r_support import write_model
from support import pheno

pytestmark = [pytest.mark.r, pytest.mark.xdist_group("figures of nlmixr2")]
N, Z = 40, np.column_stack([np.ones(4), np.arange(4.0)])
RNG = np.random.default_rng(1)
X = RNG.uniform(20, 60, N)
LINES = (
    np.array([10, 3])
    + np.outer(X - 40, [0.3, 0.1])
    + RNG.multivariate_normal([0, 0], [[4, 1], [1, 1]], N)
)
Y = LINES @ Z.T + RNG.normal(0, 0.7, (N, 4))

# In a balanced study each subject's own line is a sufficient statistic.
OWN = Y @ np.linalg.pinv(Z).T
SIGMA2, D = ((Y - OWN @ Z.T) ** 2).sum() / (2 * N), np.linalg.inv(Z.T @ Z)
FITS = [sm.OLS(own, sm.add_constant(X - np.median(X))).fit() for own in OWN.T]
LEFT = np.column_stack([fit.resid for fit in FITS])
S = LEFT.T @ LEFT / N
OMEGA = S - SIGMA2 * D


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    ini = "ta <- 9; tb <- 2; eta.a + eta.b ~ c(3, 0.5, 1); sd <- 1"
    code = "a <- ta + eta.a; b <- tb + eta.b; y <- a + b * time; y ~ add(sd)"
    file = write_model(tmp_path_factory.mktemp("lines"), ini, code)
    data = pd.DataFrame(
        {"ID": np.arange(N).repeat(4), "TIME": np.tile(Z[:, 1], N), "DV": Y.ravel()}
    )
    data = data.assign(X=X.repeat(4), W=np.sin(data["ID"]))
    block = {"parameters": ["a", "b"], "covariates": ["X"], "forms": ["linear"], "forced": True}
    return covstep.search(file, data, [block, "a~linear(W)"], enter=1e-9, shortcut=True, jobs=1)


def test_thetas_have_the_exact_t(result):
    rows = result.estimates.set_index("name")
    for fit, names in zip(FITS, (["ta", "a_X"], ["tb", "b_X"])):
        expected = np.column_stack([fit.params, fit.bse * np.sqrt(38 / N), fit.conf_int()])
        assert rows.loc[names, ["value", "se", "low", "high"]].to_numpy() == pytest.approx(
            expected, rel=5e-3
        )


def test_variances_and_their_correlation(result):
    def figures(s11, s22, s12, sigma2):
        omega = np.array([[s11, s12], [s12, s22]]) - sigma2 * D
        correlation = omega[0, 1] / np.sqrt(omega[0, 0] * omega[1, 1])
        return np.array([*np.log(omega.diagonal()), np.arctanh(correlation), np.sqrt(sigma2)])

    # S is Wishart, and the residual variance a chi-square that is independent of it.
    pairs, covariance = [(0, 0), (1, 1), (0, 1)], np.diag([0, 0, 0, SIGMA2**2 / N])
    covariance[:3, :3] = [
        [(S[i, k] * S[j, m] + S[i, m] * S[j, k]) / N for k, m in pairs] for i, j in pairs
    ]
    at = np.array([*(S[pair] for pair in pairs), SIGMA2])
    slopes = np.array([(figures(*(at + step)) - figures(*at)) / 1e-6 for step in 1e-6 * np.eye(4)])
    margins = stats.norm.ppf(0.975) * np.sqrt((slopes.T @ covariance @ slopes).diagonal())
    ends = figures(*at)[:, None] + np.outer(margins, [0, -1, 1])
    expected = [np.exp(ends[0]), np.exp(ends[1]), np.tanh(ends[2]), ends[3]]
    rows = result.estimates.set_index("name").loc[["eta.a", "eta.b", "cor(eta.a, eta.b)", "sd"]]
    assert rows[["value", "low", "high"]].to_numpy() == pytest.approx(
        np.array(expected), rel=0.01, abs=0.003
    )


def test_etas_shrinkage_and_the_ofv(result):
    etas = LEFT @ np.linalg.solve(S, OMEGA)
    assert result.random_effects["value"].to_numpy() == pytest.approx(etas.T.ravel(), abs=0.01)
    shrinkage = 1 - etas.std(axis=0, ddof=1) / np.sqrt(OMEGA.diagonal())
    assert result.estimates["shrinkage"].dropna().to_numpy() == pytest.approx(shrinkage, abs=0.003)
    population = (OWN - LEFT) @ Z.T
    assert result.residuals["population"].to_numpy() == pytest.approx(population.ravel(), abs=0.01)
    normal = stats.multivariate_normal(cov=Z @ OMEGA @ Z.T + SIGMA2 * np.eye(4))
    ofv = -2 * normal.logpdf(Y - population).sum() - Y.size * np.log(2 * np.pi)
    assert f"OFV is {ofv:.2f}" in result.html()


def test_contrasts_are_at_the_subjects_percentiles(result):
    moves = np.percentile(X, [5, 95]) - np.median(X)
    ratios = [1 + moves * fit.params[1] / fit.params[0] for fit in FITS]
    assert result.table("contrasts")["value"].to_numpy() == pytest.approx(
        np.ravel(ratios), rel=2e-3
    )


def test_the_shortcuts_prediction_and_its_bound(result):
    def deviance(*more):
        """Given its slope, a subject's intercept is a regression of its own."""
        columns = sm.add_constant(np.column_stack([X, OWN[:, 1], *more]))
        return -2 * sm.OLS(OWN[:, 0], columns).fit().llf

    drop = deviance() - deviance(np.sin(np.arange(N)))
    (row,) = result.table("predictions").itertuples()
    assert [row.statistic, row.error] == pytest.approx([drop, 0.5 + drop / 10], abs=0.01)


def test_peaks_troughs_and_a_freed_exponents_p():
    regimen = {"amount": 10, "every": 48, "steady_state": True, "window": [0, 48]}
    shown = {"values": {"WT": [2]}, "quantities": ["max(concentration)", "min(concentration)"]}
    fixed = {"effects": ["v~power(WT)"], "forced": True, "fixed": 0.25}
    result = covstep.search(
        PHENO_MODEL, pheno(), [fixed, "v~power(WT)"], report=shown | {"regimen": regimen}, jobs=1
    )
    rows = result.estimates.set_index("name")
    b = rows["value"]

    def peak_and_trough(wt):
        v = np.exp(b["tv"]) * (wt / 1.3) ** b["v_WT"]
        left = np.exp(-np.exp(b["tcl"]) / v * 48)
        return 10 / v / (1 - left) * np.array([1, left])

    expected = peak_and_trough(2) / peak_and_trough(1.3)
    assert result.table("contrasts")["value"].to_numpy() == pytest.approx(expected, rel=1e-4)
    row = rows.loc["v_WT"]
    z = (row["value"] - 0.25) / row["se"] / np.sqrt(59 / 57)
    assert row["plain_p_value"] == pytest.approx(2 * stats.t.sf(z, 57), rel=1e-6, abs=0)
    # Given that it passed at 0.05. So far from the estimate, the edge is known only roughly.
    assert row["p_value"] == pytest.approx(2 * stats.t.sf(z, 57) / 0.05, rel=0.5, abs=0)
    assert "standard errors" not in [diagnostic.kind for diagnostic in result.diagnostics]
