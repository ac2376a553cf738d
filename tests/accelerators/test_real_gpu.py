"""Real CUDA work on a real GPU: `make test-gpu`, which fails where these would skip."""

import os
from pathlib import Path

import pytest

import rollbox
from tests.support.timing import eventually

pytestmark = pytest.mark.gpu
JOB = ["python3", "-u", "-c", Path(__file__).with_name("cuda_job.py").read_text()]
ROOM = {"memory": "2GiB"}


def need(host, capability):
    if capability not in (info := host.info()).capabilities:
        causes = [each.cause for each in info.problems if "gpu" in each.name or "mps" in each.name]
        reason = f"needs the capability {capability}: {'; '.join(causes) or 'this machine has no NVIDIA GPU'}"
        (pytest.fail if os.environ.get("ROLLBOX_TEST_GPU") == "required" else pytest.skip)(reason)


@pytest.fixture
def host():
    with rollbox.connect() as host:
        need(host, "gpu")
        yield host


def run(box, *steps, **options):
    result = box.exec([*JOB, *steps], timeout=100, **options)
    assert result.exit_code == 0, result
    return result.stdout.decode().split()


def start(box, *steps):
    """Returns when its first step has allocated."""
    process = box.spawn([*JOB, *steps])
    assert next(data for stream, data in process if stream == "stdout").startswith(b"allocated")
    return process


def test_a_sandbox_sees_its_gpu_and_no_other(host):
    for gpu in host.info().gpus:
        with host.sandbox(gpus=[gpu.uuid], **ROOM) as box:
            everything = {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}
            assert run(box, "list", "compute:1", env=everything) == [gpu.uuid, "computed"]
    with host.sandbox(**ROOM) as box:
        assert box.exec([*JOB, "list"]).exit_code


def test_the_cap_of_a_share_holds(host):
    need(host, "gpu-sharing-mps")
    with host.sandbox(gpu_memory="2GiB", **ROOM) as box:
        assert run(box, "allocate:1024", "allocate:1536", "compute:1") == ["allocated", "refused", "computed"]
        lifted = ["env", "-u", "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", *JOB, "allocate:4096", "compute:100000000"]
        with box.spawn(lifted, timeout=30) as process:
            result = process.wait()
        # A driver that enforces the limit refuses. Under any other the job is stopped.
        assert result.gpu_oom or result.stdout.startswith(b"refused")


def test_two_shares_work_at_once_and_one_outlives_the_kill_of_the_other(host):
    need(host, "gpu-sharing-mps")
    with host.sandbox(gpu_memory="2GiB", **ROOM) as one, host.sandbox(gpu_memory="2GiB", **ROOM) as other:
        assert one.devices[0].id == other.devices[0].id
        start(one, "allocate:512", "compute:100000000")
        survivor = start(other, "allocate:512", "compute:1000", "wait", "compute:1000")
        one.close()
        survivor.write("\n")
        assert survivor.wait().exit_code == 0
    assert not any(gpu.quarantine for gpu in host.info().gpus)


def test_the_memory_comes_back_after_a_kill(host):
    before = host.info().gpus[0]
    with host.sandbox(gpus=[before.uuid], **ROOM) as box:
        start(box, "allocate:2048", "compute:100000000")
        eventually(lambda: host.info().gpus[0].used_mib >= before.used_mib + 2048)
    after = host.info().gpus[0]
    assert not (after.quarantine or after.taken) and after.used_mib <= before.used_mib + 128
