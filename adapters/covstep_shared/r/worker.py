"""The R process: calls the functions of a folder of .R files for its parent, through rpy2.

It is run as a script and imports nothing of covstep, so that it starts quickly.
"""

import os
import pickle
import queue
import shutil
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import psutil


def to_r(r: Any, value: Any) -> Any:
    """Dicts and lists become R lists, arrays numeric vectors or matrices, the rest scalars."""
    if value is None:
        return r.NULL
    if isinstance(value, np.ndarray):
        flat = np.ascontiguousarray(value.ravel(order="F"), dtype=float)
        vector = r.FloatSexpVector.from_memoryview(flat.data)
        if value.ndim == 2:
            vector.do_slot_assign("dim", r.IntSexpVector(value.shape))
        return vector
    if isinstance(value, dict):
        named = to_r(r, list(value.values()))
        if value:
            named.names = r.StrSexpVector(list(value))
        return named
    if isinstance(value, list | tuple):
        return r.ListSexpVector([to_r(r, item) for item in value])
    if isinstance(value, str):
        return r.StrSexpVector([value])
    return (r.BoolSexpVector if isinstance(value, bool) else r.FloatSexpVector)([value])


def from_r(r: Any, value: Any) -> Any:
    """The reverse. A numeric vector of length one is a scalar unless it is a matrix."""
    if value.typeof == r.RTYPES.NILSXP:
        return None
    if value.typeof == r.RTYPES.VECSXP:
        items = [from_r(r, item) for item in value]
        named = value.names.typeof != r.RTYPES.NILSXP
        return dict(zip(value.names, items)) if named else items
    if value.typeof == r.RTYPES.RAWSXP:
        return np.asarray(value).tobytes()
    if value.typeof == r.RTYPES.STRSXP:
        return None if value[0] is r.NA_Character else value[0]
    if "dim" in value.list_attrs():
        return np.array(value.memoryview(), dtype=value.memoryview().format)
    return value[0] if len(value) == 1 else np.array(value.memoryview())


def listen(requests: IO[bytes], inbox: "queue.Queue[Any]", scratch: str) -> None:
    """Queues the parent's requests, and ends this process and its children when they stop.

    The pipe closes when the parent ends, however it ends.
    """
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            inbox.put(pickle.load(requests))
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


def main() -> None:
    # R and its compilers print, and may prompt. They get the log and no input.
    requests = os.fdopen(os.dup(0), "rb")
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    inbox: queue.Queue[Any] = queue.Queue()
    threading.Thread(target=listen, args=(requests, inbox, sys.argv[1]), daemon=True).start()

    import rpy2.rinterface as r

    r.initr()
    ours = r.baseenv["new.env"](parent=r.globalenv)
    scripts = (path for folder in sys.argv[2:] for path in sorted(Path(folder).glob("*.R")))
    for path in [Path(__file__).with_name("dispatch.R"), *scripts]:
        r.baseenv["sys.source"](str(path), ours)
    while True:
        name, arguments = inbox.get()
        pickle.dump(from_r(r, ours["dispatch"](name, to_r(r, arguments))), replies)
        replies.flush()


if __name__ == "__main__":
    main()
