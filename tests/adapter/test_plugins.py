import pytest

import covstep
from support import EXAMPLES


class Misspelt:
    @covstep.hookimpl
    def covstep_fit_finshed(self, label): ...


class Unmarked:
    def covstep_fit_finished(self, label): ...


class WrongArgument:
    @covstep.hookimpl
    def covstep_fit_finished(self, name): ...


@pytest.mark.parametrize(
    ("observer", "message"),
    [
        (Misspelt(), "Did you mean 'covstep_fit_finished'"),
        (Unmarked(), "Mark it with"),
        (WrongArgument(), "'name'"),
        (print, "would never be called"),
    ],
)
def test_an_observer_that_would_never_be_called_is_refused(observer, message):
    with pytest.raises(covstep.InputError, match=message):
        covstep.run(EXAMPLES / "overlap/search.toml", observers=[observer])
