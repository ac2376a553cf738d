import os
import subprocess
import sys

import pytest


@pytest.mark.long
def test_no_cluster_is_a_clear_error(tmp_path):
    env = os.environ | {"ROLLBOX_URL": "ray", "RAY_TMPDIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-m", "rollbox", "host", "info"], env=env, capture_output=True, text=True
    )
    assert done.returncode == 1
    assert done.stderr.startswith("rollbox: found no Ray cluster: ")
    assert "Fix: run `ray start --head`" in done.stderr
