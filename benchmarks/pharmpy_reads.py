"""Reads control streams that covstep wrote with Pharmpy, which shares nothing with covstep.

Usage: python benchmarks/pharmpy_reads.py RUN_FOLDER...

Pharmpy's parameters, records and observations are held against the run's own tables.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from pharmpy.modeling import get_number_of_observations, get_thetas, read_model


def faults(folder):
    model = read_model(folder / "final_model.mod")
    result = json.loads((folder / "result.json").read_text())
    estimates = pd.read_csv(folder / "estimates.csv").query("model == 'final'")
    thetas = [theta.init for theta in get_thetas(model)]
    variances = model.random_variables.etas.covariance_matrix.subs(model.parameters.inits)
    for row in estimates.itertuples():
        if row.name.startswith("theta"):
            theirs = [thetas[int(row.name[5:]) - 1]]
        elif row.kind == "variance":
            place = int(row.name[3:]) - 1
            theirs = [float(variances[place, place])]
        elif isinstance(row.effect, str):
            theirs = thetas
        else:
            continue
        if not np.isclose(theirs, row.value, rtol=1e-4).any():
            yield f"{row.name} is not {row.value}"
    if (count := get_number_of_observations(model)) != result["records"]:
        yield f"{count} observations, not {result['records']}"
    if result["selected"] and get_thetas(model)[-1].symbol not in model.statements.free_symbols:
        yield "the last THETA is not used"


def main():
    for folder in map(Path, sys.argv[1:]):
        try:
            print(folder, "; ".join(faults(folder)) or "agrees")
        except Exception as error:
            print(folder, f"not read: {error!r}")


if __name__ == "__main__":
    main()
