"""How often an interval holds the truth, given that its effect was selected.

Usage: python benchmarks/coverage_study.py BACKEND CANDIDATES [--studies N] [--correlation R]
                                           [--subjects N] [KEY=VALUE of [search] ...]

Covariates belong to subjects, and neighbours are correlated. Among the candidates are a factor, an
interaction and two rival forms of weight; from study to study each is null, weak or strong. The
truth is the coefficient in the selected model: the regression of the subjects' true shifts on its
columns. One long data set is checked and compiled once, and each study is a part of its subjects.
"""

import argparse
import tomllib
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from covstep.plan import Plan
from covstep.results.adjusted import Adjuster
from covstep.rules.replay import FinishedSearch
from covstep.running.driver import Driver
from covstep.running.preparing import prepare_search
from covstep.running.samples import Sample
from covstep.running.workers import Host, InlineWorker
from covstep_nlmixr2.export.summary import own_summary
from level_study import pharmacokinetics

SIZES = {"null": 0.0, "weak": 2.0, "strong": 10.0}
"""In standard errors of a lone covariate."""
DESIGNS = {8: (60, 1, 1), 24: (120, 3, 2), 200: (500, 10, 4)}
"""By the number of candidates: the subjects, and how many plain covariates are weak and strong."""
TERMS = ("factor", "interaction", "weight")


def one_study(rng, candidates, correlation, subjects):
    """The subjects' covariates and true shifts, and each covariate's kind."""
    _, weak, strong = DESIGNS[candidates]
    names = [f"x{number}" for number in range(candidates - 4)]
    # The factor and weight are at the two ends of the chain.
    place = np.arange(len(names) + 2)
    root = np.linalg.cholesky(correlation ** np.abs(place - place[:, None]))
    x = rng.normal(size=(subjects, len(place))) @ root.T
    frame = pd.DataFrame(x[:, 1:-1], columns=names)
    frame["factor"] = np.array(list("abc"))[np.digitize(x[:, 0], [-0.43, 0.43])]
    frame["interaction"] = frame["x0"] * frame["x1"]
    frame["weight"] = np.exp(0.25 * x[:, -1])
    planted = ["weak"] * weak + ["strong"] * strong
    kinds = dict(zip(names, rng.permutation(planted + ["null"] * (len(names) - len(planted)))))
    kinds |= dict(zip(TERMS, rng.permutation(list(SIZES))))
    # An interaction can enter only after its main effects.
    kinds |= {"x0": "strong", "x1": "strong"} if rng.random() < 0.5 else {"interaction": "null"}
    columns = frame.assign(factor=2.1 * (frame["factor"] == "c"), weight=x[:, -1])
    sizes = [SIZES[kinds[name]] * rng.choice([-1, 1]) for name in columns]
    frame["shift"] = columns.to_numpy(dtype=float) @ sizes / np.sqrt(subjects)
    return frame, kinds


def simulated(backend, rng, subjects):
    """The records and the plan. Their shifts are on the scale of the coefficients."""
    names = [name for name in subjects if name[0] == "x"]
    if backend == "nlmixr2":
        shifts = 0.25 * subjects["shift"].to_numpy()
        data = pharmacokinetics(rng, len(subjects), False, shifts)
        effects = [f"cl~exponential({name})" for name in (*names, "weight")]
        blocks = [
            {"effects": [*effects, "cl~power(weight)", "cl~factor(factor)"]},
            {"effects": ["cl~exponential(interaction)"], "requires": effects[:2]},
        ]
        model = {"backend": backend, "file": "one_compartment.R"}
        return data.join(subjects, on="ID"), shifts, {"model": model, "candidates": blocks}
    shifts = {"mixedlm": 1.0, "glmmtmb": 0.4}[backend] * subjects["shift"].to_numpy()
    ids = np.arange(len(subjects)).repeat(4)
    model = {"backend": backend, "formula": "y ~ 1 + (1 | id)"}
    if backend == "glmmtmb":
        model["family"] = "poisson"
        y = rng.poisson(np.exp(3 + shifts + 0.38 * rng.normal(size=len(subjects)))[ids])
    else:
        y = (shifts + 0.87 * rng.normal(size=len(subjects)))[ids] + rng.normal(size=len(ids))
    blocks = [{"effects": [*names, "factor", "x0:x1", "weight", "log(weight)"]}]
    plan = {"model": model, "candidates": blocks}
    plan["search"] = {"exclusive": [["weight", "log(weight)"]]}
    return subjects.iloc[ids].assign(id=ids, y=y), shifts, plan


def column(frame, effect, name):
    """The covariate of one coefficient, and what the coefficient multiplies."""
    if "factor" in effect:
        return "factor", frame["factor"] == name.rstrip("]")[-1]
    if effect in ("log(weight)", "cl~power(weight)"):
        return "weight", np.log(frame["weight"])
    covariate = effect.removeprefix("cl~exponential(").rstrip(")").replace("x0:x1", "interaction")
    return covariate, frame[covariate]


def judged(rows, frame, shifts, kinds):
    covariates, columns = zip(*map(column, [frame] * len(rows), rows["effect"], rows["name"]))
    design = np.column_stack([np.ones(len(frame)), *columns])
    truth = np.linalg.lstsq(design, shifts)[0][1:]
    outward = np.sign(truth) / rows["se"]
    return pd.DataFrame(
        {
            "kind": [kinds[name] for name in covariates],
            "term": [name if name in TERMS else None for name in covariates],
            "adjusted": (rows["low"] < truth) & (truth < rows["high"]),
            "plain": (rows["plain_low"] < truth) & (truth < rows["plain_high"]),
            "width": (rows["high"] - rows["low"]) / (rows["plain_high"] - rows["plain_low"]),
            "z": (rows["value"] / rows["se"]).abs(),
            "bias": (rows["value"] - truth) * outward,
            "bias left": (rows["median_unbiased"] - truth) * outward,
            "unadjusted": rows["interval"] == "unadjusted",
        }
    )


def estimates(case, fitter):
    """The rows of the selected coefficients."""
    driver = Driver(case.space, InlineWorker(fitter))
    trace = driver.run(case.rules)
    final = driver.with_strata(trace.final)
    effects = case.space.whole(final.model)
    # Without the engine's own fit of the final model, which would take most of the time.
    if case.backend == "nlmixr2":
        summary = own_summary(fitter._spec, fitter._surface(effects), final, True)[0]
    elif case.backend == "glmmtmb":
        quadratic = fitter._optimum(effects, final)._quadratic()
        summary = replace(fitter.summarise(effects, final, False), quadratic=quadratic)
    else:
        summary = fitter.summarise(effects, final, True)
    search = FinishedSearch(case.space, case.rules, replace(trace, final=final), summary.quadratic)
    rows = pd.DataFrame(Adjuster(summary, final, search, case.plan.report).estimates())
    return rows[rows["effect"].isin(final.model)]


def intervals(backend, candidates, count, correlation, settings, size=None):
    rng = np.random.default_rng([1, candidates])
    size = size or DESIGNS[candidates][0]
    studies = [one_study(rng, candidates, correlation, size) for _ in range(count)]
    subjects = pd.concat([frame for frame, _ in studies], ignore_index=True)
    data, shifts, plan = simulated(backend, rng, subjects)
    plan["search"] = plan.get("search", {}) | settings
    with (
        prepare_search(Plan.parse(plan, ""), Path(__file__).parent, data) as case,
        closing(Host(case.backend, case.problem)) as host,
        host.fitter() as whole,
    ):
        for chosen, (frame, kinds) in zip(np.arange(len(subjects)).reshape(count, -1), studies):
            rows = estimates(case, Sample.of(case.problem.units, chosen).fitter(whole))
            if len(rows):
                yield judged(rows, frame, shifts[chosen], kinds)


def show(found):
    how = {"adjusted": "mean", "plain": "mean", "width": "median", "unadjusted": "sum"}
    how |= {"bias": "median", "bias left": "median"}
    groups = [found.groupby("kind"), found.groupby("term")]
    table = pd.concat(group.agg(how).assign(intervals=group.size()) for group in groups)
    print(table.round(3).to_string())
    alike = found["width"][found["z"] > 8].between(0.9, 1.1)
    print(f"Widest: {found['width'].max():.2f} times the plain interval.")
    print(f"Of {len(alike)} with |z| over 8, within 10% of it: {alike.mean():.1%}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=["mixedlm", "glmmtmb", "nlmixr2"])
    parser.add_argument("candidates", type=int, choices=DESIGNS)
    parser.add_argument("settings", nargs="*", help='such as method="scm"')
    parser.add_argument("--studies", type=int, default=200)
    parser.add_argument("--correlation", type=float, default=0.5)
    parser.add_argument("--subjects", type=int)
    given = parser.parse_intermixed_args()
    settings = tomllib.loads("\n".join(given.settings))
    design = given.backend, given.candidates, given.studies, given.correlation
    show(pd.concat(intervals(*design, settings, given.subjects)))
