"""A pytest suite that holds any adapter to the contract. See docs/writing-an-adapter.md."""

import json
import pickle
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pytest

from covstep.adapter import (
    Fitter,
    Predictor,
    Problem,
    Request,
    Resampler,
    Restarter,
    Simulator,
    Stratifier,
    Summariser,
    Validator,
    plugins,
)
from covstep.plan import Plan
from covstep.rules.fit import Fit
from covstep.running.checked import checked
from covstep.running.driver import dump_fit, load_fit
from covstep.running.samples import Sample

__all__ = ["AdapterContract", "Case"]


@dataclass(frozen=True)
class Case:
    """A plan as nested dicts, with absolute paths, and perhaps its data as a frame."""

    plan: Mapping[str, Any]
    frame: pd.DataFrame | None = None


@dataclass(frozen=True)
class _Opened:
    problem: Problem
    fitter: Fitter
    base: Fit


@contextmanager
def _opened(case: Case) -> Iterator[_Opened]:
    with checked(Plan.parse(case.plan, "the case"), Path(), case.frame) as study:
        # As a worker gets it.
        problem = pickle.loads(pickle.dumps(study.problem))
        with closing(plugins.adapter(study.backend).covstep_open(problem=problem)) as fitter:
            (base,) = fitter.fit([Request(())])
            yield _Opened(problem, fitter, base)


class AdapterContract:
    """Subclass as `Test...`, and give the attributes and the cases.

    The main case has no forced effects. `added_parameters` names at least two of its effects that
    can be in one model, the clearly strongest first, with the parameters that each adds.
    """

    base_parameters: int
    added_parameters: Mapping[str, int]
    predicts = False

    @classmethod
    def case(cls) -> Case:
        raise NotImplementedError

    @classmethod
    def changed_cases(cls) -> Mapping[str, Case]:
        """The case with other "records", "likelihood" and "random_effects", where it can have."""
        raise NotImplementedError

    @classmethod
    def failing_case(cls) -> tuple[Case, Sequence[str]]:
        """A valid case, and the effects of a model in it that cannot be fitted."""
        raise NotImplementedError

    @pytest.fixture(scope="class")
    @classmethod
    def opened(cls) -> Iterator[_Opened]:
        with _opened(cls.case()) as opened:
            yield opened

    @pytest.fixture(scope="class")
    @classmethod
    def singles(cls, opened: _Opened) -> list[Fit]:
        requests = [Request((name,), opened.base) for name in cls.added_parameters]
        return list(opened.fitter.fit(requests))

    def test_every_request_gets_a_usable_fit(self, opened: _Opened, singles: list[Fit]) -> None:
        assert [fit.fault for fit in (opened.base, *singles)] == [""] * (
            1 + len(self.added_parameters)
        )

    def test_the_basis_is_known_and_equal_across_models(
        self, opened: _Opened, singles: list[Fit]
    ) -> None:
        assert opened.base.basis.verified, f"part of the basis is missing: {opened.base.basis}"
        assert {fit.basis for fit in singles} == {opened.base.basis}

    def test_the_basis_changes_with_what_was_fitted(self, opened: _Opened) -> None:
        changed = self.changed_cases()
        assert "records" in changed, "every adapter can be given other records"
        for part, case in changed.items():
            with _opened(case) as other:
                assert not other.base.fault, other.base.fault
                mine, theirs = (getattr(o.base.basis, part) for o in (opened, other))
                assert mine != theirs, f"the basis misses a change of {part}"

    def test_parameter_counts_are_right(self, opened: _Opened, singles: list[Fit]) -> None:
        (whole,) = opened.fitter.fit([Request(self._in_order(opened), singles[0])])
        added = [0, *self.added_parameters.values(), sum(self.added_parameters.values())]
        counts = [fit.parameters for fit in (opened.base, *singles, whole)]
        assert counts == [self.base_parameters + count for count in added], counts

    def test_strata_are_there_if_promised(self, opened: _Opened, singles: list[Fit]) -> None:
        for name, fit in zip(self.added_parameters, singles):
            strata = fit.strata
            if isinstance(opened.fitter, Stratifier):
                strata = {**opened.fitter.strata((name,), fit), **strata}
            assert (name in strata) == opened.problem.knows_strata
            assert all(0 <= found.residual_df <= found.units for found in strata.values())

    def test_a_larger_model_never_fits_worse(self, opened: _Opened, singles: list[Fit]) -> None:
        for fit in singles:
            assert fit.deviance <= opened.base.deviance + 2 * fit.tolerance

    def test_a_fit_depends_on_its_request_alone(self, opened: _Opened, singles: list[Fit]) -> None:
        stored = load_fit(json.loads(json.dumps(dump_fit(opened.base), allow_nan=False)))
        for name, first in reversed(list(zip(self.added_parameters, singles))):
            (again,) = opened.fitter.fit([Request((name,), stored)])
            assert (again.loglik, again.estimates) == (first.loglik, first.estimates), name

    def test_a_failure_comes_back_as_a_failed_fit(self) -> None:
        case, effects = self.failing_case()
        with _opened(case) as other:
            parent = None if other.base.fault else other.base
            (fit,) = (
                other.fitter.fit([Request(tuple(effects), parent)]) if effects else [other.base]
            )
        assert fit.failure, "a failed fit must say why"

    def test_versions_are_those_of_the_problem(self, opened: _Opened) -> None:
        assert dict(opened.fitter.versions()) == dict(opened.problem.versions)

    def test_predictions_are_sound(self, opened: _Opened, singles: list[Fit]) -> None:
        fitter, names = opened.fitter, list(self.added_parameters)
        guesses = fitter.predict((), opened.base, names) if isinstance(fitter, Predictor) else {}
        assert bool(guesses) == self.predicts, "set `predicts` to say whether the fitter predicts"
        if not isinstance(fitter, Predictor) or not guesses:
            return
        assert {name: guess.df for name, guess in guesses.items()} == dict(self.added_parameters)
        assert max(guesses, key=lambda name: guesses[name].statistic) == names[0]
        for name, fit in zip(names, singles):
            real = opened.base.deviance - fit.deviance
            assert max(0, real / 2 - 2) <= guesses[name].statistic <= 2 * real + 2, name
            assert fitter.predict((), opened.base, [name]) == {name: guesses[name]}, name

    def test_optional_abilities_agree_with_the_fit(
        self, opened: _Opened, singles: list[Fit]
    ) -> None:
        fitter, units = opened.fitter, opened.problem.units
        effects, fit = (next(iter(self.added_parameters)),), singles[0]
        assert isinstance(units, str) or isinstance(fitter, Resampler), "`units` needs `resample`"
        if isinstance(fitter, Restarter):
            refit = fitter.fit_scattered(effects, fit, 1)
            assert refit.fault or (refit.basis, refit.parameters) == (fit.basis, fit.parameters)
            assert refit.loglik == fitter.fit_scattered(effects, fit, 1).loglik, "it must be seeded"
        if isinstance(fitter, Summariser):
            summary = fitter.summarise(effects, fit, True)
            assert not summary.failure, summary.failure
            assert set(summary.files) <= set(opened.problem.exports)
            assert {estimate.effect for estimate in summary.estimates} <= {None, *effects}
            assert {contrast.effect for contrast in summary.contrasts} <= set(effects)
            if summary.quadratic:
                assert set(summary.quadratic.columns) == {e.name for e in opened.problem.effects}
        if isinstance(fitter, Validator) and not isinstance(units, str):
            everyone = Sample.of(units, np.arange(units.max() + 1))
            same = everyone.fitter(fitter.learnt_from(everyone.rows))
            each = fitter.held_out(effects, fit, same, everyone.units)
            assert -2 * each.sum() == pytest.approx(fit.deviance, abs=2 * fit.tolerance + 1e-6)
        if isinstance(fitter, Simulator) and opened.problem.journalled:
            drops = fitter.null_drops((), opened.base, effects[0], 1, range(3))
            assert all(drop is not None and -0.1 < drop < 25 for drop in drops), drops
            assert fitter.null_drops((), opened.base, effects[0], 1, [2]) == drops[2:]
        if not isinstance(units, str):
            twice = Sample.of(units, np.arange(units.max() + 1).repeat(2))
            (doubled,) = twice.fitter(fitter).fit([Request(effects)])
            assert doubled.deviance == pytest.approx(2 * fit.deviance, abs=6 * fit.tolerance + 1e-6)

    def _in_order(self, opened: _Opened) -> tuple[str, ...]:
        names = dict.fromkeys(effect.name for effect in opened.problem.effects)
        return tuple(name for name in names if name in self.added_parameters)
