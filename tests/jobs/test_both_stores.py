from pathlib import Path

import pytest

from tests.support import minio, moto, offline


@pytest.mark.slow
@pytest.mark.has_long
@pytest.mark.timeout(900)
def test_the_suite_on_a_directory_and_on_minio():
    minio.install()
    moto.install()
    offline.run_folder(Path(__file__).with_name("offline"))
