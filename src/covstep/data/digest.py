"""Short content digests, the same on every machine."""

import hashlib
import json

import numpy as np


def digest(*parts: object) -> str:
    """Digest arrays, bytes and JSON-ready values."""
    state = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            # Adding zero turns -0.0 into 0.0; nan_to_num gives every NaN one bit pattern.
            content = np.nan_to_num(np.asarray(part, dtype="<f8") + 0.0, nan=-1e308).tobytes()
        elif isinstance(part, bytes):
            content = part
        else:
            content = json.dumps(part, sort_keys=True).encode()
        state.update(len(content).to_bytes(8, "little"))
        state.update(content)
    return state.hexdigest()[:16]
