"""Many small scatter plots on one pair of axes, since Matplotlib is slow to make one for each."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from covstep.reporting.style import BLUE, GREY, ORANGE, WIDTH

_TICK = 0.04
_LOOKS: dict[str, dict[str, Any]] = {
    "guide": {"color": GREY, "lw": 0.7},
    "dots": {"color": BLUE, "ls": "", "marker": ".", "ms": 4.5, "mew": 0, "alpha": 0.45},
    "before": {"color": GREY, "lw": 1.2, "marker": ".", "ms": 4},
    "trend": {"color": ORANGE, "lw": 1.2, "marker": ".", "ms": 4},
    "frame": {"color": "black", "lw": 0.8},
}
_MANY_DOTS = 1500
"""More are drawn as a picture, to keep the report small."""


class Scale(NamedTuple):
    """One side of a panel."""

    low: float
    high: float
    ticks: Mapping[float, str]

    @classmethod
    def over(cls, values: np.ndarray, ticks: Mapping[float, str] | None = None) -> "Scale":
        low = float(values.min())
        high = float(values.max())
        margin = 0.06 * (high - low or abs(low) or 1)
        low = low - margin
        high = high + margin
        if ticks is None:
            found = MaxNLocator(4, steps=[1, 2, 5, 10]).tick_values(low, high)
            ticks = {x: _number(x, high - low) for x in map(float, found) if low <= x <= high}
        return cls(low, high, ticks)

    def share(self, values: ArrayLike) -> np.ndarray:
        return np.asarray((np.asarray(values, dtype=float) - self.low) / (self.high - self.low))


def _number(value: float, span: float) -> str:
    plain = f"{value if abs(value) > 1e-9 * span else 0:.10g}"
    return min(plain, f"{value:.3g}", key=len) if abs(value) < 100 * span and plain[6:] else plain


class Lattice:
    """Places are in inches from the bottom left."""

    def __init__(self, height: float) -> None:
        self._figure = Figure((WIDTH, height))
        self._axes = self._figure.add_axes((0, 0, 1, 1), xlim=(0, WIDTH), ylim=(0, height))
        self._axes.set_axis_off()
        self._lines: dict[str, list[np.ndarray]] = defaultdict(list)

    def text(self, x: float, y: float, text: str, **look: Any) -> None:
        self._axes.text(x, y, text, **{"ha": "center", "va": "center", **look})

    def panel(
        self, box: tuple[float, float, float, float], x: Scale, y: Scale, numbered: bool = True
    ) -> None:
        """Begin one. `numbered` is whether its left side is."""
        self._box = box
        self._scales = (x, y)
        left, bottom, width, height = box
        self._add("frame", [left, left, left + width], [bottom + height, bottom, bottom])
        for at, text in zip(left + width * x.share(list(x.ticks)), x.ticks.values()):
            self._add("frame", [at, at], [bottom, bottom - _TICK])
            self.text(at, bottom - 0.13, text, size=7.5)
        for at, text in zip(bottom + height * y.share(list(y.ticks)), y.ticks.values()):
            self._add("frame", [left, left - _TICK], [at, at])
            if numbered:
                self.text(left - 0.07, at, text, size=7.5, ha="right")

    def title(self, text: str, side: int = 0, **look: Any) -> None:
        """Of the panel's x (0) or y (1)."""
        left, bottom, width, height = self._box
        if side:
            self.text(left - 0.55, bottom + height / 2, text, rotation=90, **look)
        else:
            self.text(left + width / 2, bottom - 0.31, text, **look)

    def plot(self, kind: str, x: ArrayLike, y: ArrayLike) -> None:
        left, bottom, width, height = self._box
        across, up = self._scales
        self._add(kind, left + width * across.share(x), bottom + height * up.share(y))

    def guide(self, slope: int) -> None:
        """The line y = 0, or y = x."""
        x, y = self._scales
        ends = np.array([max(x.low, y.low), min(x.high, y.high)] if slope else [x.low, x.high])
        if ends[0] < ends[1] and (slope or y.low < 0 < y.high):
            self.plot("guide", ends, slope * ends)

    def _add(self, kind: str, x: ArrayLike, y: ArrayLike) -> None:
        self._lines[kind] += [np.array([x, y]), np.full((2, 1), np.nan)]

    def figure(self) -> Figure:
        for kind in (kind for kind in _LOOKS if kind in self._lines):
            x, y = np.hstack(self._lines[kind])
            as_picture = kind == "dots" and len(x) > _MANY_DOTS
            larger: dict[str, Any] = {"ms": 7} if kind == "dots" and not as_picture else {}
            self._axes.plot(x, y, rasterized=as_picture, **_LOOKS[kind] | larger)
        return self._figure
