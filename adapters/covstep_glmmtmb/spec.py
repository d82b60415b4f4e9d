"""All that a fitter needs. Every matrix is built here, so that R is given numbers alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from covstep.adapter import Column, Floats, InputError, Ints, Records, listing
from covstep.adapter.toolkit import Expression
from covstep_glmmtmb.families import FAMILIES, LINKS, Family
from covstep_shared.formula.candidates import Candidate
from covstep_shared.formula.fixed import Fixed
from covstep_shared.formula.matrices import Matrix, matrix_of, random_matrices
from covstep_shared.formula.model import Formula, RandomBlock
from covstep_shared.formula.terms import Term, term_text
from covstep_shared.formula.values import Values, one_column
from covstep_shared.r.session import Session

MAX_PER_LEVEL = {"us": 20, "diag": 100, "cs": 100, "ar1": 1000}


@dataclass(frozen=True)
class Side:
    """The formula of the dispersion or of the zero inflation."""

    text: str
    """In R's spelling, for the user's own columns."""
    terms: tuple[Term, ...]


@dataclass(frozen=True)
class Model:
    """The base model, before any records."""

    formula: Formula
    family: str
    link: str
    weights: Expression | None
    dispersion: Side
    inflation: Side

    @property
    def distribution(self) -> Family:
        return FAMILIES[self.family]

    def others(self) -> list[Expression]:
        """The variables that the model reads outside its formula."""
        terms = (*self.dispersion.terms, *self.inflation.terms)
        return [*filter(None, [self.weights]), *(variable for term in terms for variable in term)]


@dataclass(frozen=True)
class Block(Matrix):
    """One random term."""

    structure: str
    group: str

    @property
    def sds(self) -> int:
        """How many log sds its parameters begin with. Those of its correlations follow."""
        return 1 if self.structure == "ar1" else len(self.names)

    @property
    def label(self) -> str:
        return f"{self.structure}({' + '.join(self.names)} | {self.group})"


@dataclass(frozen=True)
class Spec(Fixed):
    """A model and its candidates on one set of records."""

    model: Model
    y: Floats
    trials: Floats
    """For the binomial, of which `y` are the successes. Else 1."""
    frequencies: Floats
    """By record, how many times it counts: glmmTMB's weights."""
    blocks: tuple[Block, ...]
    dispersion: Matrix
    inflation: Matrix
    session: Session
    timeout: float
    data: Mapping[str, Column] = field(default_factory=dict)
    """For the plain fit that is handed back."""
    given: Floats | None = None
    """The parameters of the fit that the user gave, to start from."""

    def take(self, rows: Ints, units: Ints) -> "Spec":
        return replace(
            self.at(rows, units),
            y=self.y[rows],
            trials=self.trials[rows],
            frequencies=self.frequencies[rows],
            blocks=tuple(replace(block, w=block.w[rows]) for block in self.blocks),
            dispersion=replace(self.dispersion, w=self.dispersion.w[rows]),
            inflation=replace(self.inflation, w=self.inflation.w[rows]),
        )

    def for_r(self) -> dict[str, Any]:
        """The arrays that `record_tape` in R/tape.R takes."""
        blocks = [
            {"structure": b.structure, "z": b.w, "codes": self.records.groups[b.group].values}
            for b in self.blocks
        ]
        return {
            **{name: getattr(self, name) for name in ("y", "trials", "frequencies", "offset")},
            **{"family": self.model.family, "link": self.model.link, "blocks": blocks},
            **{"x": self.w[:, :-1], "zi": self.inflation.w, "disp": self.dispersion.w},
        }


def build(
    model: Model, candidates: Sequence[Candidate], records: Records, values: Values, **more: Any
) -> Spec:
    """The model and its candidates on these records. `more` are further fields of `Spec`."""
    y, trials, frequencies = _outcome(model, records, values)
    # Drawn towards the mean, so that every link is finite. It serves only to start from.
    mean = y.sum() / trials.sum()
    link = LINKS[model.link]
    with np.errstate(all="ignore"):
        linked = link.forward(
            y if model.link == "identity" else (np.maximum(y / trials, 0) + mean) / 2
        )
    if not np.isfinite(linked).all() or not np.ptp(y / trials):
        raise InputError(f"{model.formula.response.text} does not vary, or does not suit the link.")
    matrices = random_matrices(model.formula, records, values)
    blocks = tuple(_block(*pair, values) for pair in zip(model.formula.random, matrices))
    return Spec.of(
        model.formula,
        candidates,
        records,
        values,
        linked,
        model=model,
        y=y,
        trials=trials,
        frequencies=frequencies,
        blocks=blocks,
        dispersion=matrix_of(model.dispersion.terms, values, len(records))[0],
        inflation=matrix_of(model.inflation.terms, values, len(records))[0],
        **more,
    )


def _outcome(model: Model, records: Records, values: Values) -> tuple[Floats, Floats, Floats]:
    """By record: the response, the binomial's trials and the frequencies, all checked."""
    formula = model.formula
    family = model.distribution
    ones = np.ones(len(records))
    response = values[formula.response]
    is_binomial = model.family == "binomial"
    if is_binomial and isinstance(response, Column) and len(response.levels or ()) == 2:
        y = response.values
    else:
        y = one_column(formula.response, records, "the response")
    weights = one_column(model.weights, records, "`weights`") if model.weights else ones
    if len(rows := records.row_numbers[weights <= 0]):
        raise InputError(f"`weights` are not above 0 in rows {listing(rows)}. Use `ignore`.")
    trials = ones
    if formula.failures and not is_binomial:
        raise InputError('cbind(successes, failures) needs family = "binomial".')
    if formula.failures:
        trials = y + one_column(formula.failures, records, "the failures")
    elif is_binomial:
        y = y * weights
        trials = weights
        weights = ones
    allowed = family.allows(y) | ((y == 0) & bool(model.inflation.terms))
    if is_binomial:
        allowed &= family.allows(trials - y) & (trials > 0)
    if len(rows := records.row_numbers[~allowed]):
        raise InputError(
            f"For the family {model.family}, {formula.response.text} must be {family.needs}. It is "
            f"not in rows {listing(rows)}."
        )
    return y, trials, weights


def _block(block: RandomBlock, matrix: Matrix, values: Values) -> Block:
    """A random term, on the columns that its covariance structure allows."""
    group = block.group_name
    text = f"{block.structure}({' + '.join(map(term_text, block.terms))} | {group})"
    if len(matrix.names) > (most := MAX_PER_LEVEL[block.structure]):
        raise InputError(f"{text} has {len(matrix.names)} random effects; the limit is {most}.")
    if block.structure == "us":
        return Block(matrix.w, matrix.a, matrix.names, "us", group)
    # Any other structure is tied to the user's own columns, which may only be scaled.
    raw = matrix.w @ matrix.a
    if block.structure == "ar1":
        (first, *others) = block.terms
        if others or len(first) != 1 or not isinstance(values[first[0]], Column):
            raise InputError(
                f"{text} needs one factor and no intercept: ar1(0 + factor(visit) | {group})."
            )
        return Block(raw.round(10), np.eye(len(matrix.names)), matrix.names, "ar1", group)
    size = np.sqrt((raw**2).mean(axis=0))
    return Block(raw / size, np.diag(size), matrix.names, block.structure, group)
