import os
import re
import subprocess
import sys

import pytest

from tests.cluster import rays
from tests.support.timing import scaled


@pytest.mark.long
@pytest.mark.timeout(scaled(2400))
def test_the_contract_holds_through_ray():
    with rays.cluster(f"--num-cpus={4 * os.cpu_count()}"):
        done = subprocess.run(
            [sys.executable, "-m", "pytest", "-q", "--tb=short", "-pno:cacheprovider", "tests/contract"],
            env=os.environ | {"ROLLBOX_TEST_DRIVER": "ray"},
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 100
