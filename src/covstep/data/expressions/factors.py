"""R's functions that make factors."""

import numpy as np

from covstep.data.expressions.vectors import (
    FALSE,
    TRUE,
    Invalid,
    Vector,
    as_text,
    count,
    flag,
    no_level,
    number,
    one_column,
    refuse_near_miss,
    training_values,
)


def factor(x: Vector, levels: Vector | None = None, labels: Vector | None = None) -> Vector:
    text = as_text(x)
    if levels is None:
        order = [text.levels[int(code)] for code in np.unique(text.values[text.values >= 0])]
    else:
        refuse_near_miss(x, levels)
        if len(set(order := levels.labels())) < len(order):
            raise Invalid("a level is given twice")
    result = Vector("factor", text.codes_in(order), tuple(order))
    return result if labels is None else _relabelled(result, labels)


def _relabelled(x: Vector, labels: Vector) -> Vector:
    """The factor with new labels. Levels that are given one label merge."""
    if len(labels) != len(x.levels):
        raise Invalid(f"it has {len(x.levels)} levels, but {len(labels)} labels")
    renamed = Vector("factor", x.values, tuple(labels.labels()))
    levels = tuple(dict.fromkeys(renamed.levels))
    return Vector("factor", renamed.codes_in(levels), levels)


def relevel(x: Vector, ref: Vector) -> Vector:
    if x.kind != "factor" or len(ref) != 1:
        raise Invalid('relevel() takes a factor and one level: relevel(factor(x), ref = "b")')
    if ref.is_labelled:
        (first,) = ref.labels()
    else:
        first = x.levels[
            count(ref, "a `ref` without quotes is a position, and", 1, len(x.levels)) - 1
        ]
    if first not in x.levels:
        raise no_level(first, x.levels)
    levels = tuple(dict.fromkeys([first, *x.levels]))
    return Vector("factor", x.codes_in(levels), levels)


def cut(
    x: Vector,
    breaks: Vector,
    labels: Vector | None = None,
    include_lowest: Vector = FALSE,
    right: Vector = TRUE,
) -> Vector:
    """R's cut(), with its labels such as (0,10]."""
    values = one_column(x)
    closed_right = flag(right, "right")
    low = np.nanmin(training_values(values))
    high = np.nanmax(training_values(values))
    if len(breaks) == 1:
        edges = np.linspace(low, high, count(breaks, "the number of intervals", 2) + 1)
        edges[[0, -1]] += np.array([-1, 1]) * (high - low) / 1000
    else:
        edges = np.sort(one_column(breaks))
    if not (np.diff(edges) > 0).all():
        raise Invalid("its breaks are not all different")
    # Breaks that come from the training records need not span the others.
    values = np.where((values < edges[0]) | (values > edges[-1]), values.clip(low, high), values)
    last = len(edges) - 2
    codes = np.searchsorted(edges, values, "left" if closed_right else "right").astype(float) - 1
    for digits in range(3, 13):
        ends = [f"{edge + 0:.{digits}g}".replace("inf", "Inf") for edge in edges]
        if len(set(ends)) == len(ends):
            break
    opens = ["(" if closed_right else "["] * (last + 1)
    closes = ["]" if closed_right else ")"] * (last + 1)
    if flag(include_lowest, "include.lowest"):
        opens[0] = "["
        closes[-1] = "]"
        codes[values == edges[0]] = 0
        codes[values == edges[-1]] = last
    codes[(codes < 0) | (codes > last)] = np.nan
    if labels is not None and labels.kind == "logical" and not flag(labels, "labels"):
        return number(codes + 1)
    names = (f"{a}{low},{high}{b}" for a, low, high, b in zip(opens, ends, ends[1:], closes))
    result = Vector("factor", codes, tuple(names))
    return result if labels is None else _relabelled(result, labels)


def interaction(*parts: Vector) -> Vector:
    """R's interaction(drop = TRUE): the combinations that occur, the first changing fastest."""
    factors = list(map(factor, reversed(parts)))
    if len({len(part) for part in parts}) > 1:
        raise Invalid("it combines vectors of different lengths")
    cells = np.column_stack([part.values for part in factors])
    known = ~np.isnan(cells).any(axis=1)
    codes = np.full(len(cells), np.nan)
    distinct, codes[known] = np.unique(cells[known].astype(np.intp), axis=0, return_inverse=True)
    names = (".".join(f.levels[i] for f, i in zip(factors[::-1], row[::-1])) for row in distinct)
    return Vector("factor", codes, tuple(names))
