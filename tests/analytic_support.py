"""A one-compartment model in NumPy, in place of rxode2, and FOCEi written out plainly."""

from dataclasses import replace

import numpy as np

from covstep_nlmixr2.effects.forms import FORMS
from covstep_nlmixr2.effects.terms import Slot, Term
from covstep_nlmixr2.optimise.expansion import ObservationModel
from covstep_nlmixr2.optimise.fitting import minimise
from covstep_nlmixr2.optimise.general import CorrectedSurface
from covstep_nlmixr2.optimise.layout import Layout
from covstep_nlmixr2.optimise.objective import Approximation
from covstep_nlmixr2.optimise.population import Eta, Theta
from covstep_nlmixr2.optimise.residuals import Endpoint, Observations
from covstep_nlmixr2.optimise.surface import Surface
from covstep_nlmixr2.optimise.wiring import find_wiring
from likelihood_support import Subject

SLOTS = {name: Slot(name, "whole") for name in ("cl", "v", "ka")}
THETAS = [
    Theta("tcl", 1.0, kind="shift"),
    Theta("tv", 30.0, lower=0),
    Theta("ka", 2.0, lower=0),
    Theta("add", 0.1, lower=0, kind="sd", residual=True),
    Theta("prop", 0.2, lower=0, kind="sd", residual=True),
]
ETAS = [Eta("eta.cl", shift=True), Eta("eta.v", shift=True)]


def curve(t, cl, v, ka):
    return 100 * ka / (v * ka - cl) * (np.exp(-cl / v * t) - np.exp(-ka * t))


class Study:
    """Clearance rises with WT. MARK changes from record to record, and does nothing."""

    def __init__(self, seed=0, subjects=20, times=(0.3, 1, 3, 8, 20), sds=(0.3, 0.2), below=0.0):
        rng = np.random.default_rng(seed)
        self.ids, self.t = np.arange(subjects).repeat(len(times)), np.tile(times, subjects)
        self.columns = {"WT": rng.uniform(40, 110, subjects)[self.ids]}
        self.columns["MARK"] = rng.uniform(1, 2, len(self.t))
        cl, v = ([4, 40] * np.exp(rng.normal(0, sds, (subjects, 2))))[self.ids].T
        f = curve(self.t, cl * (self.columns["WT"] / 70) ** 0.75, v, 1.2)
        y = f + np.hypot(0.05, 0.1 * f) * rng.normal(size=len(f))
        censored = (y < below) * (below > 0) * 1.0
        self.seen = Observations(
            self.ids, 0 * self.ids, np.where(censored, below, y), censored, y * np.nan
        )

    def solve(self, subjects, inputs, varying):
        rows = np.isin(self.ids, subjects)
        given = inputs[:, :, np.searchsorted(subjects, self.ids[rows])]
        for index, values in varying.items():
            given[:, index] += values[:, rows]
        tcl, tv, ka, _, _, e_cl, e_v, s_cl, s_v, s_ka = given.transpose(1, 0, 2)
        parameters = np.exp(tcl + e_cl + s_cl), tv * np.exp(e_v + s_v), ka * np.exp(s_ka)
        return {"f": curve(self.t[rows], *parameters)}

    def surface(self, *effects, thetas=THETAS, omega=((0.1, 0), (0, 0.1)), **method):
        """An effect is a parameter, a form, a covariate and a reference."""
        terms = [
            Term(f"{p}~{f}", SLOTS[p], FORMS[f], x, m, self.columns[x]) for p, f, x, m in effects
        ]
        count = self.ids[-1] + 1
        wiring = find_wiring(self, count, thetas, ETAS, np.array(omega), list(SLOTS.values()))
        predictor = ObservationModel(
            self, [Endpoint("cp", {"add": "add", "prop": "prop"})], self.seen
        )
        method = Approximation(**method)
        wiring = replace(wiring, typical_variance=not method.interaction)
        kind = Surface if method.is_first_order else CorrectedSurface
        return kind(Layout(wiring, self.ids, terms), predictor, method, {})

    def focei(self, values, factor=lambda values, rows: (1, 1, 1), method="focei"):
        """The OFV at these estimates. `factor` gives what multiplies cl, v and ka."""
        covariance = values.get("(eta.cl,eta.v)", 0)
        omega = np.array([[values["eta.cl"], covariance], [covariance, values["eta.v"]]])
        total = 0.0
        for rows in np.equal.outer(np.unique(self.ids), self.ids):
            typical = np.exp(values["tcl"]), values["tv"], values["ka"]
            cl, v, ka = (a * b for a, b in zip(typical, factor(values, rows)))

            def moments(eta, t=self.t[rows], cl=cl, v=v, ka=ka):
                f = curve(t, cl * np.exp(eta[0]), v * np.exp(eta[1]), ka)
                return f, values["add"] ** 2 + (values["prop"] * f) ** 2

            total += Subject(moments, self.seen.y[rows], omega, self.seen.censored[rows]).ofv(
                method
            )
        return total


def fitted(surface, x=None, modes=None):
    layout = surface.layout
    with np.errstate(all="ignore"):
        return minimise(surface, layout.encode(layout.initial, {}) if x is None else x, modes, True)
