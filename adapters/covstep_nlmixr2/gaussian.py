"""Where the optimum lies if each subject's likelihood is Gaussian in its etas. No R is needed.

A subject's data gives -2 log p = e' P e - 2 b' e, with P = H - inv(omega) and b = H eta from its
mode eta and curvature H. If effects shift the mean of e to m, then with W = inv(omega),

    OFV = log|omega| + log|P + W| + m' W m - (b + W m)' inv(P + W) (b + W m).

P weighs each subject by what its data really say, so shrunken etas do not mislead it.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import Bounds, approx_fprime, minimize

from covstep.adapter import Floats
from covstep_nlmixr2.derivatives import Derivatives


@dataclass(frozen=True)
class Leap:
    x: Floats
    etas: Floats
    gain: float


def leap(here: Derivatives) -> Leap | None:
    """None unless every coefficient that is still zero acts on a subject as an eta does."""
    surface, point = here.surface, here.point
    population, rows = surface.likelihood.population, surface.likelihood.first_rows
    slots = {name: slot for name, slot in surface.slots.items() if slot.eta in population.eta_names}
    coefficients = [
        index
        for index, term in enumerate(surface.free, surface.size)
        if term.parameter in slots and surface.directions[surface.routes[index]] != index
    ]
    if not {i for i in range(surface.size, len(point.x)) if not point.x[i]} <= set(coefficients):
        return None
    anchors = {name: surface.names.index(s.anchor) for name, s in slots.items() if s.anchor}
    moving = sorted({*anchors.values(), *range(len(population.free), surface.size), *coefficients})

    def locations(x: Floats) -> Floats:
        located, (offsets, _) = np.zeros_like(point.etas), surface.offsets(x)
        for name, slot in slots.items():
            column = offsets[name][rows]
            if name in anchors:
                theta = population.coordinates[anchors[name]].decode(x[anchors[name]])
                column = column + (np.log(abs(theta)) if slot.anchor_scales else theta)
            located[:, population.eta_names.index(slot.eta or "")] = column
        return located

    origin = locations(point.x)
    precision = point.eta_hessians - np.linalg.inv(population.decode(point.x[: surface.size])[1])
    pull = np.einsum("ijk,ik->ij", point.eta_hessians, point.etas)

    def approximate(change: Floats) -> tuple[float, Floats, Floats]:
        x = point.x.copy()
        x[moving] += change
        omega, m = population.decode(x[: surface.size])[1], locations(x) - origin
        w = np.linalg.inv(omega)
        total = pull + m @ w
        mode = np.linalg.solve(precision + w, total[..., None])[..., 0]
        determinants = (
            len(m) * np.linalg.slogdet(omega)[1] + np.linalg.slogdet(precision + w)[1].sum()
        )
        return float(determinants + np.sum(m @ w * m) - np.sum(total * mode)), x, mode - m

    def value(change: Floats) -> float:
        return approximate(change)[0]

    # A tilt gives the approximation the true slopes at the point.
    zero = np.zeros(len(moving))
    tilt = here.gradient()[moving] - approx_fprime(zero, value, 1e-6)

    def tilted(change: Floats) -> float:
        return float(np.nan_to_num(value(change) + tilt @ change, nan=1e10))

    low = np.maximum((surface.lower - point.x)[moving], -3)
    high = np.minimum((surface.upper - point.x)[moving], 3)
    with np.errstate(invalid="ignore"):
        best = minimize(
            tilted,
            zero,
            method="SLSQP",
            bounds=Bounds(low, high),
            options={"ftol": 1e-4, "eps": 1e-6},
        )
    _, x, etas = approximate(np.clip(best.x, low, high))
    return Leap(x, etas, max(0.0, value(zero) - float(best.fun)))
