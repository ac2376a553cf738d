import os
import subprocess
from pathlib import Path

import pytest

from rollbox.machine.cgroup_parent import CALLER_LEAF
from rollbox.machine.mounts import read_mounts
from tests.deploy.kubernetes.chart import FOLDER


def test_the_entry_point_empties_the_containers_cgroup_into_the_leaf():
    mount = next((each.path for each in read_mounts() if each.type == "cgroup2"), None)
    if os.getuid() or not mount or not os.access(mount, os.W_OK):
        pytest.skip("needs root, and a cgroup v2 tree to write to")
    own = Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
    (container := Path(mount, own, f"rollbox-test-{os.urandom(4).hex()}")).mkdir()
    # As a runtime leaves it: a cgroup of its own, which is the top of what it sees.
    inside = 'mount -t cgroup2 none /sys/fs/cgroup && "$0" "$0" tail -qn1 /proc/$$/cgroup /sys/fs/cgroup/cgroup.procs'
    outside = 'echo $$ > "$0/cgroup.procs" && exec unshare --cgroup --mount sh -c "$1" "$2"'
    try:
        command = ["sh", "-c", outside, container, inside, FOLDER / "image/rollbox-enter"]
        assert subprocess.check_output(command, text=True) == f"0::/{CALLER_LEAF}\n"
    finally:
        for folder in (*container.glob(CALLER_LEAF), container):
            folder.rmdir()
