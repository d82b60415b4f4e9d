"""The best model of each size, exactly, by branch and bound.

A node stands for every legal model M with must <= M <= top. No such M fits better than top, and
each has at least top's parameters less the df of the effects it leaves out. Together these bound
the criterion at each size; a node that can win at no size is skipped. One that can win only at its
smallest sizes has few models there, and those are simply fitted.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, combinations

from covstep.errors import InputError
from covstep.rules.comparison import DIGITS, Comparison, Test, compare
from covstep.rules.effects import BASE, Model
from covstep.rules.fit import Fit
from covstep.rules.walk import Criterion, Walk, penalty

MAX_POOL = 35


def criterion(fit: Fit, name: Criterion, base: Fit) -> float:
    return fit.deviance + penalty(name, base) * (fit.parameters or 0)


def limit_subsets(pool: Model) -> None:
    if len(pool) > MAX_POOL:
        raise InputError(
            f"Best subset has {len(pool)} candidates; the limit is {MAX_POOL}, since its fits can "
            "double with each one. Declare fewer, set a stricter `screen`, or use stepwise."
        )


def best_subsets(walk: Walk) -> list[Fit]:
    limit_subsets(walk.pool)
    tree = _Tree(walk)
    tree.explore(BASE, walk.pool, walk.base)
    if tree.undecided:
        rows = [
            Comparison(walk.space.label(model - given), given, "undecided", test.reason, test)
            for model, test in tree.undecided.items()
            for given in [test.smaller.model]
        ]
        walk.record("backward", None, rows)
    return [tree.best[size] for size in sorted(tree.best)]


class _Tree:
    def __init__(self, walk: Walk) -> None:
        self.walk, self.space = walk, walk.space
        self.penalty = penalty(walk.rules.criterion, walk.base)
        self.best = {0: walk.base}
        self.usable: dict[Model, Fit | None] = {BASE: walk.base}
        self.undecided: dict[Model, Test] = {}
        self._failed: dict[Model, Test] = {}
        self.most_df = self._most_df()

    def _most_df(self) -> dict[str, float]:
        """Aliasing only lowers an effect's df, so it is largest given just its prerequisites."""
        models = {name: self.space.closure([name]) for name in self.space.ordered(self.walk.pool)}
        self.fit([*(m - {name} for name, m in models.items()), *models.values()], self.walk.base)
        most_df = {}
        for name, model in models.items():
            smaller, larger = self.usable[model - {name}], self.usable[model]
            test = compare(smaller, larger) if smaller and larger else None
            most_df[name] = test.df if test and test.decided else math.inf
        return most_df

    def fit(self, models: Sequence[Model], parent: Fit) -> None:
        """Models that the search cannot do without."""
        self._try(models, parent)
        self.undecided |= {m: self._failed[m] for m in models if m in self._failed}

    def _try(self, models: Sequence[Model], parent: Fit) -> None:
        new = [model for model in dict.fromkeys(models) if model not in self.usable]
        for fit in self.walk.source.fits(new, parent) if new else ():
            test = compare(self.walk.base, fit)
            self.usable[fit.model] = fit if test.decided else None
            if not test.decided:
                self._failed[fit.model] = test
                continue
            best = self.best.setdefault(len(fit.model), fit)
            if self._score(fit) <= self._score(best):
                self.best[len(fit.model)] = min(best, fit, key=self._rank)
            if fit.model < parent.model and (test := compare(fit, parent)).inverted:
                self.usable[parent.model] = None
                self.undecided[parent.model] = test

    def _score(self, fit: Fit) -> float:
        return round(fit.deviance + self.penalty * (fit.parameters or 0), DIGITS)

    def _rank(self, fit: Fit) -> tuple[float, list[int]]:
        return self._score(fit), sorted(self.space.position[name] for name in fit.model)

    def explore(self, must: Model, top: Model, near: Fit) -> None:
        if clash := self.space.conflict(top):
            self._branch_on(next(name for name in clash if name not in must), must, top, near)
            return
        self.fit([top], near)
        if top == must or ((bound := self.usable[top]) and self._settled(must, bound)):
            return
        near = self.usable[top] or near
        drops = {name: self.space.without(top, [name]) for name in self.space.ordered(top - must)}
        self.fit(list(drops.values()), near)

        def loss(name: str) -> float:
            fit = self.usable[drops[name]]
            return fit.deviance if fit else -math.inf

        # Child i leaves out effect i and keeps all that matter more. The big subtrees then lack a
        # strong effect and are cut early; the small, promising ones go first and set the bar.
        children = []
        for name in sorted(drops, key=loss, reverse=True):
            if name not in must:
                children.append((must, drops[name]))
                must |= self.space.closure([name])
        for child_must, child_top in reversed(children):
            self.explore(child_must, child_top, near)

    def _branch_on(self, name: str, must: Model, top: Model, near: Fit) -> None:
        with_it = must | self.space.closure([name])
        if not self.space.conflict(with_it):
            self.explore(with_it, self.space.without(top, self.space.rivals(with_it)), near)
        self.explore(must, self.space.without(top, [name]), near)

    def _settled(self, must: Model, top: Fit) -> bool:
        """Whether every model of the node that could win has been fitted, if they are few."""
        free = self.space.ordered(top.model - must)
        counts = [size - len(must) for size in self._open_sizes(must, top)]
        if sum(math.comb(len(free), count) for count in counts) > 2 * len(free):
            return False
        every = (must.union(more) for count in counts for more in combinations(free, count))
        models = [model for model in every if self.space.closure(model) == model]
        # Where one fails, or a recorded table lacks it, a bound may yet rule it out.
        try:
            self._try(models, top)
        except InputError:
            return False
        return all(self.usable[model] for model in (*models, top.model))

    def _open_sizes(self, must: Model, top: Fit) -> Iterator[int]:
        savings = accumulate(sorted((self.most_df[n] for n in top.model - must), reverse=True))
        for size, saved in zip(range(len(top.model) - 1, 0, -1), savings):
            parameters = max((top.parameters or 0) - saved, self.walk.base.parameters or 0)
            bound = top.deviance - 2 * top.tolerance + self.penalty * parameters
            if size not in self.best or bound <= self._score(self.best[size]) + 1e-6:
                yield size
