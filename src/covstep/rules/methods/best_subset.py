"""The best model of each size, exactly, by branch and bound (Furnival and Wilson, 1974).

A node stands for every legal model M with must <= M <= top. No such M fits better than top, and
each has at least top's parameters less the df of the effects it leaves out. Together these bound
the criterion at each size; a node that can win at no size is skipped. One that can win only at its
smallest sizes has few models there, and those are simply fitted.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, combinations

from covstep.errors import InputError
from covstep.rules.comparison import DIGITS, LikelihoodRatio, compare
from covstep.rules.effects import BASE, Model, Space
from covstep.rules.fit import Fit
from covstep.rules.methods.method import Ending, Method, each_alone
from covstep.rules.settings import Rules
from covstep.rules.steps import Comparison
from covstep.rules.tests.criterion import criterion, penalty
from covstep.rules.walk import Walk

MAX_POOL = 35


class BestSubset(Method):
    """Finds the best model of each size, and selects the one with the lowest criterion."""

    def check(self, space: Space, rules: Rules) -> None:
        if rules.criterion == "bic_subjects":
            raise InputError('Best subset needs one penalty for all effects. Use "bic" or "aic".')
        if rules.screen is None:
            _limit(space.reachable())

    def search(self, walk: Walk) -> Ending:
        _limit(walk.pool)
        tree = _Tree(walk)
        tree.explore(BASE, walk.pool, walk.base)
        rows = []
        for model, ratio in tree.undecided.items():
            given = ratio.smaller.model
            added = walk.space.label(model - given)
            rows.append(Comparison(added, given, "undecided", ratio.reason, ratio))
        if rows:
            walk.record("backward", walk.test, None, rows)
        name = walk.rules.criterion
        subsets = tuple(tree.best[size] for size in sorted(tree.best))
        walk.current = min(subsets, key=lambda fit: criterion(fit, name, walk.base))
        return Ending(f"every subset was fitted or ruled out by a bound on {name.upper()}", subsets)

    def describe(self, rules: Rules) -> str:
        return (
            "The best model of each size was found exactly, by branch and bound, and the one with "
            f"the lowest {rules.criterion.upper()} was selected."
        )

    def first_step(self, space: Space, rules: Rules) -> str:
        return each_alone(space)


def _limit(pool: Model) -> None:
    if len(pool) > MAX_POOL:
        raise InputError(
            f"Best subset has {len(pool)} candidates; the limit is {MAX_POOL}, since its fits can "
            "double with each one. Declare fewer, set a stricter `screen`, or use stepwise."
        )


class _Tree:
    """The branch and bound. `best` holds the best fit so far of each size."""

    def __init__(self, walk: Walk) -> None:
        self.walk = walk
        self.space = walk.space
        self.penalty = penalty(walk.rules.criterion, walk.base)
        self.best = {0: walk.base}
        self.usable: dict[Model, Fit | None] = {BASE: walk.base}
        self.undecided: dict[Model, LikelihoodRatio] = {}
        self._failed: dict[Model, LikelihoodRatio] = {}
        self.most_df = self._most_df()

    def _most_df(self) -> dict[str, float]:
        """Each effect's largest df: that given just its prerequisites, since aliasing lowers it."""
        models = {name: self.space.closure([name]) for name in self.space.ordered(self.walk.pool)}
        self.fit([*(m - {name} for name, m in models.items()), *models.values()], self.walk.base)
        most_df = {}
        for name, model in models.items():
            smaller = self.usable[model - {name}]
            larger = self.usable[model]
            ratio = compare(smaller, larger) if smaller and larger else None
            most_df[name] = ratio.df if ratio and ratio.decided else math.inf
        return most_df

    def fit(self, models: Sequence[Model], parent: Fit) -> None:
        """Fits models that the search cannot do without, so that a failure is undecided."""
        self._try(models, parent)
        self.undecided |= {m: self._failed[m] for m in models if m in self._failed}

    def _try(self, models: Sequence[Model], parent: Fit) -> None:
        """Fits models, and keeps any that is the best of its size."""
        new = [model for model in dict.fromkeys(models) if model not in self.usable]
        for fit in self.walk.source.fits(new, parent) if new else ():
            ratio = compare(self.walk.base, fit)
            self.usable[fit.model] = fit if ratio.decided else None
            if not ratio.decided:
                self._failed[fit.model] = ratio
                continue
            best = self.best.setdefault(len(fit.model), fit)
            if self._score(fit) <= self._score(best):
                self.best[len(fit.model)] = min(best, fit, key=self._rank)
            if fit.model < parent.model and (ratio := compare(fit, parent)).inverted:
                self.usable[parent.model] = None
                self.undecided[parent.model] = ratio

    def _score(self, fit: Fit) -> float:
        return round(fit.deviance + self.penalty * (fit.parameters or 0), DIGITS)

    def _rank(self, fit: Fit) -> tuple[float, list[int]]:
        return self._score(fit), sorted(self.space.position[name] for name in fit.model)

    def explore(self, must: Model, top: Model, near: Fit) -> None:
        """Searches the node of models between `must` and `top`. New fits start from `near`."""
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
        """Splits a node that holds exclusive effects: with `name`, and without it."""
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
        """The sizes at which the node's bound does not rule out a better model."""
        savings = accumulate(sorted((self.most_df[n] for n in top.model - must), reverse=True))
        for size, saved in zip(range(len(top.model) - 1, 0, -1), savings):
            parameters = max((top.parameters or 0) - saved, self.walk.base.parameters or 0)
            bound = top.deviance - 2 * top.tolerance + self.penalty * parameters
            if size not in self.best or bound <= self._score(self.best[size]) + 1e-6:
                yield size
