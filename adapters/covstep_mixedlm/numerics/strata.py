"""How many independent units stand behind each effect, by Satterthwaite's approximation.

Var(y) is linear in its parameters, with derivatives V itself and Z E Z' for each free entry E of
Psi. Let X be whitened, so that the coefficients' covariance is I, and let B = Z' inv(V) X. Then an
entry changes that covariance by Q = B' E B, and an effect with orthonormal directions U has

    degrees of freedom = df / sum over i, j of inv(M)_ij tr(U'Q_i U U'Q_j U).

M is twice the information on the parameters. That of ML gives the units, and that of REML the
residual df. In a balanced design they are n and n - k exactly.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from covstep.adapter import Floats, Stratum
from covstep_mixedlm.numerics.deviance import Profile
from covstep_mixedlm.numerics.newton import Entries

_SPENT = 1.3


def strata(
    profile: Profile, entries: Entries, places: Mapping[str, Sequence[int]]
) -> dict[str, Stratum]:
    """`places` are each effect's columns among the model's.

    Where coefficients use up much of a stratum, ML shrinks its variance, most of all when D is
    large. Unequal group sizes would then cost too many df, so the shrinkage is undone first.
    """
    found = _at(profile, entries, places)
    ratio = max(
        (s.units / max(s.residual_df, s.units / 3) for s in found.values() if s.units), default=1
    )
    if ratio < _SPENT:
        return found
    system, roots = profile.system, list[Floats]()
    for grouping, root in zip(system.groupings, profile.roots):
        noise = np.eye(len(root)) * grouping.levels / system.products.records
        roots.append(np.linalg.cholesky(ratio**2 * (root @ root.T + noise) - noise).astype(float))
    return _at(system.at(roots), entries, places)


def _at(
    profile: Profile, entries: Entries, places: Mapping[str, Sequence[int]]
) -> dict[str, Stratum]:
    inverse, records = profile.inverse[:-1, :-1], profile.system.products.records
    count, changes = len(inverse), entries.changes
    b = [inverse.T @ part[:, :-1] for part in profile.crossed]
    moved = [np.tensordot(e, part, 1) for e, part in zip(changes, b)]
    q = sum((m @ part.transpose(0, 2, 1)).sum(axis=1) for m, part in zip(moved, b))
    q = np.concatenate([np.eye(count)[None], q])
    flat = q.reshape(len(q), -1)

    ml = np.empty((len(q), len(q)))
    ml[0, 0], ml[1:, 1:] = records, profile.trace_products(changes)
    ml[0, 1:] = ml[1:, 0] = sum(np.tensordot(e, t, 2) for e, t in zip(changes, profile.traces))
    twice = flat @ flat.T
    pairs = zip(moved, profile.times_t(moved))
    twice[1:, 1:] = sum(m.reshape(len(m), -1) @ t.reshape(len(m), -1).T for m, t in pairs)
    # The ridge leaves a parameter that nothing informs with a huge variance, and no df.
    ridge = np.diag(1e-9 * ml.diagonal() + 1e-300)
    weights = np.linalg.inv([ml + ridge, ml - 2 * twice + flat @ flat.T + ridge])

    found = {}
    for size in {len(columns) for columns in places.values()} - {0}:
        names = [name for name, columns in places.items() if len(columns) == size]
        u = _orthonormal(inverse[[places[name] for name in names]])
        own = (u[:, None] @ q @ u.transpose(0, 2, 1)[:, None]).reshape(len(names), len(q), -1)
        both = size / np.einsum("wij,eij->ew", weights, own @ own.transpose(0, 2, 1))
        for name, (units, residual) in zip(names, both.tolist()):
            found[name] = Stratum(round(units, 3), round(min(max(residual, 0), units), 3))
    return found


def _orthonormal(rows: Floats) -> Floats:
    if rows.shape[1] == 1:
        return np.asarray(rows / np.sqrt((rows**2).sum(axis=2, keepdims=True)))
    return np.asarray(np.linalg.solve(np.linalg.cholesky(rows @ rows.transpose(0, 2, 1)), rows))
