"""Generated expressions have the values that R gives them."""

import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from covstep.adapter import InputError, Table, read_covariate
from covstep.adapter.toolkit import Expression, deparse, parse
from support import rscript

pytestmark = pytest.mark.r
RNG = np.random.default_rng(0)
DATA = pd.DataFrame(
    {
        "x": RNG.normal(size=40).round(2),
        "w": RNG.uniform(2, 5, 40).round(3),
        "k": RNG.integers(1, 6, 40),
        "gap": np.where(RNG.random(40) < 0.2, np.nan, RNG.integers(-2, 3, 40)),
        "arm": RNG.choice(["p", "q", "r"], 40),
        "ok": RNG.choice(["TRUE", "FALSE"], 40),
    }
)
# Parts are joined without brackets, so that precedence decides what each text means.
SHAPES = [
    *(f"# {operator} #" for operator in "+ - * / + - * & | > <= == != %in%".split()),
    *("-#", "!#", "(#)", "(#)", "(#)^2", "2^-k * #", "-w^#", "k %% 3 * #", "# - k %/% 2"),
    *("abs(#)", "log(#)", "sqrt(#)", "sign(#)", "pmin(#, #, #)", "pmax(#, #, na.rm = TRUE)"),
    *("ifelse(#, #, #)", "is.na(#)", "as.numeric(#)", "xor(#, #)", "log(w, base = k + 1) * #"),
    *("# - median(w)", "# * max(gap, na.rm = TRUE)", "# + mean(gap)", "k %in% 2:4 + #"),
]
LEAVES = "x w k gap ok x w k 2 0.5 1e-1 3L TRUE NA".split()
LEAVES += ['(arm == "q")', "(k == '2')", "(arm %in% c('p', 'r'))", "round(w, 2)", "round(x, 1)"]
FIXED = """
poly(x, 3); poly(x, degree = 2, raw = T); ns(x); ns(x, 3); ns(k, 4); ns(pmax(x, 0), 4)
ns(x, knots = c(-1, 0.5)); ns(x, 4, intercept = TRUE); ns(x, 3, Boundary.knots = c(-1, 1))
bs(x); bs(x, 5); bs(x, df = 4, degree = 1); bs(w, knots = 3, intercept = TRUE); splines::ns(w, 2)
bs(x, 5, Boundary.knots = c(-1, 1)); mgcv::cSplineDes(k, 0:6); scale(x); scale(gap, FALSE)
scale(w, center = 3, scale = 2); scale(x, scale = FALSE); cut(w, 3); cut(k, c(1, 2, 5))
cut(k, c(1, 2, 5), include.lowest = TRUE); cut(k, c(1, 3, 5), right = FALSE, include.lowest = TRUE)
cut(x, c(-Inf, 0, Inf), c("low", "high")); cut(w, seq(2, 5, by = 0.5), labels = FALSE)
cut(x, quantile(x, c(0, 1/3, 2/3, 1)), include.lowest = TRUE); factor(k, c(2, 1, 3)); factor(x > 0)
as.numeric(relevel(factor(arm), ref = "q")); as.numeric(relevel(factor(k), 3)); factor(k * 1e5)
factor(k, 1:5, c("a", "a", "b", "b", "c")); as.numeric(as.factor(k * 2)); as.integer(x * 3)
as.numeric(as.character(factor(k * 2))); ifelse(x > 0, "up", k); ifelse(gap > 0, arm, "none")
interaction(arm, k > 2); ave(x, arm); ave(x, arm, ok); rank(k); k * 1e5 == "2e+05"; ok == "TRUE"
(x - mean(x)) / sd(x); x / var(w); qlogis(w / 6); pnorm(x); round(w * 100, -1); k - 2:2; -2^2 * x
2^k^0.5; x %% -0.3; as.logical(gap); gap %in% c(1, NA); arm != 1; ceiling(x) + trunc(x); pi * x
"""


def generate(rng, depth):
    if depth == 0 or rng.random() < 0.15:
        return rng.choice(LEAVES)
    first, *rest = rng.choice(SHAPES).split("#")
    return first + "".join(generate(rng, depth - 1) + part for part in rest)


def test_3000_generated_expressions_and_every_function_agree_with_r(tmp_path):
    rng, table = random.Random(1), Table.from_frame(DATA)
    fixed = [text.strip() for line in FIXED.strip().splitlines() for text in line.split(";")]
    columns = {name: read_covariate(table, name, False, ()) for name in DATA}
    ours = {}
    for text in [*fixed, *(generate(rng, rng.randint(1, 4)) for _ in range(3000))]:
        try:
            expression = Expression.bind(parse(text), table)
            # What is written back must mean the same in R too.
            ours[text] = ours[deparse(expression.tree)] = expression.evaluate(columns)
        except InputError:
            assert text not in fixed
    assert len(ours) > 2500
    DATA.to_csv(tmp_path / "data.csv", index=False, na_rep="NA")
    (tmp_path / "expressions.txt").write_text("\n".join(ours) + "\n")
    rscript(Path(__file__).with_name("values.R"), tmp_path)

    lines = (tmp_path / "values.txt").read_text().splitlines()
    for (text, value), line in zip(ours.items(), lines, strict=True):
        kind, *cells = line.split("\t")
        if value.is_labelled:
            labels = ["NA" if np.isnan(code) else value.levels[int(code)] for code in value.values]
            assert (value.kind, labels) == (kind, cells), text
            continue
        theirs = np.array([cell.replace("NA", "nan") for cell in cells], dtype=float)
        assert value.values.ravel("F") == pytest.approx(theirs, 1e-9, 1e-9, nan_ok=True), text
        # R's ifelse() takes its kind from the branches that it happens to use.
        assert value.kind == kind or "ifelse" in text, text
