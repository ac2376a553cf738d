"""Promise 5: after an OOM kill, a fork bomb, a full disk or `kill -9 -1`, the next exec works."""

import errno

import pytest

import rollbox
from tests.contract.hosts import PROCESSES
from tests.support.timing import eventually
from tests.support.workloads import FOREVER, FORK_BOMB, memory_hog, output, printed, running, wait_for

both_pythons = pytest.mark.parametrize("preload", [None, []], ids=["cold", "warm"])


def wait_until_held(box, gaps):
    """Left alone, the bomb neither ends nor has a fork refused."""
    if "polled-processes" in gaps:
        eventually(lambda: box.usage().processes == 0)
    else:
        wait_for(box, "/tmp/refused")


def test_after_an_oom_kill(host):
    with host.sandbox(memory="64MiB") as box:
        box.write("kept", "kept")
        for _ in range(2):
            assert box.run_python(memory_hog(256)).status == "oom"
            assert output(box, "cat kept") == "kept"


@pytest.mark.slow
def test_after_many_small_processes_run_out_of_memory(host):
    with host.sandbox(memory="48MiB") as box:
        box.exec("for i in $(seq 16); do dd if=/dev/zero bs=8M count=1 | sleep 1 & done; wait")
        assert output(box, "echo alive") == "alive"


@both_pythons
@pytest.mark.every_kernel
def test_beside_a_fork_bomb_and_after_it(host, gaps, preload):
    with host.sandbox(preload=preload) as box:
        assert not box.run_python(f"import os\nif not os.fork(): exec({FORK_BOMB!r})").stderr
        wait_until_held(box, gaps)
        assert box.usage().processes <= PROCESSES
        assert output(box, "echo alive | cat") == "alive"
        assert printed(box, "print('alive')") == "alive"
        with host.sandbox() as neighbour:
            assert output(neighbour, "echo alive | cat") == "alive"
        box.exec("kill -9 -1")
        if "gvisor-kernel" in gaps:  # There it misses the child of a fork that is under way.
            eventually(lambda: box.exec("kill -9 -1; kill -9 -1") and box.usage().processes == 0, 60)
        eventually(lambda: box.usage().processes == 0)


def test_a_fork_bomb_ends_with_its_command(box, gaps):
    with box.spawn(["python3", "-c", FORK_BOMB]):
        wait_until_held(box, gaps)
    eventually(lambda: box.usage().processes == 0)


@pytest.mark.parametrize("folder", ["/workspace", "/dev/shm"])
def test_after_the_disk_is_full(host, folder):
    with host.sandbox(memory="32MiB") as box:
        result = box.exec(f"head -c 200000000 /dev/zero > {folder}/big")
        assert b"No space left" in result.stderr
        with pytest.raises(rollbox.FileError) as refusal:
            box.write(f"{folder}/more", bytes(2 << 20))
        assert refusal.value.errno == errno.ENOSPC
        assert output(box, f"rm {folder}/big; echo alive > again; cat again") == "alive"


def test_after_kernel_objects_that_outlive_their_maker(host, host_limits):
    source = """
import ctypes
libc, message = ctypes.CDLL(None), b'\\1' * 8200
for _ in range(6000):
    queue = libc.msgget(0, 0o1600)
    libc.msgsnd(queue, message, 8192, 0o4000), libc.msgsnd(queue, message, 8192, 0o4000)
for _ in range(100):
    libc.semget(0, 16000, 0o1600)
"""
    with host.sandbox(memory="64MiB") as box:
        printed(box, source)
        assert printed(box, "held = b'x' * (32 << 20); print('alive')") == "alive"


def test_after_the_inodes_run_out(host):
    with host.sandbox(memory="32MiB") as box:
        result = box.exec(
            "mkdir many; i=0; while [ $i -lt 50000 ] && true > many/$i; do i=$((i + 1)); done; echo $i"
        )
        assert b"No space left" in result.stderr
        box.remove("many")
        assert output(box, "echo alive > again; cat again") == "alive"


@both_pythons
@pytest.mark.every_kernel
def test_after_kill_minus_one(host, preload):
    with host.sandbox(preload=preload) as box, box.spawn(FOREVER) as bystander:
        eventually(lambda: running(box, "sleep"))
        box.run_python("import os\nos.kill(-1, 9)\nos.kill(0, 9)")
        assert bystander.wait().status == "killed"
        assert printed(box, "print('alive')") == "alive"
