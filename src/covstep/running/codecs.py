"""How results are written into the journal as JSON, and read back."""

import base64
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import pandas as pd
from pydantic import TypeAdapter

from covstep.adapter.summary import Contrast, Estimate, Summary
from covstep.rules.fit import Fit, Prediction
from covstep.rules.quadratic import Quadratic

T = TypeVar("T")

_FIT = TypeAdapter(Fit)
_PREDICTIONS = TypeAdapter(dict[str, Prediction])
_FRAMES = ("random_effects", "residuals", "covariance")
_PLAIN = TypeAdapter(
    tuple[tuple[str, ...], tuple[Estimate, ...], tuple[Contrast, ...], tuple[str, ...]]
)


@dataclass(frozen=True)
class JournalCodec(Generic[T]):
    """How one kind of result goes into the journal. None, either way, means to do it again."""

    kind: str
    dump: Callable[[T], Any]
    load: Callable[[Any], T | None]


PREDICTIONS = JournalCodec[Mapping[str, Prediction]](
    "prediction", lambda found: _PREDICTIONS.dump_python(dict(found)), _PREDICTIONS.validate_python
)


def dump_fit(fit: Fit) -> dict[str, Any]:
    """Leaves out the model, which the entry's key stands for."""
    return dict(_FIT.dump_python(fit, mode="json", exclude={"model"}))


def load_fit(stored: object) -> Fit:
    return _FIT.validate_python(stored)


def dump_summary(summary: Summary) -> dict[str, Any]:
    plain = summary.equations, summary.estimates, summary.contrasts, summary.flags
    frames = {name: getattr(summary, name) for name in _FRAMES}
    return {
        "plain": _PLAIN.dump_python(plain),
        "frames": {name: f.to_dict("list") for name, f in frames.items() if f is not None},
        "files": {name: base64.b64encode(data).decode() for name, data in summary.files.items()},
        "quadratic": summary.quadratic and summary.quadratic.as_lists(),
        "maps": {"labels": dict(summary.labels), "robust": dict(summary.robust)},
    }


def load_summary(stored: Any) -> Summary:
    equations, estimates, contrasts, flags = _PLAIN.validate_python(stored["plain"])
    frames: dict[str, Any] = {name: pd.DataFrame(cells) for name, cells in stored["frames"].items()}
    if "covariance" in frames:
        frames["covariance"].index = frames["covariance"].columns
    return Summary(
        equations,
        estimates,
        contrasts,
        flags=flags,
        files={name: base64.b64decode(text) for name, text in stored["files"].items()},
        quadratic=Quadratic.from_lists(*lists) if (lists := stored.get("quadratic")) else None,
        **stored.get("maps", {}),
        **frames,
    )
