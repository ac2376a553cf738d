import warnings

import pytest

from rollbox.cli import main


@pytest.fixture
def lab(capsys):
    """Runs `rollbox lab` in this process. Gives its exit code, stdout and stderr."""

    def run(*arguments):
        with warnings.catch_warnings():
            try:
                code = main(["lab", *map(str, arguments)])
            except SystemExit as stop:
                code = stop.code
        return code, *capsys.readouterr()

    return run
