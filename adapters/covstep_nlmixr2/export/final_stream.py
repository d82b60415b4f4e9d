"""final_model.mod: the user's own control stream, with the selected effects and their estimates.

Each effect is tried in one place after another. The stream is then read back like any other, and
kept only if every one of its equations has the value that it has in the search's model.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from covstep.adapter import Floats, InputError, Summary, listing
from covstep_nlmixr2.effects.terms import Term, grouped, offset
from covstep_nlmixr2.export.names import Export
from covstep_nlmixr2.nonmem.data import NULLS, DataRecords
from covstep_nlmixr2.nonmem.method import Method
from covstep_nlmixr2.nonmem.placing import Effect, Names, placements, with_typical_value
from covstep_nlmixr2.nonmem.rows import Rows
from covstep_nlmixr2.nonmem.run import Original
from covstep_nlmixr2.nonmem.stream import Stream, fortran_number
from covstep_nlmixr2.nonmem.translation import Translation, translate
from covstep_nlmixr2.nonmem.trees import substituted
from covstep_nlmixr2.nonmem.values import Theta, Values
from covstep_nlmixr2.nonmem.writing import DATA_FILE, STREAM_FILE, data_file, with_final_records
from covstep_nlmixr2.optimise.layout import Layout
from covstep_nlmixr2.solve.program import Tree
from covstep_nlmixr2.spec import Spec


def with_final_stream(
    summary: Summary, spec: Spec, export: Export, layout: Layout, x: Floats
) -> Summary:
    """The summary with the stream and its data, or with a flag that says why there is none."""
    assert spec.original
    try:
        files = _FinalStream(spec, spec.original, export, layout, x).files()
    except InputError as error:
        return replace(
            summary, flags=(*summary.flags, f"there is no {STREAM_FILE}: {str(error).rstrip('.')}")
        )
    flags = summary.flags
    residuals = summary.residuals
    if residuals is not None and len(rows := residuals["row"][residuals["standardised"].isna()]):
        flags += (
            f"the residual variance is 0 in rows {listing(rows)}, as before a dose. They add "
            "only a constant here, and NONMEM would stop. Leave them out, or add an additive error",
        )
    return replace(summary, flags=flags, files={**summary.files, **files})


def _comment(text: str) -> str:
    return re.sub(r"[^ -~]", "?", text)[:60]


class _FinalStream:
    def __init__(
        self, spec: Spec, original: Original, export: Export, layout: Layout, x: Floats
    ) -> None:
        self._spec = spec
        self._original = original
        self._export = export
        self._layout = layout
        self._entries = dict(zip(layout.terms, export.terms))
        self._order = np.argsort(spec.records.row_numbers)
        self._cells = original.cells.loc[spec.records.row_numbers[self._order]]
        self._labels: dict[str, Tree] = {}
        """By each name in the effects' code, the stream's."""

        estimates = layout.estimates(x)
        count = len(Values(original.stream).thetas)
        self._numbers = {key: number for number, key in enumerate(layout.keys, count + 1)}
        self._labels |= {export.thetas[key]: f"THETA({n})" for key, n in self._numbers.items()}
        thetas = {term.key: self._theta(term, estimates[term.key]) for term in layout.terms}
        estimation = spec.engine.estimation
        method = Method("LAPLACE" if estimation.nodes else "FOCE", estimation.interaction)
        new_thetas = [thetas[key] for key in layout.keys]
        new_columns = list(self._add_columns())
        self._stream = with_final_records(
            original.stream, estimates, new_thetas, new_columns, method
        )
        self._data = data_file(self._stream, self._cells)
        data = DataRecords(self._stream)
        self._rows = Rows(data, data.parse(self._data, DATA_FILE))

    def _theta(self, term: Term, value: float) -> Theta:
        entry = self._entries[term]
        # Rounding must not move the bound of a linear form to where its factor is negative.
        share = 1 - 1e-6 * term.one_plus
        lower, upper = (float(f"{entry[side] * share:.7g}") for side in ("lower", "upper"))
        return Theta(value, lower, upper, entry["fixed"], _comment(term.key)).at(value)

    def _add_columns(self) -> Iterator[str]:
        """Adds each covariate that NONMEM would not read as it was analysed. Yields their names."""
        items = DataRecords(self._original.stream).items
        names = Names(self._original.stream)
        columns = self._export.covariates(self._layout.terms, self._spec.records)
        for term, entry in self._entries.items():
            if entry["column"] in self._labels:
                continue
            values = columns[entry["column"]].values[self._order]
            for number, item in enumerate(items):
                if item.name.upper() == term.covariate.upper() and not item.dropped:
                    read = [
                        0.0 if cell in NULLS else fortran_number(cell)
                        for cell in self._cells[number]
                    ]
                    if read == values.tolist():
                        self._labels[entry["column"]] = item.labels[0]
            if entry["column"] not in self._labels:
                label = self._labels[entry["column"]] = names.unused(entry["column"])
                self._cells = self._cells.assign(**{label: [f"{value:.15g}" for value in values]})
                yield label

    def files(self) -> dict[str, bytes]:
        rows = self._rows
        engine = self._spec.engine
        if (len(rows), rows.subjects[-1]) != (len(self._order), engine.subjects[-1]):
            raise InputError("its filters and IDs would not give the records that were analysed.")
        translation = self._read_back(self._stream)
        placed: list[Sequence[Term]] = []
        # As in R/slots.R: a term within the typical value, then factors, and then other terms.
        ranked = sorted(
            grouped(self._layout.terms),
            key=lambda g: (g[0].slot.way != "added", not g[0].slot.multiplies),
        )
        for group in ranked:
            placed.append(group)
            translation = self._with_effect(translation, placed)
        if not self._is_the_model(translation, placed):
            raise InputError("read back, it would not be the model that was fitted.")
        return {
            STREAM_FILE: translation.rows.data.stream.as_bytes(),
            DATA_FILE: self._data.encode(),
        }

    def _read_back(self, stream: Stream) -> Translation:
        return translate(self._rows.under(stream), self._original.codes, self._original.parameters)

    def _with_effect(
        self, translation: Translation, groups: Sequence[Sequence[Term]]
    ) -> Translation:
        """With the last of these groups of terms. It has the others already."""
        effect = self._effect(groups[-1])

        def starting_points() -> Iterator[Translation]:
            yield translation
            yield from map(self._read_back, with_typical_value(translation, effect.parameter))

        for start in starting_points():
            for stream in placements(start, effect):
                with suppress(InputError):
                    if self._is_the_model(found := self._read_back(stream), groups):
                        return found
        raise InputError(f"covstep finds no place in the stream for {groups[-1][0].effect}.")

    def _effect(self, group: Sequence[Term]) -> Effect:
        first = group[0]
        entries = [self._entries[term] for term in group]

        def code(multiplies: bool) -> Tree:
            tree = self._spec.engine.session.call(
                "effect_tree", terms=entries, multiplies=multiplies
            )
            return substituted(tree, self._labels)

        factor = code(True) if first.slot.multiplies else None
        return Effect(
            parameter=first.slot.parameter.removeprefix("nm."),
            covariate=first.covariate,
            factor=factor,
            term=["log", factor] if first.one_plus else code(False),
            varies=self._spec.records.varies_within_subjects(first.covariate),
            comment=_comment(", ".join(dict.fromkeys(term.effect for term in group))),
        )

    def _is_the_model(self, translation: Translation, groups: Sequence[Sequence[Term]]) -> bool:
        """Whether its outputs are those of the search's model with these groups, on every row."""
        engine = self._spec.engine
        wiring = self._layout.wiring
        population = wiring.population
        thetas = {name: theta.value for name, theta in translation.thetas.items()}
        written = translation.values.thetas
        rng = np.random.default_rng(0)
        etas = rng.uniform(-1, 1, len(population.etas)) * np.sqrt(
            population.initial_omega.diagonal()
        ).clip(max=0.3)
        amounts = {
            name: 10 ** rng.uniform(-3, 3, len(engine.subjects)) for name in translation.states
        }

        inputs = wiring.initial_inputs()
        inputs[: len(population.thetas)] = [
            thetas.get(theta.name, theta.start) for theta in population.thetas
        ]
        inputs[len(population.thetas) :][: wiring.eta_count] = etas[population.declared_eta]
        slots: dict[int, Floats] = {}
        for group in groups:
            coefficients = np.array([written[self._numbers[term.key] - 1].value for term in group])
            added, _ = offset(group, np.array([term.column() for term in group]), coefficients)
            index = wiring.slot_input(group[0].slot)
            slots[index] = slots.get(index, 0) + added[None]
        everyone = np.arange(engine.subjects[-1] + 1)
        values = engine.values(everyone, np.tile(inputs[:, None], (1, 1, len(everyone))), slots)

        rows = np.argsort(self._order)[self._spec.rows]
        known: dict[str, Any] = {
            name: column.values[rows] for name, column in translation.columns.items()
        }
        known |= {name: np.float64(value) for name, value in thetas.items()}
        known |= dict(zip((eta.name for eta in population.etas), etas))
        known |= amounts | {"t": known["TIME"]}
        outputs = translation.outputs
        with np.errstate(all="ignore"):
            expected = values.evaluate(
                engine.program.slice(outputs), np.arange(len(rows)), amounts
            )[:, 0]
            found = translation.equations.slice(outputs).compiled()(known)
            agree = (
                np.isclose(a, b, rtol=1e-6, atol=0, equal_nan=True) for a, b in zip(found, expected)
            )
            return all(own[output.rows[rows]].all() for own, output in zip(agree, outputs.values()))
