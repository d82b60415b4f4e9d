"""A search on many versions of the data at once.

A method's next step depends only on its moves so far. So the real method, fed those moves, says
what it would ask next; and all the versions that ask the same are answered as one array.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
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

    def _find_tests(self, question: _Question) -> tuple[list[str], list[Test], list[Model]]:
        """Those that can be decided, the first on a tie first."""
        model, adding, names = question
        found = {}
        for name in names if adding else reversed(names):
            smaller, larger = self.fits([model - {name}, model | {name}], None)
            if (test := self._walk.step_test(smaller, larger, name)).decided:
                found[name] = test
        return list(found), list(found.values()), [model ^ {name} for name in found]

    def _answers(
        self, question: _Question, versions: list[int], changes: Changes
    ) -> list[str | None]:
        (names, tests, models), rules = self._tests(question), self._walk.rules
        if not names:
            return [None] * len(versions)
        rises = changes(question.model, models, np.array(versions))
        level, drops = (rules.enter, -rises) if question.adding else (rules.stay, rises)
        margins = _margins(tests, drops, level)
        picks = margins.argmin(axis=0) if question.adding else margins.argmax(axis=0)
        moves = (margins[picks, np.arange(len(versions))] < 0) == question.adding
        return [names[pick] if move else None for pick, move in zip(picks.tolist(), moves.tolist())]

    def _pools(self, count: int, changes: Changes) -> list[Model]:
        walk = self._walk
        if walk.rules.screen is None or not walk.pool:
            return [walk.pool] * count
        tests = walk.alone()
        decided = {name: test for name, test in tests.items() if test.decided}
        without = changes(BASE, [t.smaller.model for t in decided.values()], np.arange(count))
        within = changes(BASE, [t.larger.model for t in decided.values()], np.arange(count))
        passes = _margins(list(decided.values()), without - within, walk.rules.screen) < 0

        @cache
        def pool(*passed: bool) -> Model:
            failed = {name for name, passes in zip(decided, passed) if not passes}
            return frozenset(walk.admitted({name: "" for name in tests if name not in failed}))

        return [pool(*column) for column in passes.T.tolist()]

    def _best(self, pools: Sequence[Model], changes: Changes) -> list[Model | None]:
        walk = self._walk
        fits = [fit for fit in self.fits([*self._rivals, BASE], None) if not fit.fault]
        scores = changes(fits[0].model, [fit.model for fit in fits], np.arange(len(pools)))
        scores += np.array([criterion(fit, walk.rules.criterion, walk.base) for fit in fits])[
            :, None
        ]
        outside = {pool: [not fit.model <= pool for fit in fits] for pool in set(pools)}
        scores[np.array([outside[pool] for pool in pools]).T] = np.inf
        return [fits[pick].model for pick in scores.round(DIGITS).argmin(axis=0).tolist()]


def _margins(tests: Sequence[Test], drops: Floats, level: float) -> Floats:
    rows = zip(tests, np.maximum(drops, 0).round(DIGITS))
    return np.array([test.margins(own, level) for test, own in rows]).reshape(drops.shape)
