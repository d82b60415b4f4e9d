"""A search on many versions of the data at once.

A method's next step depends only on its moves so far. So the real method, fed those moves, says
what it would ask next; and all the versions that ask the same are answered as one array.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from covstep.errors import InputError, SearchError
from covstep.rules.best_subset import criterion
from covstep.rules.comparison import DIGITS, Test
from covstep.rules.effects import BASE, Model, Space
from covstep.rules.fit import Fit, Prediction
from covstep.rules.methods import STEPWISE_METHODS
from covstep.rules.quadratic import Floats
from covstep.rules.walk import Rules, Walk

Ints = NDArray[np.intp]
Changes = Callable[[Model, Sequence[Model], Ints], Floats]
"""By (model, version), how far each model's deviance lies above that of a parent."""


class _Question(NamedTuple):
    model: Model
    adding: bool
    names: tuple[str, ...]


class _Path(NamedTuple):
    start: Model
    pool: Model
    moves: tuple[str | None, ...] = ()


class _Tests(NamedTuple):
    names: list[str]
    tests: list[Test]
    models: list[Model]
    needs: Floats


class _Open(Exception):
    """The method has asked more than its script answers."""


class _Scripted(Walk):
    script: Iterator[str | None]

    def add(self) -> bool:
        return self._follow(adding=True)

    def remove(self) -> bool:
        return self._follow(adding=False)

    def _follow(self, adding: bool) -> bool:
        for name in self.script:
            if name:
                (self.current,) = self.source.fits([self.current.model ^ {name}], None)
            return bool(name)
        names = self.entrants() if adding else self.leavers()
        raise _Open(_Question(self.current.model, adding, tuple(names)))


class Replay:
    """`blank` gives a model's fit with a likelihood of 0. That settles all of a test but its D."""

    def __init__(
        self, space: Space, rules: Rules, blank: Callable[[Model], Fit], rivals: Sequence[Model]
    ) -> None:
        """Best subset is decided among the `rivals`."""
        self._blank, self._rivals = cache(blank), rivals
        self._walk = _Scripted(space, rules, self, None)
        self._next, self._tests = cache(self._find_next), cache(self._find_tests)

    def fits(self, models: Sequence[Model], parent: Fit | None) -> list[Fit]:
        return list(map(self._blank, models))

    def with_strata(self, fit: Fit) -> Fit:
        return fit

    def predictions(self, parent: Fit, names: Sequence[str]) -> Mapping[str, Prediction]:
        raise AssertionError("a replay takes no shortcut")

    def null_drops(
        self, smaller: Fit, larger: Fit, seed: int, numbers: range
    ) -> list[float | None]:
        raise AssertionError("a replay does not simulate")

    def finals(self, starts: Sequence[Model], changes: Changes) -> list[Model | None]:
        """The model that each version would end at. None where its search could not run."""
        paths = list(map(_Path, starts, self._pools(len(starts), changes)))
        if self._walk.rules.method == "best_subset":
            return self._best([path.pool for path in paths], changes)
        finals, waiting = dict[int, Model | None](), list(range(len(paths)))
        while waiting:
            asked = defaultdict(list)
            for version in waiting:
                if isinstance(found := self._next(paths[version]), _Question):
                    asked[found].append(version)
                else:
                    finals[version] = found
            for question, versions in asked.items():
                for version, name in zip(versions, self._answers(question, versions, changes)):
                    start, pool, moves = paths[version]
                    paths[version] = _Path(start, pool, (*moves, name))
            waiting = [version for versions in asked.values() for version in versions]
        return [finals[version] for version in range(len(paths))]

    def _find_next(self, path: _Path) -> _Question | Model | None:
        walk = copy(self._walk)
        walk.start, walk.pool, walk.script = path.start, path.pool, iter(path.moves)
        try:
            STEPWISE_METHODS[walk.rules.method](walk)
        except _Open as asked:
            return _Question(*asked.args[0])
        except (InputError, SearchError):
            return None
        return walk.current.model

    def _find_tests(self, question: _Question) -> _Tests:
        """Those that can be decided, the first on a tie first."""
        (model, adding, names), rules, found = question, self._walk.rules, {}
        for name in names if adding else reversed(names):
            pair = self._blank(model), self._blank(model ^ {name})
            if (test := self._walk.step_test(*(pair if adding else pair[::-1]), name)).decided:
                found[name] = test
        models = [(test.larger if adding else test.smaller).model for test in found.values()]
        needs = _needs(found.values(), rules.enter if adding else rules.stay)
        return _Tests(list(found), list(found.values()), models, needs)

    def _answers(
        self, question: _Question, versions: list[int], changes: Changes
    ) -> list[str | None]:
        (names, tests, models, needs), sign = self._tests(question), -1 if question.adding else 1
        drops = np.maximum(sign * changes(question.model, models, np.array(versions)), 0)
        movers = defaultdict(list)
        for version, index in np.argwhere(((drops > needs) == question.adding).T).tolist():
            movers[version].append(index)
        answers: list[str | None] = [None] * len(versions)
        for version, own in movers.items():
            if own[1:]:
                statistics = drops[:, version].round(DIGITS).tolist()
                own = [max(own, key=lambda i: sign * tests[i].weakness_at(statistics[i]))]
            answers[version] = names[own[0]]
        return answers

    def _pools(self, count: int, changes: Changes) -> list[Model]:
        walk = self._walk
        if walk.rules.screen is None or not walk.pool:
            return [walk.pool] * count
        tests = walk.alone()
        decided = {name: test for name, test in tests.items() if test.decided}
        without = changes(BASE, [t.smaller.model for t in decided.values()], np.arange(count))
        within = changes(BASE, [t.larger.model for t in decided.values()], np.arange(count))
        passes = without - within > _needs(decided.values(), walk.rules.screen)

        @cache
        def pool(*passed: bool) -> Model:
            failed = {name for name, passes in zip(decided, passed) if not passes}
            return frozenset(walk.admitted({name: "" for name in tests if name not in failed}))

        return [pool(*column) for column in passes.T.tolist()]

    def _best(self, pools: Sequence[Model], changes: Changes) -> list[Model | None]:
        walk = self._walk
        fits = [fit for fit in self.fits([*self._rivals, BASE], None) if not fit.fault]
        scores = changes(fits[0].model, [fit.model for fit in fits], np.arange(len(pools)))
        scores += [[criterion(fit, walk.rules.criterion, walk.base)] for fit in fits]
        outside = {pool: [not fit.model <= pool for fit in fits] for pool in set(pools)}
        scores[np.array([outside[pool] for pool in pools]).T] = np.inf
        return [fits[pick].model for pick in scores.round(DIGITS).argmin(axis=0).tolist()]


def _needs(tests: Iterable[Test], level: float) -> Floats:
    return np.array([test.needs(level) for test in tests]).reshape(-1, 1)
