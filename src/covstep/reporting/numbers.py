"""Numbers as people read them."""

import math


def format_p(log10_p: float | None) -> str:
    """From the logarithm, so that it is right where p itself underflows."""
    if log10_p is None or math.isnan(log10_p):
        return ""
    if log10_p > -4:
        return f"{10**log10_p:#.3g}"
    exponent = math.floor(log10_p + 0.0021)
    return f"{10 ** (log10_p - exponent):.1f}e{exponent}"


def format_number(value: float | None, spec: str = ".4g") -> str:
    return "" if value is None or value != value else format(value, spec)
