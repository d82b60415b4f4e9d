"""Seeded linear models and regimens, and their predictions from dose-by-dose matrix exponentials.

Nothing here uses covstep. A model is given as flows between compartments, from which both its
R code and its matrix are written down.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd
from scipy.linalg import expm

# Each is a flow's source, its target (None for out of the body), and the number of its rate.
STRUCTURES = {
    "one": [(0, None, 0)],
    "oral": [(0, 1, 1), (1, None, 0)],
    "two": [(0, 1, 1), (1, None, 0), (1, 2, 2), (2, 1, 3)],
    "transit": [(0, 1, 1), (1, 2, 1), (2, 3, 1), (3, None, 0)],
    "cycle": [(0, 1, 1), (1, 2, 2), (2, 0, 3), (1, None, 0)],
    "equal": [(0, 1, 0), (1, None, 0)],
}
COLUMNS = ["ID", "TIME", "EVID", "AMT", "CMT", "RATE", "DUR", "II", "ADDL", "SS", "X", "W"]


@dataclass
class Model:
    """Rate 0 is multiplied by the covariate X, and bioavailabilities and lags by W."""

    flows: list
    rates: np.ndarray
    lags: np.ndarray
    fractions: np.ndarray
    weights: np.ndarray
    production: float
    initial: float
    duration: float = 2.5
    rate: float = 18.0

    @classmethod
    def drawn(cls, seed):
        rng = np.random.default_rng(seed)
        flows = list(STRUCTURES.values())[seed % len(STRUCTURES)]
        size = 1 + max(source for source, _, _ in flows)
        rates = rng.uniform([0.3, 0.5, 0.3, 0.3], [0.6, 2, 1, 1]).round(3)
        lags = rng.choice([0, 0.7, 2, 3.3], size) * (seed % 4 != 3)
        weights = rng.choice([0, 1.0], size)
        weights[-1] = 1
        endogenous = seed % 5 in (1, 2)
        fractions = rng.choice([1, 0.6, 1.4], size)
        return cls(flows, rates, lags, fractions, weights, 3.0 * endogenous, 20.0 * endogenous)

    @property
    def size(self):
        return len(self.lags)

    def lines(self):
        """Pairs of a target and an expression, which is both R and Python."""
        found = [(f"k{i}", f"{rate}" + " * X" * (i == 0)) for i, rate in enumerate(self.rates)]
        for i in range(self.size):
            slope = f"{self.production}" if i == self.size - 1 else "0"
            slope += "".join(f" + k{k} * a{s}" for s, t, k in self.flows if t == i)
            slope += "".join(f" - k{k} * a{s}" for s, t, k in self.flows if s == i)
            found += [(f"d/dt(a{i})", slope)]
        for i in range(self.size):
            found += [(f"f(a{i})", f"{self.fractions[i]} * W")]
            found += [(f"dur(a{i})", f"{self.duration}"), (f"rate(a{i})", f"{self.rate}")]
            found += [(f"alag(a{i})", f"{self.lags[i]} * W")] if self.lags[i] else []
        found += [(f"a{self.size - 1}(0)", f"{self.initial}")] if self.initial else []
        shown = " + ".join(f"a{i}" for i in np.flatnonzero(self.weights))
        return [*found, ("y", f"({shown}) / X")]

    def matrix(self, x):
        found = np.zeros((self.size, self.size))
        for source, target, number in self.flows:
            rate = self.rates[number] * (x if number == 0 else 1)
            found[source, source] -= rate
            if target is not None:
                found[target, source] += rate
        return found


def regimen(seed, compartments, subjects=12):
    """Times lie on a coarse grid, so that doses, lags and samples often coincide."""
    rng, rows = np.random.default_rng(seed), []
    for subject in range(1, subjects + 1):
        time, x, w = rng.choice([0, 0, 0, 3]), 1.0, 1.0
        varies = rng.random(2) < [0.5, 0.25]
        for left in reversed(range(rng.integers(4, 14))):
            x = rng.choice([0.8, 1, 1.5]) if varies[0] and rng.random() < 0.4 else x
            w = rng.choice([0.5, 1, 1.2]) if varies[1] and rng.random() < 0.4 else w
            row = dict.fromkeys(COLUMNS, 0.0) | {"ID": subject, "TIME": time, "X": x, "W": w}
            kind = rng.choice([0, 1, 2, 3, 4], p=[0.55, 0.33, 0.04, 0.03, 0.05]) if left else 0
            row["EVID"] = kind
            if kind in (3, 4) and rng.random() < 0.5:
                row["TIME"] = time = 0
            if kind in (1, 4):
                row |= _dose(rng, compartments)
            rows.append(row)
            time += rng.choice([0, 0, 0.5, 1, 2, 6, 12, 17.3])
    return pd.DataFrame(rows, dtype=float)


def _dose(rng, compartments):
    dose = {"AMT": rng.choice([50, 100]), "CMT": rng.integers(compartments) + 1}
    dose |= rng.choice([{}, {}, {"RATE": 40}, {"RATE": 7}, {"RATE": -1}, {"RATE": -2}, {"DUR": 3}])
    dose["SS"] = rng.choice([0, 1, 2], p=[0.65, 0.25, 0.1])
    dose["ADDL"] = rng.choice([0, 0, 1, 5])
    dose["II"] = rng.choice([6, 12]) if dose["SS"] or dose["ADDL"] else 0
    if dose["SS"] == 1 and rng.random() < 0.15:
        dose |= {"AMT": 0, "RATE": 5, "DUR": 0, "II": 0, "ADDL": 0}
    return dose


def expected(model, data, nocb):
    """The prediction of each observation."""
    begins = (data["ID"].diff() != 0) | data["EVID"].isin([3, 4]) | (data["SS"] == 1)
    periods = (list(rows.itertuples()) for _, rows in data.groupby(begins.cumsum()))
    return np.concatenate([_period(model, rows, nocb) for rows in periods])


def _step(model, x, amounts, inflow, time):
    matrix = model.matrix(x)
    settled = -np.linalg.solve(matrix, inflow)
    return settled + expm(matrix * time) @ (amounts - settled)


def _period(model, rows, nocb):
    """By superposition: what is there of itself, and then what each single dose adds."""
    last = np.eye(model.size)[-1]
    first = rows[0]
    start = first.TIME - 500 if first.SS == 1 else first.TIME if first.EVID > 2 else 0
    total = _course(
        model, rows, nocb, 0, start, np.inf, model.initial * last, model.production * last
    )
    for index, row in enumerate(rows):
        if row.EVID not in (1, 4):
            continue
        into = np.eye(model.size)[int(row.CMT) - 1]
        if not row.AMT:
            total += _course(
                model, rows, nocb, index, row.TIME - 500, row.TIME, 0 * into, row.RATE * into
            )
            continue
        for number in range(-int(360 // row.II) if row.SS else 0, int(row.ADDL) + 1):
            due = row.TIME + number * row.II
            source = _in_force(rows[index:], due, nocb) if number > 0 else row
            amount = row.AMT * model.fractions[int(row.CMT) - 1] * source.W
            rate = model.rate if row.RATE == -1 else row.RATE
            length = row.DUR or (model.duration if rate == -2 else amount / rate if rate else 0)
            begin = due + model.lags[int(row.CMT) - 1] * row.W
            given = (0 * into, amount / length * into) if length else (amount * into, 0 * into)
            total += _course(model, rows, nocb, index, begin, begin + length, *given)
    return (total @ model.weights / [row.X for row in rows])[[row.EVID == 0 for row in rows]]


def _in_force(rows, time, nocb):
    if nocb:
        return next((row for row in rows if time - 1e-9 <= row.TIME), rows[-1])
    return [row for row in rows if time + 1e-9 >= row.TIME][-1]


def _course(model, rows, nocb, index, begin, end, amounts, inflow):
    """The amounts at each row, from `amounts` at `begin` and `inflow` until `end`.

    They belong to the row at `index`, whose own covariate holds before it.
    """
    found, now = np.zeros((len(rows), model.size)), begin
    for place in range(index, len(rows)):
        if (time := rows[place].TIME) < begin - 1e-9:
            continue
        x = rows[place if nocb or place == index else place - 1].X
        for a, b in pairwise([now, min(max(end, now), time), time]):
            if b > a:
                amounts = _step(model, x, amounts, inflow * (a < end), b - a)
        found[place], now = amounts, time
    return found


def model_code(model):
    """Its eta multiplies the prediction, and so leaves that of the typical subject alone."""
    lines = [f"{target} <- {value}" for target, value in model.lines()]
    lines += ["size <- tsize * exp(eta.size)", "seen <- size * y", "seen ~ add(add.sd)"]
    return "tsize <- 1; eta.size ~ 0.1; add.sd <- 1", "\n".join(lines)
