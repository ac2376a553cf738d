import pytest

from tests.soak import soak


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_short_soak(tmp_path):
    assert soak(tmp_path, 600, rounds=2) == []
