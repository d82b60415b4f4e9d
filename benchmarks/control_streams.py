"""Puts every control stream under a folder through what `covstep check` does, and counts.

Usage: python benchmarks/control_streams.py FOLDER [PART PARTS]

A stream counts if its last $ESTIMATION is conditional, it has no likelihood of its own and no
mixture, and its data is where $DATA says and is not simulated. That is judged from its text alone.
"""

import re
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path
from unittest import mock

from covstep import InputError
from covstep.plan import Plan
from covstep.running.preparing import prepare_search
from covstep_shared.r.session import Session

AT_ONCE = 25
"""Streams for one R process, which is slow to start and frees nothing."""


def counts(path):
    text = re.sub(";.*", "", path.read_text("latin-1"))
    data = re.search(r"""(?im)^\s*\$DAT\w*\s+["']?([^\s"',]+)""", text)
    steps = re.findall(r"(?is)\$EST[^$]*", text)
    return bool(
        data
        and (path.parent / data[1].replace("\\", "/")).is_file()
        and steps
        and re.search(r"(?i)MET\w*\s*=\s*(1|COND)", steps[-1])
        and not re.search(r"(?i)\bLIKE|-2L", steps[-1])
        and not re.search(r"(?i)F_FLAG|\$MIX|\$SIM", text)
    )


def outcome(path):
    plan = Plan.parse({"model": {"backend": "nlmixr2", "file": str(path)}}, "")
    try:
        with prepare_search(plan, Path()) as prepared:
            verdict = prepared.problem.notes[0]
            return "confirmed" if "confirms" in verdict else "accepted", verdict
    except InputError as error:
        return "stopped by its .ext" if "accept_difference" in str(error) else "refused", str(error)
    except Exception as error:
        return "crashed", repr(error)


def main():
    part, parts = map(int, sys.argv[2:4] or (0, 1))
    found = sorted(Path(sys.argv[1]).rglob("*"))
    paths = [path for path in found if path.suffix.lower() in (".mod", ".ctl")][part::parts]
    tally = Counter()
    for first in range(0, len(paths), AT_ONCE):
        with (
            closing(Session("covstep_nlmixr2")) as session,
            mock.patch("covstep_nlmixr2.base_model._session", lambda _: session),
        ):
            for path in paths[first : first + AT_ONCE]:
                kind, said = outcome(path)
                tally["counts" if counts(path) else "other", kind] += 1
                print(counts(path), kind, path, said, sep="\t", flush=True)
    print(*sorted(tally.items()), sep="\n")


if __name__ == "__main__":
    main()
