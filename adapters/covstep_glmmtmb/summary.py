"""A fitted model in the user's own terms, and for the final one a plain glmmTMB fit."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from covstep.adapter import Contrast, Estimate, Fit, Floats, Ints, Quadratic, Stratum, Summary
from covstep.adapter.toolkit import parse
from covstep_glmmtmb.families import LINKS
from covstep_glmmtmb.spec import Block
from covstep_glmmtmb.strata import Strata, VarianceShares, Working
from covstep_glmmtmb.tape import Tape
from covstep_shared.formula import summary as shared
from covstep_shared.formula.contrasts import Contrasts
from covstep_shared.formula.matrices import Matrix
from covstep_shared.formula.refit import as_call
from covstep_shared.formula.values import side_in_r
from covstep_shared.r.frames import r_columns

_FLAT = "the likelihood is flat in some direction, so there are no standard errors"


class Optimum:
    """One model at its maximum."""

    def __init__(
        self, tape: Tape, gram: Floats, effects: Sequence[str], columns: Ints, x: Floats
    ) -> None:
        self.tape = tape
        self.spec = tape.spec
        self.gram = gram
        self.effects = effects
        self.columns = columns
        self.x = x
        self.par = tape.natural(x)
        """glmmTMB's parameters."""
        found = tape.call("random_parts", x)
        self.covariances = list[Floats]()
        self.modes = list[Floats]()
        """By random term, its predicted effects by (level, effect)."""
        for block, own in zip(self.spec.blocks, found["blocks"]):
            self.modes.append(
                own["modes"][: len(self.spec.records.groups[block.group].levels or ())]
            )
            self.covariances.append(own["covariance"])

    def _fitted(self, matrix: Matrix, own: Ints) -> Floats:
        """The linear predictor of the dispersion or of the zero inflation."""
        return np.asarray(matrix.w @ self.par[own])

    def _predictors(self) -> tuple[Floats, Floats]:
        """The linear predictor without the random effects, and with them."""
        spec = self.spec
        groups = self.spec.records.groups
        fixed = spec.w[:, :-1] @ self.par[self.tape.mean] + spec.offset
        pairs = zip(spec.blocks, self.modes)
        return fixed, fixed + sum(
            np.vecdot(b.w, modes[groups[b.group].codes]) for b, modes in pairs
        )

    def _variance(self, mean: Floats) -> Floats:
        """The family's variance of each record at this mean."""
        dispersion = np.exp(self._fitted(self.spec.dispersion, self.tape.dispersion))
        return np.asarray(
            self.spec.model.distribution.variance(mean, dispersion) / self.spec.trials
        )

    def working(self) -> Working:
        """The linear mixed model that approximates this fit, with the weights of IRLS."""
        spec = self.spec
        _, eta = self._predictors()
        inverse = LINKS[spec.model.link].inverse
        step = 1e-5 * (np.abs(eta) + 1e-3 * self.tape.unit)
        slope = (inverse(eta + step) - inverse(eta - step)) / (2 * step)
        variance = self._variance(inverse(eta))
        if spec.model.distribution.dispersion and not len(self.tape.dispersion):
            variance = variance * 1e-4 * self.tape.unit**2
        weights = spec.frequencies * slope**2 / np.maximum(variance, 1e-300)
        return weights + 1e-9 * weights.mean(), self.covariances

    def residuals(self) -> pd.DataFrame:
        spec = self.spec
        tape = self.tape
        records = self.spec.records
        inverse = LINKS[spec.model.link].inverse
        fixed, eta = self._predictors()
        mean = inverse(eta)
        zero = expit(self._fitted(spec.inflation, tape.inflation)) * bool(len(tape.inflation))
        variance = self._variance(mean)
        observed = spec.y / spec.trials
        population = (1 - zero) * inverse(fixed)
        residual = observed - (1 - zero) * mean
        standardised = residual / np.sqrt((1 - zero) * (variance + zero * mean**2))
        if spec.model.distribution.dispersion and not len(tape.dispersion):
            # The random effects then take up every record.
            standardised = (observed - population) / (observed - population).std()
        return shared.residuals(records, observed, population, residual, standardised)

    def _covariance(self, free: Ints) -> Floats | None:
        """The covariance of the `free` parameters, or None if this is no maximum.

        A variance at zero has no curvature, and counts as known.
        """
        information = self.tape.hessian(self.x, free) / 2
        eigenvalues, eigenvectors = np.linalg.eigh(information)
        if eigenvalues[0] < -0.01:
            return None
        of_mean = (eigenvectors[: len(self.columns)] ** 2).sum(axis=0) > 0.5
        inverse = np.where((eigenvalues > 0.005) | of_mean, 1 / np.maximum(eigenvalues, 1e-12), 0)
        scale = self.tape.scale[free]
        return np.asarray(scale[:, None] * (eigenvectors * inverse @ eigenvectors.T) * scale)

    def _variances(self, block: Block, covariance: Floats, modes: Floats) -> Iterator[Estimate]:
        """One random term's variances and correlations, on the user's own columns."""
        to_raw = np.linalg.inv(block.a)
        natural = to_raw @ covariance @ to_raw.T
        sds = (modes @ to_raw.T).std(axis=0, ddof=1)
        names = ["ar1"] if block.structure == "ar1" else block.names
        for i, name in enumerate(names):
            shrinkage = 1 - sds[i] / math.sqrt(natural[i, i])
            yield Estimate(
                f"var({name} | {block.group})", natural[i, i], "variance", shrinkage=shrinkage
            )
        correlations = natural / np.sqrt(np.outer(natural.diagonal(), natural.diagonal()))
        for j, i in combinations(range(len(natural) * (block.structure != "diag")), 2):
            pair = f"{names[j]}, {names[i]}" if block.structure == "us" else block.structure
            yield Estimate(f"cor({pair} | {block.group})", correlations[i, j], "correlation")
            if block.structure != "us":
                break

    def _others(self, free: Ints, covariance: Floats) -> Iterator[Estimate]:
        """The estimates other than the mean's: zero inflation, dispersion and random terms."""
        spec = self.spec
        tape = self.tape
        for title, matrix, own in (
            ("zero inflation", spec.inflation, tape.inflation),
            (f"log {spec.model.distribution.dispersion}", spec.dispersion, tape.dispersion),
        ):
            to_raw = np.linalg.inv(matrix.a)
            places = np.flatnonzero(np.isin(free, own))
            errors = np.sqrt((to_raw @ covariance[np.ix_(places, places)] @ to_raw.T).diagonal())
            for name, value, se in zip(matrix.names, to_raw @ self.par[own], errors):
                yield Estimate(f"{title}: {name}", value, "residual", se or None)
        for parts in zip(spec.blocks, self.covariances, self.modes):
            yield from self._variances(*parts)

    def summary(self, fit: Fit, strata: Strata, final: bool) -> Summary:
        spec = self.spec
        columns = self.columns
        count = len(self.columns)
        free = np.append(columns, np.arange(len(self.tape.mean), self.tape.size))
        estimated = self._covariance(free)
        covariance = np.zeros((len(free),) * 2) if estimated is None else estimated
        to_raw = np.linalg.inv(spec.raw_to_orthonormal(self.gram, columns))
        values = to_raw @ self.par[columns]
        of_coefficients = to_raw @ covariance[:count, :count] @ to_raw.T
        names = [spec.names[column] for column in columns]
        shares = VarianceShares(strata, columns, self.working())

        def stratum(weights: Floats) -> Stratum:
            return shares.stratum(weights[None] @ to_raw)

        errors = np.sqrt(of_coefficients.diagonal())
        of_each = map(stratum, np.eye(count))
        estimates = list(shared.coefficients(spec, self.effects, columns, values, errors, of_each))
        link = spec.model.link
        contrasts = Contrasts(spec, columns)
        labels = {
            "ratio": "Odds ratio" if link == "logit" else spec.model.distribution.ratio,
            "difference": "the response" if link == "identity" else f"the {link} of the mean",
            "residuals": "Standardised residuals are Pearson's.",
            "standard errors": "Standard errors come from the observed information. "
            "Intervals and p-values use t on the tests' df, and allow for the bias of ML.",
            "contrasts": "They hold the random effects still.",
            **contrasts.labels(),
        }
        summary = Summary(
            equations=(spec.equation(self.effects),),
            estimates=(*estimates, *self._others(free, covariance)),
            contrasts=tuple(self._contrasts(contrasts, names, values, of_coefficients, stratum)),
            random_effects=self._random_effects(),
            covariance=None if estimated is None else pd.DataFrame(of_coefficients, names, names),
            flags=(_FLAT,) if estimated is None else (),
            labels=labels,
        )
        if not final:
            return summary
        plain = spec.session.call(
            "plain_fit", **self._for_plain_fit(summary.equations[0]), loglik=fit.loglik
        )
        mismatch = (
            f"plain glmmTMB gives it log likelihood {plain['loglik']:.3f}, not {fit.loglik:.3f}"
        )
        agrees = abs(plain["loglik"] - (fit.loglik or 0)) <= 4 * fit.tolerance
        return replace(
            summary,
            residuals=self.residuals(),
            quadratic=self._quadratic(),
            files={"final_fit.rds": plain["rds"]},
            failure="" if agrees else mismatch,
        )

    def _contrasts(
        self,
        contrasts: Contrasts,
        names: Sequence[str],
        values: Floats,
        covariance: Floats,
        stratum: Callable[[Floats], Stratum],
    ) -> Iterator[Contrast]:
        is_ratio = self.spec.model.link in ("log", "logit")
        for row in contrasts.of(self.effects):
            *_, weights = row
            se = math.sqrt(max(float(weights @ covariance @ weights), 0))
            yield shared.contrast(row, names, values, se, stratum(weights), is_ratio)

    def _quadratic(self) -> Quadratic:
        """The log likelihood as a quadratic in every candidate's columns, at fixed variances."""
        tape = self.tape
        spec = self.spec
        information = tape.hessian(self.x, tape.mean) / 2
        # Differences leave an aliased direction with a little curvature of either sign.
        sizes, axes = np.linalg.eigh(self.gram[:-1, :-1])
        spanned = axes[:, sizes > 1e-10] @ axes[:, sizes > 1e-10].T
        information = spanned @ information @ spanned
        score = (
            information @ self.x[tape.mean]
            - spanned @ tape.value(self.x, True).gradient[tape.mean] / 2
        )
        weights = spec.weights(self.gram, self.columns, len(tape.mean))
        return Quadratic.profiled(
            information / tape.unit**2, score / tape.unit, spec.columns, weights
        )

    def _random_effects(self) -> pd.DataFrame:
        blocks = (
            (block.group, block.names, np.asarray(np.linalg.solve(block.a, modes.T), dtype=float))
            for block, modes in zip(self.spec.blocks, self.modes)
            if block.structure != "ar1"
        )
        return shared.random_effects(self.spec.records, blocks)

    def _for_plain_fit(self, equation: str) -> dict[str, Any]:
        """The arguments of `plain_fit` in R/fits.R."""
        spec = self.spec
        tape = self.tape
        model = self.spec.model
        blocks = []
        for block, own, covariance in zip(spec.blocks, tape.thetas, self.covariances):
            theta = self.par[own]
            to_raw = np.linalg.inv(block.a)
            theta[: block.sds] += np.log(np.abs(to_raw.diagonal()))[: block.sds]
            levels = len(spec.records.groups[block.group].levels or ())
            found = {"structure": block.structure, "levels": levels, "theta": theta}
            blocks.append(found | {"covariance": to_raw @ covariance @ to_raw.T})
        sides = {"dispersion": model.dispersion, "inflation": model.inflation}
        return {
            "formula": as_call(parse(equation)),
            **{
                key: as_call(parse(side_in_r(side.terms, spec.records)))
                for key, side in sides.items()
            },
            "weights": as_call(model.weights.tree) if model.weights else None,
            "family": model.family,
            "link": model.link,
            "data": r_columns(spec.data),
            "predictors": {
                "beta": spec.w[:, :-1] @ self.par[tape.mean],
                "betazi": self._fitted(spec.inflation, tape.inflation),
                "betadisp": self._fitted(spec.dispersion, tape.dispersion),
            },
            "blocks": blocks,
        }
