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
from numpy.typing import ArrayLike

from covstep.adapter import Floats
from covstep_mixedlm.numerics.deviance import Profile
from covstep_mixedlm.numerics.products import Products
from covstep_mixedlm.numerics.variance import Parts, flatten

Tested = tuple[int, Sequence[int]]
"""A model's number, and the places of an effect's columns in it."""
SPENT = 1.3
"""Past this ratio of units to residual df, `unshrunk` matters."""


def degrees(profile: Profile, effects: Sequence[Tested]) -> Floats:
    """Each effect's units and residual df, by (effect, 2).

    No shared column may be an effect's own, or blank.
    """
    variance = profile.variance
    shared = len(profile.models.shared)
    products = variance.products
    inverse = profile.inverse[:, shared:-1, shared:-1]
    models, width, _ = inverse.shape
    b = profile.zt_vinv(profile.inverse.mT[:, shared:-1])
    q = covariance_changes(products, b, b, profile.used[:, shared:-1])
    squares = q @ q.mT
    sandwich = variance.sandwich(b)
    if shared:
        usable = [np.isfinite(profile.deviance).argmax()] if len(variance.f) == 1 else slice(None)
        first = profile.zt_vinv(np.ascontiguousarray(profile.inverse[usable, :shared, :shared].mT))
        among = covariance_changes(products, first, first, True)
        across = covariance_changes(products, first, b)
        squares += among @ among.mT + 2 * across @ across.mT
        sandwich += variance.sandwich(first)

    trace_te, trace_tetf = variance.traces
    # M, under ML and then under REML.
    information = np.empty((2, *squares.shape))
    information[..., 0, 0] = products.records
    information[..., 1:, 1:] = trace_tetf
    information[..., 0, 1:] = information[..., 1:, 0] = trace_te
    # The ridge leaves a parameter that nothing informs with a huge variance, and no df.
    flatten(information.reshape(2 * models, 1, -1))[..., :: q.shape[1] + 1] *= 1 + 1e-9
    information += 1e-300 * np.eye(q.shape[1])
    twice = squares.copy()
    twice[:, 1:, 1:] = sandwich
    information[1] += squares - 2 * twice
    weights = np.linalg.inv(information).reshape(2, models, -1)

    table = np.empty((len(effects), 2))
    q = q.reshape(models, -1, width, width)
    # An effect that has all of a model's own columns needs no directions picked out.
    counts = profile.used[:, shared:-1].sum(axis=1).tolist()
    sizes = [(len(places), len(places) == counts[model]) for model, places in effects]
    for size, is_whole in set(sizes):
        which = [index for index, own in enumerate(sizes) if own == (size, is_whole)]
        owners, rows = map(np.array, zip(*(effects[index] for index in which)))
        own = q[owners] if models > 1 else q
        if not is_whole:
            u = _orthonormal(inverse[owners[:, None], rows - shared])[:, None]
            own = u @ own @ u.mT
        own = flatten(own)
        spread = (own @ own.mT).reshape(len(own), -1)
        table[which] = size / np.vecdot(weights[:, owners], spread).T
    table[:, 1] = table[:, 1].clip(0, table[:, 0])
    return table.round(3)


def covariance_changes(
    products: Products, x: Parts, y: Parts, identity: ArrayLike = False
) -> Floats:
    """A block of each Q, flattened. That of V itself is first, with `identity` on its diagonal."""
    q = np.zeros((len(y[0]), products.entries.count + 1, x[0].shape[1], y[0].shape[1]))
    q[:, 0].reshape(len(q), -1)[:, :: q.shape[3] + 1] = identity
    for entry, (factor, i, j) in enumerate(products.entries.local, 1):
        half = x[factor][:, :, i] @ y[factor][:, :, j].mT
        if i != j:
            half = half + (half.mT if x is y else x[factor][:, :, j] @ y[factor][:, :, i].mT)
        q[:, entry] = half
    return flatten(q)


def unshrunk(products: Products, roots: Floats, ratios: Floats) -> Floats:
    """The roots, with ML's shrinkage of the variances undone by each model's `ratios`.

    Where coefficients use up much of a stratum, ML shrinks its variance. Unequal group sizes would
    then cost too many df.
    """
    noise = np.array(
        [g.levels / products.records for g in products.groupings for _ in range(g.size)]
    )
    axes, sizes = products.entries.axes(roots)
    return np.asarray(axes * np.sqrt(ratios[:, None] ** 2 * (sizes**2 + noise) - noise)[:, None])


def _orthonormal(rows: Floats) -> Floats:
    if rows.shape[1] == 1:
        return np.asarray(rows / np.sqrt(np.vecdot(rows, rows))[:, None])
    return np.asarray(np.linalg.solve(np.linalg.cholesky(rows @ rows.mT), rows))
