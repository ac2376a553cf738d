"""Images boot, in a jail, and the work of containers runs unchanged."""

import json
import os
from pathlib import Path

import pytest
from human_eval.data import read_problems

from rollbox.isolation.firecracker.config import MAX_MOUNTS
from tests.firecracker.support import run_rollbox, started, status
from tests.support.footprint import cgroup_directories
from tests.support.served import Server
from tests.support.timing import scaled
from tests.support.workloads import FOREVER, output
from tests.tasks import folders
from tests.testhost.microvms import SETTINGS


def test_each_microvm_has_a_jail_of_its_own(host):
    with started(host) as (box, first), started(host) as (_, second):
        assert box.isolation == "firecracker"
        assert "rdinit=/rollbox-agent" in output(box, "cat /proc/cmdline")
        own = [status(task.pid) for task in (first, second)]
        assert len({"0", *(each["Uid"].split()[0] for each in own)}) == 3
        assert [(each["CapEff"], each["NSpid"].split()[-1]) for each in own] == [("0" * 16, "1")] * 2
        for kind in ("mnt", "net", "pid"):
            assert (
                len({os.readlink(f"/proc/{pid}/ns/{kind}") for pid in ("self", first.pid, second.pid)}) == 3
            )
        group = cgroup_directories(first.pid)[""]
        assert group != cgroup_directories(second.pid)[""]
        assert 128 << 20 < int((group / "memory.max").read_text()) < 320 << 20
        root = Path(f"/proc/{first.pid}/root")
        assert {"usr", "etc", "proc"}.isdisjoint(os.listdir(root))
        for shared in ("root.ext4", "snapshot/memory"):
            assert os.statvfs(root / shared).f_flag & os.ST_RDONLY
            assert (root / shared).stat().st_uid == 0


def test_an_oci_image_boots_and_a_checkpoint_of_it_is_an_image(host, small):
    with host.sandbox(image=small) as box:
        assert output(box, "echo $FROM_IMAGE; pwd; ls /data; cat /data/changed").split() == [
            *("yes", "/work", "changed", "kept", "upper")
        ]
        assert (box.stat("/data/changed").uid, box.stat("/data/changed").mode & 0o777) == (1000, 0o600)
        large, name = os.urandom(200_000), "/work/" + "long name é " * 15
        box.write(name, large)
        output(box, "rm /data/kept; echo new > /data/new")
        image = box.checkpoint()
        assert output(box, "ls /data").split() == ["changed", "new"]
    with host.sandbox(image=image.id, isolation="container") as copy:
        assert output(copy, "ls /data; cat /data/new").split() == ["changed", "new", "new"]
        assert copy.read(name) == large


def rows_of(folder, *arguments):
    done = run_rollbox(*arguments, "--out", "out.jsonl", cwd=folder)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in (folder / "out.jsonl").read_text().splitlines()]


def test_humaneval_is_graded_in_microvms(tmp_path):
    problems = list(read_problems().values())
    samples = [{"task_id": p["task_id"], "completion": p["canonical_solution"]} for p in problems[:3]]
    # It passes only in a microVM.
    in_guest = "    assert 'rollbox-agent' in open('/proc/cmdline').read()\n    return len(string)\n"
    samples += [{"task_id": "HumanEval/23", "completion": body} for body in (in_guest, "    return 0\n")]
    (tmp_path / "samples.jsonl").write_text("".join(json.dumps(sample) + "\n" for sample in samples))
    rows = rows_of(tmp_path, "grade", "samples.jsonl", "--timeout", str(scaled(5)), "--memory", "128MiB")
    assert [row["status"] for row in rows] == ["passed"] * 4 + ["failed"]


@pytest.mark.slow
def test_a_task_is_rolled_out_in_microvms(tmp_path):
    folders.harbor(tmp_path / "task", test=f"grep -q rollbox-agent /proc/cmdline || exit; {folders.CHECK}")
    rows = rows_of(tmp_path, "task", "run", "task", "--agent", "oracle", "--memory", "128MiB")
    assert [row["reward"] for row in rows] == [1]


@pytest.mark.slow
def test_a_mount_is_a_copy_that_is_made_again_when_its_directory_changes(new_host, small, tmp_path):
    def disks(process):
        root = Path(f"/proc/{process.pid}/root")
        return [(root / name).stat().st_ino for name in ("snapshot/memory", "mount0.ext4")]

    (data := tmp_path / "data").mkdir()
    (data / "file").write_text("old")
    (data / "link").symlink_to("/data/kept")
    host, options = new_host(policy="unpinned"), {"image": small, "mounts": [f"{data}:/m"]}
    with started(host, **options) as (first, one), started(host, **options) as (_, same):
        (data / "file").write_text("new")
        with started(host, **options) as (second, other):
            assert [output(box, "cat /m/file /m/link") for box in (first, second)] == ["oldlower", "newlower"]
            assert disks(one) == disks(same)
            assert [a == b for a, b in zip(disks(one), disks(other), strict=True)] == [True, False]


@pytest.mark.slow
def test_the_most_mounts_fit_beside_a_disk(host, small, tmp_path):
    for index in range(MAX_MOUNTS):
        (tmp_path / str(index)).mkdir()
        (tmp_path / f"{index}/file").write_text(str(index))
    mounts = [f"{tmp_path}/{index}:/m{index}:{('ro', 'cow')[index % 2]}" for index in range(MAX_MOUNTS)]
    with host.sandbox(image=small, mounts=mounts, disk="16MiB") as box:
        assert output(box, "cat /m?/file") == "01234567"


@pytest.mark.slow
def test_a_server_hands_out_microvms_that_outlive_it(tmp_path):
    with Server(tmp_path, {**SETTINGS, "isolation": "container"}) as server, server.connect() as host:
        box = host.sandbox(isolation="firecracker", ttl=3000)
        assert box.isolation == "firecracker"
        assert "rdinit=/rollbox-agent" in output(box, "cat /proc/cmdline")
        sleeper = output(box, f"{FOREVER} & echo $!")
        [fork] = box.fork()
        server.kill()
        server.start()
        for each in (box, fork):
            output(host.attach(each.id), f"kill {sleeper}")
