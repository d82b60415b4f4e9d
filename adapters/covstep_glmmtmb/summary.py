"""A fitted model in the user's own terms, and for the final one a plain glmmTMB fit."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from covstep.adapter import (
    Z95,
    Call,
    Chain,
    Column,
    Contrast,
    Estimate,
    Fit,
    Floats,
    Ints,
    Name,
    Node,
    Quadratic,
    Summary,
    parse,
)
from covstep_glmmtmb.families import LINKS
from covstep_glmmtmb.spec import Block, Matrix
from covstep_glmmtmb.tape import Tape
from covstep_shared.formula.fixed import WITH_PARTNER
from covstep_shared.formula.values import side_in_r
from covstep_shared.r.frames import r_columns


class Optimum:
    """One model at its maximum."""

    def __init__(
        self, tape: Tape, gram: Floats, effects: Sequence[str], columns: Ints, x: Floats
    ) -> None:
        self.tape, self.spec, self.gram = tape, tape.spec, gram
        self.effects, self.columns, self.x, self.par = effects, columns, x, tape.natural(x)
        found = tape.call("random_parts", x)
        self.covariances, self.modes = list[Floats](), list[Floats]()
        for block, own in zip(self.spec.blocks, found["blocks"]):
            self.modes.append(
                own["modes"][: len(self.spec.records.groups[block.group].levels or ())]
            )
            self.covariances.append(own["covariance"])

    def _fitted(self, matrix: Matrix, own: Ints) -> Floats:
        return np.asarray(matrix.w @ self.par[own])

    def residuals(self) -> pd.DataFrame:
        spec, tape, records = self.spec, self.tape, self.spec.records
        fixed, inverse = (
            spec.w[:, :-1] @ self.par[tape.mean] + spec.offset,
            LINKS[spec.model.link].inverse,
        )
        pairs = zip(spec.blocks, self.modes)
        mean = inverse(
            fixed + sum((b.w * m[records.groups[b.group].codes]).sum(axis=1) for b, m in pairs)
        )
        zero = expit(self._fitted(spec.inflation, tape.inflation)) * bool(len(tape.inflation))
        dispersion = np.exp(self._fitted(spec.dispersion, tape.dispersion))
        variance = spec.model.distribution.variance(mean, dispersion) / spec.trials
        observed, population = spec.y / spec.trials, (1 - zero) * inverse(fixed)
        residual = observed - (1 - zero) * mean
        standardised = residual / np.sqrt((1 - zero) * (variance + zero * mean**2))
        if spec.model.distribution.dispersion and not len(tape.dispersion):
            # The random effects then take up every record.
            standardised = (observed - population) / (observed - population).std()
        return pd.DataFrame(
            {
                "row": records.row_numbers,
                "subject": records.subjects.labels(),
                "observed": observed,
                "population": population,
                "individual": observed - residual,
                "residual": residual,
                "standardised": standardised,
            }
        )

    def _covariance(self, free: Ints) -> Floats | None:
        """Of the parameters. One that is at its edge has no curvature, and counts as known."""
        information = self.tape.hessian(self.x, free) / 2
        sizes, axes = np.linalg.eigh(information)
        if sizes[0] < -0.01:
            return None
        of_mean = (axes[: len(self.columns)] ** 2).sum(axis=0) > 0.5
        inverse = np.where((sizes > 0.005) | of_mean, 1 / np.maximum(sizes, 1e-12), 0)
        scale = self.tape.scale[free]
        return np.asarray(scale[:, None] * (axes * inverse @ axes.T) * scale)

    def _variances(self, block: Block, covariance: Floats, modes: Floats) -> Iterator[Estimate]:
        back = np.linalg.inv(block.a)
        natural, sds = back @ covariance @ back.T, (modes @ back.T).std(axis=0, ddof=1)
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
        spec, tape = self.spec, self.tape
        for title, matrix, own in (
            ("zero inflation", spec.inflation, tape.inflation),
            (f"log {spec.model.distribution.dispersion}", spec.dispersion, tape.dispersion),
        ):
            back, places = np.linalg.inv(matrix.a), np.flatnonzero(np.isin(free, own))
            errors = np.sqrt((back @ covariance[np.ix_(places, places)] @ back.T).diagonal())
            for name, value, se in zip(matrix.names, back @ self.par[own], errors):
                yield Estimate(f"{title}: {name}", value, "residual", se or None)
        for parts in zip(spec.blocks, self.covariances, self.modes):
            yield from self._variances(*parts)

    def summary(self, fit: Fit, final: bool) -> Summary:
        spec, columns, count = self.spec, self.columns, len(self.columns)
        free = np.append(columns, np.arange(len(self.tape.mean), self.tape.size))
        found = self._covariance(free)
        covariance = np.zeros((len(free),) * 2) if found is None else found
        back = np.linalg.inv(spec.turn(self.gram, columns))
        values, own = back @ self.par[columns], back @ covariance[:count, :count] @ back.T
        names = [spec.names[column] for column in columns]
        owners = {index: name for name in self.effects for index in spec.columns[name]}
        estimates = [
            Estimate(name, value, "fixed", se or None, effect=owners.get(index))
            for index, name, value, se in zip(
                columns, names, values.tolist(), np.sqrt(own.diagonal()).tolist()
            )
        ]
        for name in self.effects:
            if (size := spec.candidates[name].block.fixed) is not None:
                estimates.append(Estimate(name, size, estimated=False, effect=name))
        link = spec.model.link
        labels = {
            "ratio": "Odds ratio" if link == "logit" else spec.model.distribution.ratio,
            "difference": "the response" if link == "identity" else f"the {link} of the mean",
            "residuals": "Standardised residuals are Pearson's.",
            "standard errors": "Standard errors come from the observed information.",
            "contrasts": "They hold the random effects still. "
            + WITH_PARTNER * spec.interacts(self.effects),
        }
        summary = Summary(
            equations=(spec.equation(self.effects),),
            estimates=(*estimates, *self._others(free, covariance)),
            contrasts=tuple(self._contrasts(names, values, own)),
            random_effects=self._random_effects(),
            covariance=None if found is None else pd.DataFrame(own, names, names),
            flags=("the likelihood is flat in some direction, so there are no standard errors",)
            * (found is None),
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
        return replace(
            summary,
            residuals=self.residuals(),
            quadratic=self._quadratic(),
            files={"final_fit.rds": plain["rds"]},
            failure=""
            if abs(plain["loglik"] - (fit.loglik or 0)) <= 4 * fit.tolerance
            else mismatch,
        )

    def _contrasts(
        self, names: Sequence[str], values: Floats, covariance: Floats
    ) -> Iterator[Contrast]:
        is_ratio = self.spec.model.link in ("log", "logit")
        for effect in self.effects:
            for label, weight in self.spec.contrasts(effect, self.columns).items():
                margin = Z95 * math.sqrt(max(float(weight @ covariance @ weight), 0))
                ends = weight @ values + np.array([0, -margin, margin])
                value, *interval = (np.exp(ends.clip(-300, 300)) if is_ratio else ends).tolist()
                low, high = interval if margin else (None, None)
                slopes = {name: w for name, w in zip(names, weight.tolist()) if w}
                yield Contrast(
                    effect, label, value, low, high, "ratio" if is_ratio else "difference", slopes
                )

    def _quadratic(self) -> Quadratic:
        """With the variances held where they are."""
        tape, spec = self.tape, self.spec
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
        rows = [
            (block.group, level, term, value)
            for block, modes in zip(self.spec.blocks, self.modes)
            if block.structure != "ar1"
            for term, values in zip(block.names, np.linalg.solve(block.a, modes.T).tolist())
            for level, value in zip(self.spec.records.groups[block.group].levels or (), values)
        ]
        return pd.DataFrame(rows, columns=["group", "level", "term", "value"])

    def _for_plain_fit(self, equation: str) -> dict[str, Any]:
        spec, tape, model = self.spec, self.tape, self.spec.model
        data = {
            name: column if (numbers := column.numbers()) is None else Column(numbers)
            for name, column in spec.records.columns.items()
        }
        blocks = []
        for block, own, covariance in zip(spec.blocks, tape.thetas, self.covariances):
            theta, back = self.par[own], np.linalg.inv(block.a)
            theta[: block.sds] += np.log(np.abs(back.diagonal()))[: block.sds]
            levels = len(spec.records.groups[block.group].levels or ())
            found = {"structure": block.structure, "levels": levels, "theta": theta}
            blocks.append(found | {"covariance": back @ covariance @ back.T})
        sides = {"dispersion": model.dispersion, "inflation": model.inflation}
        return {
            "formula": _tree(parse(equation)),
            **{
                key: _tree(parse(side_in_r(side.terms, spec.records)))
                for key, side in sides.items()
            },
            "weights": _tree(model.weights.tree) if model.weights else None,
            "family": model.family,
            "link": model.link,
            "data": r_columns(data),
            "predictors": {
                "beta": spec.w[:, :-1] @ self.par[tape.mean],
                "betazi": self._fitted(spec.inflation, tape.inflation),
                "betadisp": self._fitted(spec.dispersion, tape.dispersion),
            },
            "blocks": blocks,
        }


def _tree(node: Node) -> dict[str, Any]:
    """R makes a call of it, and so parses nothing."""
    if isinstance(node, Name):
        return {"name": node.text}
    if isinstance(node, Chain):
        found = _tree(node.first)
        for symbol, other in node.rest:
            found = {"call": symbol, "arguments": [found, _tree(other)], "names": ["", ""]}
        return found
    if isinstance(node, Call):
        pairs = [*(("", argument) for argument in node.arguments), *node.named]
        arguments = [_tree(argument) for _, argument in pairs]
        return {"call": node.function, "arguments": arguments, "names": [key for key, _ in pairs]}
    return {"value": node.value}
