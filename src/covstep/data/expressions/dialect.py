"""The spellings of NumPy and statsmodels, rewritten in R, so that a final formula runs there."""

from collections.abc import Callable

from covstep.data.expressions.syntax import (
    Call,
    Literal,
    Name,
    Node,
    deparse,
    is_operation,
    parse,
    rebuilt,
)
from covstep.data.expressions.vectors import Invalid, call_as_r, spelling

_ANGULAR = "sin cos tan sinh cosh tanh".split()
_SAME = "abs sqrt exp expm1 log log2 log10 log1p floor trunc sign mean median min max sum".split()
_INFIX = {
    "add": "+", "subtract": "-", "multiply": "*", "divide": "/", "true_divide": "/", "power": "^",
    "pow": "^", "float_power": "^", "mod": "%%", "remainder": "%%", "floor_divide": "%/%",
    "equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<=", "greater": ">",
    "greater_equal": ">=", "logical_and": "&", "logical_or": "|",
}  # fmt: skip
_NUMPY = {
    **{name: f"{name}({{0}})" for name in (*_SAME, *_ANGULAR)},
    **{f"{a}{name}": f"a{name}({{0}})" for name in _ANGULAR for a in ("a", "arc")},
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in _INFIX.items()},
    "absolute": "abs({0})", "fabs": "abs({0})", "ceil": "ceiling({0})", "rint": "round({0})",
    "square": "{0}^2", "cbrt": "sign({0}) * abs({0})^(1/3)", "reciprocal": "1/{0}",
    "negative": "-{0}", "positive": "+{0}", "exp2": "2^{0}", "hypot": "sqrt({0}^2 + {1}^2)",
    "deg2rad": "{0} * pi/180", "radians": "{0} * pi/180", "rad2deg": "{0} * 180/pi",
    "degrees": "{0} * 180/pi", "arctan2": "atan2({0}, {1})", "atan2": "atan2({0}, {1})",
    "minimum": "pmin({0}, {1})", "maximum": "pmax({0}, {1})", "clip": "pmin(pmax({0}, {1}), {2})",
    "fmin": "pmin({0}, {1}, na.rm = TRUE)", "fmax": "pmax({0}, {1}, na.rm = TRUE)",
    "fmod": "sign({0}) * (abs({0}) %% abs({1}))", "logaddexp": "log(exp({0}) + exp({1}))",
    "heaviside": "ifelse({0} == 0, {1}, {0} > 0)", "where": "ifelse({0}, {1}, {2})",
    "logical_not": "!{0}", "logical_xor": "xor({0}, {1})", "isnan": "is.na({0})",
}  # fmt: skip


def _filled(template: str, *parts: Node) -> Node:
    """The tree of an R `template` with these parts in it, each in brackets where need be."""
    texts = (f"({deparse(part)})" if is_operation(part) else deparse(part) for part in parts)
    tree = parse(template.format(*texts))
    return Call("(", (tree,)) if is_operation(tree) else tree


def _quoted(name: Node) -> Node:
    """patsy's Q("a name")."""
    if not isinstance(name, Literal) or not isinstance(name.value, str):
        raise Invalid("Q() takes a column's name in quotes")
    return Name(name.value)


def _categorical(data: Node, contrast: Node | None = None, levels: Node | None = None) -> Node:
    """patsy's C(), as factor() and relevel()."""
    made = Call("factor", (data,), (("levels", levels),) if levels else ())
    if contrast in (None, Name("Treatment"), Name("contr.treatment")):
        return made
    if not isinstance(contrast, Call) or contrast.function != "Treatment":
        raise Invalid(
            "factors have treatment coding only. Every coding gives the same tests, so drop the "
            "argument; or choose the reference with Treatment('level')"
        )
    first = call_as_r(
        "Treatment", lambda reference=None: reference, contrast.arguments, contrast.named
    )
    if isinstance(first, Literal) and not isinstance(first.value, str):
        first = Literal(deparse(first) if isinstance(first.value, bool) else spelling(first.value))
    elif first and not isinstance(first, Literal):
        first = Call("as.character", (first,))
    return Call("relevel", (made,), (("ref", first),)) if first else made


def _ends(x: Node, lower: Node | None, upper: Node | None) -> Node:
    return _filled("c({0}, {1})", lower or Call("min", (x,)), upper or Call("max", (x,)))


def _bs(
    x: Node,
    df: Node | None = None,
    knots: Node | None = None,
    degree: Node | None = None,
    include_intercept: Node | None = None,
    lower_bound: Node | None = None,
    upper_bound: Node | None = None,
) -> Node:
    """patsy's bs(), whose arguments have other names than R's."""
    named = {"df": df, "knots": knots, "degree": degree, "intercept": include_intercept}
    named["Boundary.knots"] = _ends(x, lower_bound, upper_bound)
    return Call("bs", (x,), tuple((key, value) for key, value in named.items() if value))


def _regression_spline(cyclic: bool) -> Callable[..., Node]:
    """patsy's cr() and cc() span the same curves as R's, on knots at quantiles of the values."""

    def spline(
        x: Node,
        df: Node | None = None,
        knots: Node | None = None,
        lower_bound: Node | None = None,
        upper_bound: Node | None = None,
        constraints: Node | None = None,
    ) -> Node:
        if constraints not in (None, Literal("center")) or (df is None) == (knots is None):
            raise Invalid("give df or knots, and no constraints but 'center'")
        ends = _ends(x, lower_bound, upper_bound)
        if knots is None:
            if not isinstance(df, Literal) or not isinstance(df.value, float):
                raise Invalid("df must be a number")
            gaps = df.value + cyclic + bool(constraints) - 1
            inner = f"quantile(unique(c({{0}}, {{1}})), 1:{gaps - 1:g}/{gaps:g})"
            knots = _filled(inner, x, ends) if gaps > 1 else None
        if cyclic:
            return Call("mgcv::cSplineDes", (x, Call("c", (ends, knots) if knots else (ends,))))
        named = {"knots": knots, "intercept": Literal(not constraints), "Boundary.knots": ends}
        return Call("ns", (x,), tuple((key, value) for key, value in named.items() if value))

    return spline


def _relevel(x: Node, ref: Node) -> Node:
    """relevel() on factor(x), since R's own wants a factor and a file holds none."""
    return Call("relevel", (Call("factor", (x,)) if isinstance(x, Name) else x,), (("ref", ref),))


def _round(a: Node, decimals: Node | None = None) -> Node:
    return (
        _filled("round({0} * 10^{1})/10^{1}", a, decimals) if decimals else _filled("round({0})", a)
    )


REWRITES: dict[str, Callable[..., Node]] = {
    "Q": _quoted,
    "C": _categorical,
    "center": lambda x: _filled("scale({0}, scale = FALSE)", x),
    "standardize": lambda x: _filled("scale({0})", x),
    "cr": _regression_spline(cyclic=False),
    "cc": _regression_spline(cyclic=True),
    "relevel": _relevel,
    # Their codings differ from a factor's, but their terms are the same.
    "ordered": lambda x: Call("factor", (x,)),
    "as.ordered": lambda x: Call("factor", (x,)),
    "dummy": lambda f, levelsToKeep: _filled("as.numeric({0} == {1})", f, levelsToKeep),
    "np.round": _round,
}


_CONSTANTS = {"np.pi": "acos(-1)", "np.inf": "Inf", "np.e": "exp(1)"}


def in_r(tree: Node) -> Node:
    """The tree with each of NumPy's and patsy's functions replaced by its R equivalent."""
    tree = rebuilt(tree, in_r)
    if isinstance(tree, Name) and tree.text in _CONSTANTS:
        return parse(_CONSTANTS[tree.text])
    if not isinstance(tree, Call):
        return tree
    name = tree.function.replace("numpy.", "np.")
    keys = {key for key, _ in tree.named}
    if name == "bs" and keys & {"include_intercept", "lower_bound", "upper_bound"}:
        return call_as_r(name, _bs, tree.arguments, tree.named)
    if name in REWRITES:
        return call_as_r(name, REWRITES[name], tree.arguments, tree.named)
    if name.startswith("np.") and (template := _NUMPY.get(name[3:])):
        wanted = sum(f"{{{place}}}" in template for place in range(3))
        if keys or len(tree.arguments) != wanted:
            raise Invalid(f"{name}() takes {wanted} of its arguments here, and none by name")
        return _filled(template, *tree.arguments)
    return tree
