"""Numbers as people read them."""

import math
from collections.abc import Mapping
from typing import Any


def format_p(log10_p: float | None) -> str:
    """A p-value from its logarithm, so that it is right where p itself underflows."""
    if log10_p is None or math.isnan(log10_p):
        return ""
    if log10_p > -4:
        return f"{10**log10_p:#.3g}"
    exponent = math.floor(log10_p + 0.0021)
    return f"{10 ** (log10_p - exponent):.1f}e{exponent}"


def format_number(value: float | None, spec: str = ".4g") -> str:
    return "" if value is None or value != value else format(value, spec)


def format_df(df: float) -> str:
    return f"{df:.0f}" if df >= 100 else f"{round(df, 1):g}"


def format_test(row: Mapping[Any, Any]) -> str:
    """What a comparison was referred to."""
    if row.get("test") == "F":
        return f"F({row['df']}, {format_df(row['residual_df'])})"
    if row.get("test") == "simulated":
        return f"{row['replicates']} simulations"
    if not format_p(row.get("log10_p")):
        return ""
    # The rows of format 1 have no `test`.
    name = row.get("test")
    return name if isinstance(name, str) and name not in ("", "chisq") else "chi-square"


def format_interval(value: float | None, low: float | None, high: float | None) -> str:
    ends = f" ({text})" if (text := format_ends(low, high)) else ""
    return format_number(value, ".3g") + ends


def format_ends(low: float | None, high: float | None) -> str:
    ends = [format_number(end, ".3g").replace("inf", "infinity") for end in (low, high)]
    return " to ".join(ends) if all(ends) else ""
