"""A worker on other machines than this one: without root, without idmapped mounts, with GPUs, in a fleet."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import pytest

from rollbox import Fault, JobQueue
from rollbox.jobs import status
from rollbox.machine.ids import find_ids
from tests.jobs.workers import Workers, has_said, log_of, outputs, soon, until, worker_here
from tests.support.gpus import FakeGpus
from tests.support.timing import scaled

pytestmark = pytest.mark.slow
as_root = pytest.mark.skipif(find_ids().kind != "root", reason="only root can stand for another machine")

AS_A_USER = """
import os, pathlib, sys
from rollbox.cli import main
assert os.geteuid()
pending = pathlib.Path("/tmp/q/queue/pending")
pending.mkdir(parents=True)
(pending / "a.sh").write_text("mkdir $OUT/a; echo hello > $OUT/a/b; chmod 0 $OUT/a/b $OUT/a")
assert main(["worker", "--queue", "/tmp/q", "--until-empty", "--scratch", "/tmp"]) == 0
assert [path.read_text() for path in pathlib.Path("/tmp/q/runs").glob("*/*/out/a/b")] == ["hello\\n"]
assert not list(pathlib.Path("/tmp").glob("rollbox-jobs-*/*"))
"""


@pytest.fixture
def queue(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return JobQueue(tmp_path / "queue")


@as_root
def test_a_worker_needs_no_root(tmp_path):
    user = ["unshare", "--mount", sys.executable, "-m", "tests.images.as_user", "single", tmp_path]
    clean = ["/usr/bin/env", "ROLLBOX_HOME=/tmp/home", "ROLLBOX_RUNTIME_DIR=/tmp/runtime"]
    command = [*user, *clean, sys.executable, "-c", AS_A_USER]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@as_root
def test_folders_are_copied_where_they_cannot_be_mounted(queue, tmp_path):
    no_idmap = 'mount -t ramfs ramfs a && exec "$@"'
    command = "cp $CHECKPOINT_DIR/a $OUT || { echo saved > $CHECKPOINT_DIR/a; exit 1; }; ln -s /etc $OUT/etc"
    [job] = queue.submit(command, retries=1)
    with Workers(queue.url, tmp_path) as workers:
        said = workers.drain(prefix=["unshare", "--mount", "sh", "-c", no_idmap, "sh"])
    assert "$OUT is copied out of each sandbox" in said
    assert outputs(queue, job) == {"a": b"saved\n"}


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_a_job_gets_a_whole_gpu_unless_it_asks_for_a_share_or_none(queue, tmp_path):
    gpus = FakeGpus(tmp_path, count=1)
    show = "echo $(ls /dev | grep -c '^nvidia[0-9]') $CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"
    shares = queue.submit(f"{show}; {until()}", gpu_memory="4GiB", matrix={"n": ["a", "b"]})
    [whole], [none] = queue.submit(show), queue.submit(show, gpus=0)
    [greedy] = queue.submit(gpus.allocate(8000), gpu_memory="1GiB", timeout=scaled(60))
    with Workers(queue.url, tmp_path) as workers:
        worker = workers.start("--until-empty", env=gpus.env)
        for job in shares:
            has_said(queue, job, "1 0=4096M")
        assert queue.get(whole).state == "pending"
        workers.open()
        assert worker.wait(scaled(100)) == 0
    assert (log_of(queue, whole), log_of(queue, none)) == ("1\n", "0\n")
    assert queue.get(greedy).cause == "cuda-oom"


@pytest.mark.long
def test_a_smoke_test_waits_for_a_gpu_that_another_workers_job_has(queue, tmp_path):
    gpus, needs_one = FakeGpus(tmp_path, count=1), "--smoke-test=ls /dev/nvidia0"
    [job] = queue.submit(f"echo began; {until()}")
    with Workers(queue.url, tmp_path) as workers:
        workers.start(needs_one, env=gpus.env)
        has_said(queue, job, "began")
        second = workers.start(needs_one, "--until-empty", "--lease=2", env=gpus.env)
        soon(lambda: any("every GPU is in use" in info.reason for info in status.workers(queue._store)))
        workers.open()
        assert second.wait(scaled(100)) == 0


async def test_the_fleet_is_asked_before_a_claim_and_told_when_the_worker_is_idle(queue, tmp_path):
    [job], calls = queue.submit("true"), []
    answers = [False, Fault("throttled"), True]

    class Hooks:
        instance_id = "i-1"

        def may_claim(self):
            calls.append(("may_claim", queue.get(job).state))
            if isinstance(answer := answers.pop(0), Fault):
                raise answer
            return answer

        def idle(self):
            calls.append(("idle", queue.get(job).state))

        def drained(self, pending):
            calls.append(("drained", pending))
            return True

    async with worker_here(queue._store, tmp_path, hooks=Hooks(), idle=0) as (_, ended):
        assert await asyncio.wait_for(ended, scaled(60)) == ""
    assert calls == [("may_claim", "pending")] * 3 + [("idle", "done"), ("drained", 0)]
