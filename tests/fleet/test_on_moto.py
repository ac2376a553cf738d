from pathlib import Path

import pytest

from tests.support import moto, offline


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_fleet_against_moto():
    moto.install()
    offline.run_folder(Path(__file__).parent / "offline")
