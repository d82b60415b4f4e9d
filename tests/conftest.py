import os
import signal
import sys
import tempfile

import pytest

from covstep.cli import commands as cli


def pytest_configure(config):
    # The tests share their compiled models, and leave the user's cache alone.
    if not hasattr(config, "workerinput"):
        scratch = tempfile.TemporaryDirectory(prefix="covstep-tests-")
        config.add_cleanup(scratch.cleanup)
        os.environ["XDG_CACHE_HOME"] = scratch.name
    # A shell starts background jobs with Ctrl-C ignored, which the runs under test would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def covstep_command(monkeypatch, capsys):
    """The command in this process, for speed: gives its exit status, output and error text."""
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["covstep", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        return stopped.value.code, *capsys.readouterr()

    return run
