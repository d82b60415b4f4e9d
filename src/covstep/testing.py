"""A pytest suite that holds any adapter to the contract. See docs/writing-an-adapter.md."""

import json
import pickle
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pytest

from covstep.adapter import (
    Confirmer,
    Examiner,
    Fitter,
    Ints,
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
from covstep.adapter.fitter import ABILITIES, Ability, abilities_of
from covstep.plan import Plan
from covstep.rules.fit import Fit
from covstep.running.codecs import dump_fit, load_fit
from covstep.running.preparing import prepare_search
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

    def able(self, ability: Ability) -> Any:
        """The fitter, for a test of one ability. The test is skipped if the backend lacks it."""
        declared = self.problem.abilities
        if ability not in (abilities_of(self.fitter) if declared is None else declared):
            pytest.skip(f"it is no {ability.__name__}")
        assert isinstance(self.fitter, ability), f"a method of {ability.__name__} is missing"
        return self.fitter

    def units(self) -> Ints:
        if isinstance(units := self.problem.units, str):
            pytest.skip(units)
        return units


@contextmanager
def _opened(case: Case) -> Iterator[_Opened]:
    with prepare_search(Plan.parse(case.plan, "the case"), Path(), case.frame) as prepared:
        # As a worker gets it.
        problem = pickle.loads(pickle.dumps(prepared.problem))
        with closing(plugins.adapter(prepared.backend).covstep_open(problem=problem)) as fitter:
            (base,) = fitter.fit([Request(())])
            yield _Opened(problem, fitter, base)


class AdapterContract:
    """Subclass as `Test...`, and give the attributes and the cases.

    The main case has no forced effects. `added_parameters` names at least two of its effects that
    can be in one model, the clearly strongest first, with the parameters that each adds.
    """

    base_parameters: int
    added_parameters: Mapping[str, int]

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

    def test_no_ability_is_lost_to_a_slip(self, opened: _Opened) -> None:
        methods = {name for ability in ABILITIES for name in dir(ability) if name[0] != "_"}
        others = [name for name in dir(opened.fitter) if name not in methods]
        for name in sorted(methods.difference(dir(opened.fitter))):
            alike = get_close_matches(name, [n for n in others if len(n) == len(name)], cutoff=0.85)
            assert not alike, f"{alike[0]} is never called. Did you mean {name}?"
        has_units = not isinstance(opened.problem.units, str)
        assert isinstance(opened.fitter, Resampler) or not has_units, "`units` needs `resample`"

    def test_predictions_are_sound(self, opened: _Opened, singles: list[Fit]) -> None:
        fitter: Predictor = opened.able(Predictor)
        names = list(self.added_parameters)
        guesses = fitter.predict((), opened.base, names)
        assert {name: guess.df for name, guess in guesses.items()} == dict(self.added_parameters)
        assert max(guesses, key=lambda name: guesses[name].statistic) == names[0]
        for name, fit in zip(names, singles):
            real = opened.base.deviance - fit.deviance
            assert max(0, real / 2 - 2) <= guesses[name].statistic <= 2 * real + 2, name
            assert fitter.predict((), opened.base, [name]) == {name: guesses[name]}, name

    def test_a_scattered_start_is_seeded(self, opened: _Opened, singles: list[Fit]) -> None:
        fitter: Restarter = opened.able(Restarter)
        fit = singles[0]
        refit = fitter.fit_scattered(self._first(), fit, 1)
        assert refit.fault or (refit.basis, refit.parameters) == (fit.basis, fit.parameters)
        assert refit.loglik == fitter.fit_scattered(self._first(), fit, 1).loglik

    def test_a_summary_is_of_its_own_model(self, opened: _Opened, singles: list[Fit]) -> None:
        fitter: Summariser = opened.able(Summariser)
        summary = fitter.summarise(self._first(), singles[0], True)
        assert not summary.failure, summary.failure
        assert set(summary.files) <= set(opened.problem.exports)
        assert {estimate.effect for estimate in summary.estimates} <= {None, *self._first()}
        assert {contrast.effect for contrast in summary.contrasts} <= set(self._first())
        if summary.quadratic:
            assert set(summary.quadratic.columns) == {e.name for e in opened.problem.effects}

    def test_a_second_engine_bears_the_fits_out(self, opened: _Opened, singles: list[Fit]) -> None:
        fitter: Confirmer = opened.able(Confirmer)
        found = fitter.confirm([((), opened.base), (self._first(), singles[0])])
        assert [(bool(one.engine), one.failure) for one in found] == [(True, "")] * 2

    def test_faults_of_the_variances_are_sentences(self, opened: _Opened) -> None:
        fitter: Examiner = opened.able(Examiner)
        faults = fitter.examine((), opened.base)
        assert not isinstance(faults, str), "give a list, even of one sentence"
        assert all(isinstance(fault, str) and fault for fault in faults)
        assert list(fitter.examine((), opened.base)) == list(faults)

    def test_null_drops_are_small_and_seeded(self, opened: _Opened) -> None:
        fitter: Simulator = opened.able(Simulator)
        if not opened.problem.journalled:
            pytest.skip("it looks its drops up")
        (added,) = self._first()
        drops = fitter.null_drops((), opened.base, added, 1, range(3))
        assert all(drop is not None and -0.1 < drop < 25 for drop in drops), drops
        assert fitter.null_drops((), opened.base, added, 1, [2]) == drops[2:]

    def test_each_unit_twice_doubles_the_deviance(
        self, opened: _Opened, singles: list[Fit]
    ) -> None:
        fitter: Fitter = opened.able(Resampler)
        units = opened.units()
        fit = singles[0]
        twice = Sample.of(units, np.arange(units.max() + 1).repeat(2))
        (doubled,) = twice.fitter(fitter).fit([Request(self._first())])
        assert doubled.deviance == pytest.approx(2 * fit.deviance, abs=6 * fit.tolerance + 1e-6)

    def test_held_out_likelihoods_add_up_to_the_fit(
        self, opened: _Opened, singles: list[Fit]
    ) -> None:
        fitter: Validator = opened.able(Validator)
        units = opened.units()
        fit = singles[0]
        everyone = Sample.of(units, np.arange(units.max() + 1))
        same = everyone.fitter(fitter.learnt_from(everyone.rows))
        each = fitter.held_out(self._first(), fit, same, everyone.units)
        assert -2 * each.sum() == pytest.approx(fit.deviance, abs=2 * fit.tolerance + 1e-6)

    def _first(self) -> tuple[str]:
        """The model of the strongest effect alone."""
        return (next(iter(self.added_parameters)),)

    def _in_order(self, opened: _Opened) -> tuple[str, ...]:
        names = dict.fromkeys(effect.name for effect in opened.problem.effects)
        return tuple(name for name in names if name in self.added_parameters)
