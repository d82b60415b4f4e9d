"""How many independent units stand behind each effect, by Satterthwaite's approximation.

Var(y) is linear in its parameters, with derivatives V itself and Z E Z' for each free entry E of
Psi. Let X be whitened, so that the coefficients' covariance is I, and let B = Z' inv(V) X. Then an
entry changes that covariance by Q = B' E B, and an effect with orthonormal directions U has

    degrees of freedom = df / sum over i, j of inv(M)_ij tr(U'Q_i U U'Q_j U).

M is twice the information on the parameters. That of ML gives the units, and that of REML the
residual df. In a balanced design they are n and n - k exactly.
"""

from collections.abc import Sequence

import numpy as np

from covstep.adapter import Floats
from covstep_mixedlm.numerics.deviance import Profile
from covstep_mixedlm.numerics.products import Products
from covstep_mixedlm.numerics.variance import flatten

SPENT = 1.3
"""Past this ratio of units to residual df, `unshrunk` matters."""


def degrees(profile: Profile, places: Sequence[Sequence[int]]) -> Floats:
    """The units and residual df of effects with these columns: one a model, or all of the one."""
    variance, inverse = profile.variance, profile.inverse[:, :-1, :-1]
    products, (models, width, _) = variance.products, inverse.shape
    b = profile.pulled(profile.inverse.mT[:, :-1])
    q = np.zeros((models, products.entries.count + 1, width**2))
    q[:, 0, :: width + 1] = profile.columns[:, :-1] != products.blank
    for changes, part in zip(products.entries.changes, b):
        for entry, i, j in np.argwhere(np.tril(changes)).tolist():
            half = part[:, :, i] @ part[:, :, j].mT
            q[:, entry + 1] = (half if i == j else half + half.mT).reshape(models, -1)

    squares, (single, double) = q @ q.mT, variance.traces
    both = np.empty((2, *squares.shape))
    both[..., 0, 0], both[..., 1:, 1:] = products.records, double
    both[..., 0, 1:] = both[..., 1:, 0] = single
    # The ridge leaves a parameter that nothing informs with a huge variance, and no df.
    flatten(both.reshape(2 * models, 1, -1))[..., :: q.shape[1] + 1] *= 1 + 1e-9
    both += 1e-300 * np.eye(q.shape[1])
    twice = squares.copy()
    twice[:, 1:, 1:] = variance.sandwich(b)
    both[1] += squares - 2 * twice
    weights = flatten(np.linalg.inv(both))

    found, q = np.empty((len(places), 2)), q.reshape(models, -1, width, width)
    for size in set(map(len, places)):
        effects = np.array([index for index, own in enumerate(places) if len(own) == size])
        owners = effects if models > 1 else np.zeros(1, dtype=np.intp)
        u = _orthonormal(inverse[owners[:, None], [places[index] for index in effects]])
        own = flatten(u[:, None] @ q[owners] @ u.mT[:, None])
        spread = (own @ own.mT).reshape(len(own), -1)
        found[effects] = size / np.vecdot(weights[:, owners], spread).T
    found[:, 1] = found[:, 1].clip(0, found[:, 0])
    return found.round(3)


def unshrunk(products: Products, roots: Floats, ratios: Floats) -> Floats:
    """Where coefficients use up much of a stratum, ML shrinks its variance, most of all when D is
    large. Unequal group sizes would then cost too many df, so this undoes the shrinkage.
    """
    shares = [g.levels / products.records for g in products.groupings for _ in range(g.size)]
    noise = np.diag(shares)
    grown = ratios[:, None, None] ** 2 * (roots @ roots.mT + noise) - noise
    return np.asarray(np.linalg.cholesky(grown), dtype=float)


def _orthonormal(rows: Floats) -> Floats:
    if rows.shape[1] == 1:
        return np.asarray(rows / np.sqrt(np.vecdot(rows, rows))[:, None])
    return np.asarray(np.linalg.solve(np.linalg.cholesky(rows @ rows.mT), rows))
