"""nlmixr2's objective for one set of records, as a pure function."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np

from covstep.adapter import Basis, Floats, digest
from covstep_nlmixr2.modes import best_etas
from covstep_nlmixr2.population import Population
from covstep_nlmixr2.session import RError
from covstep_nlmixr2.spec import Spec

_REMEMBERED = 600


class Likelihood:
    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        loaded = self.load()
        self.population = Population(loaded)
        self.subjects = np.array(loaded["subjects"]) - 1
        """In nlmixr2's order."""
        self.first_rows = np.unique(spec.subjects, return_index=True)[1][self.subjects]
        self._finds_etas: bool = loaded["finds_etas"]
        self.evaluations = 0
        # All candidates of a step probe their parent's optimum alike. The key is the whole input,
        # so remembering changes no result.
        self._memory: OrderedDict[str, Floats] = OrderedDict()

    def load(self) -> Any:
        spec = self.spec
        return spec.session.load(
            self,
            lambda: spec.session.call(
                "load_objective",
                source=spec.source,
                slots=spec.r_slots(),
                data=spec.r_data(),
                est=spec.estimation,
                settings=spec.settings,
            ),
        )

    def no_etas(self) -> Floats:
        return np.zeros((len(self.subjects), len(self.population.eta_names)))

    def __call__(
        self, u: Floats, offsets: Mapping[str, Floats], etas: Floats, optimise: bool
    ) -> tuple[Floats, Floats, Floats]:
        """Each subject's OFV (NaN if it did not solve), etas, and Hessian of -loglik in the etas.

        With `optimise`, the best etas are found from `etas`; else those are taken as they are.
        """
        found = self._remembered(u, offsets, etas, optimise)
        if not optimise or self._finds_etas:
            return found
        best = best_etas(lambda at: self._remembered(u, offsets, at, False), found[1])
        if best is None:
            raise RError("the etas of some subject did not settle")
        return self._remembered(u, offsets, best, False)

    def _remembered(
        self, u: Floats, offsets: Mapping[str, Floats], etas: Floats, optimise: bool
    ) -> tuple[Floats, Floats, Floats]:
        key = digest(u, etas, optimise, *offsets.values())
        if key not in self._memory:
            self._memory[key] = self._evaluate(u, offsets, etas, optimise)
            if len(self._memory) > _REMEMBERED:
                self._memory.popitem(last=False)
        self._memory.move_to_end(key)
        table, count = self._memory[key], etas.shape[1]
        return table[:, 0], table[:, 1 : count + 1], table[:, count + 1 :].reshape(-1, count, count)

    def _evaluate(
        self, u: Floats, offsets: Mapping[str, Floats], etas: Floats, optimise: bool
    ) -> Floats:
        self.load()
        self.evaluations += 1
        thetas, omega = self.population.decode(u)
        table: Floats = self.spec.session.call(
            "evaluate",
            thetas=thetas,
            omega=omega,
            offsets=dict(offsets),
            etas=etas,
            optimise=optimise,
        )
        return table

    def read_back(
        self, u: Floats, offsets: Mapping[str, Floats], etas: Floats
    ) -> tuple[float, Basis]:
        """Evaluate once more, and take the likelihood and its basis from nlmixr2's own result."""
        self._evaluate(u, offsets, etas, optimise=False)
        used = self.spec.session.call("read_back")
        method = used["method"]
        linked = zip(*np.nonzero(np.tril(used["linked"], -1)))
        structure = [*used["etas"], *(f"({used['etas'][j]},{used['etas'][i]})" for i, j in linked)]
        return used["loglik"], Basis(
            records=digest(used["records"]),
            likelihood=f"{method['est']} interaction={method['interaction']:d} "
            f"nAGQ={method['nAGQ']:d} {digest(used['settings'])[:8]}",
            random_effects=" ".join(structure),
            observations=len(used["records"]),
        )
