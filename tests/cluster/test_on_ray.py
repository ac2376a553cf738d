import os
from pathlib import Path

import pytest

from tests.cluster import rays
from tests.support import offline
from tests.support.timing import scaled


@pytest.mark.slow
@pytest.mark.has_long
@pytest.mark.timeout(scaled(3600))
def test_real_ray_nodes():
    if os.getuid():
        pytest.skip("needs root, to give Ray's nodes namespaces of their own")
    offline.run_folder(Path(__file__).parent / "offline", f"--timeout={scaled(900)}", env=rays.install())
