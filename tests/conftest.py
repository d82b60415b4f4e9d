import sys

import pytest

from covstep import cli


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
