from contextlib import closing

import pytest

from covstep_shared.r import session
from covstep_shared.r.session import Session


@pytest.fixture(scope="module")
def _shared_session():
    with closing(Session("covstep_nlmixr2")) as shared:
        yield shared


@pytest.fixture
def one_r(_shared_session, monkeypatch):
    """Every plan of a module gets the same R process, which is slow to start."""
    monkeypatch.setattr(session, "Session", lambda _: _shared_session)
    monkeypatch.setattr(_shared_session, "close", lambda: None)
    return _shared_session
