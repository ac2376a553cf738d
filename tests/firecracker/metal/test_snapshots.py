"""Clones, live forks and pauses."""

import os
import time
from pathlib import Path

import pytest

import rollbox
from tests.firecracker.support import firecrackers, guest_pages, private_memory, started, threads
from tests.support.timing import eventually, scaled
from tests.support.workloads import output

# Its count is only in its memory. It takes a line from the pipe, adds it, and answers through the other.
COUNTER = "count=0; while read -r step < steps; do count=$((count + step)); echo $count > counts; done"
IDENTITY = "cat /proc/sys/kernel/random/boot_id /proc/sys/kernel/random/uuid; date +%s"


def start_counter(box):
    output(box, "mkfifo steps counts")
    return box.spawn(COUNTER)


def count(box, step):
    return int(output(box, f"echo {step} > steps; cat counts"))


def assert_fresh(boxes):
    names = []
    for box in boxes:
        before = int(time.time())
        *own, clock = output(box, IDENTITY).split()
        # The clock is set as the restore ends, so it lags by what the guest took to hear of that.
        assert before - scaled(0.25) <= int(clock) <= time.time() + 1
        names += own
    assert len(set(names)) == 2 * len(boxes)


def test_a_counting_process_goes_on_in_each_of_four_forks(host):
    with host.sandbox() as parent, start_counter(parent) as counter:
        assert count(parent, 100) == 100
        forks = parent.fork(4)
        assert [count(fork, step) for step, fork in enumerate(forks, 1)] == [101, 102, 103, 104]
        assert count(parent, 50) == 150
        assert counter.running
        assert_fresh([parent, *forks])
        # A second snapshot has only the pages written since the first.
        [later], [grandchild] = parent.fork(), forks[3].fork()
    for fork in forks:
        fork.close()
    with later, grandchild:
        assert (count(later, 1), count(grandchild, 1)) == (151, 105)


@pytest.mark.slow
def test_pooled_clones_share_one_snapshot_and_no_identity(new_host):
    host = new_host(policy="unpinned")
    before = firecrackers()
    assert host.prewarm(2) == 2
    ready = firecrackers() - before
    assert len({os.stat(f"/proc/{task.pid}/root/snapshot/memory").st_ino for task in ready}) == 1
    assert all(private_memory(task.pid) < 24 << 20 for task in ready)
    assert_fresh([host.sandbox(), host.sandbox()])


@pytest.mark.slow
def test_an_empty_jail_waits_for_the_next_start_and_may_be_lost(new_host, small):
    host, before = new_host(pool=1), firecrackers()

    def start_and_wait_for_a_spare():
        with host.sandbox(image=small, reserve="core") as box:
            assert output(box, "echo alive") == "alive"
        [spare] = eventually(lambda: firecrackers() - before)
        eventually(lambda: len(threads(spare.pid)) == 2)
        return spare

    host.sandbox(image=small, reserve="core").close()
    assert firecrackers() == before
    spare = start_and_wait_for_a_spare()
    assert "snapshot" not in os.listdir(f"/proc/{spare.pid}/root")
    with host.sandbox(image=small, reserve="core") as box:
        assert threads(spare.pid)["fc_vcpu 0"] == box.placement.cpus
        assert set(guest_pages(spare.pid)) == {box.placement.node}
    [spare] = eventually(lambda: firecrackers() - before)
    eventually(lambda: len(threads(spare.pid)) == 2)
    spare.signal()
    eventually(lambda: not spare.alive)
    start_and_wait_for_a_spare()


@pytest.mark.slow
def test_a_pause_releases_memory_to_disk(new_host, footprint):
    host = new_host(pause_to_disk=True)
    with started(host, disk="16MiB") as (box, process), start_counter(box) as counter:
        assert count(box, 7) == 7
        boot_id = box.read("/proc/sys/kernel/random/boot_id")
        box.pause()
        assert not process.alive
        assert box.usage().memory == 0
        with box.fork()[0] as fork:
            assert count(fork, 1) == 8
            fork.write("only-here", "x")
        box.resume()
        assert count(box, 3) == 10
        assert counter.running
        assert output(box, "ls").split() == ["counts", "steps"]
        assert box.read("/proc/sys/kernel/random/boot_id") == boot_id
        assert_fresh([box])
        counter.close()
        box.pause()
        box.renew(0.1)
        eventually(lambda: not host.sandboxes())
        with pytest.raises(rollbox.SandboxClosed, match="lease ended"):
            box.resume()
    eventually(lambda: not list(footprint.folder.glob("disk/*/*")))


@pytest.mark.slow
def test_a_plain_pause_keeps_the_microvm_and_stops_its_timeouts(host):
    with started(host) as (box, process), box.spawn("read -r line; echo $line", timeout=scaled(5)) as reader:
        box.pause()
        assert process.alive
        box.resume()
        reader.write("again\n")
        assert reader.wait().stdout == b"again\n"


def test_an_idle_guest_gives_memory_back(host):
    with started(host) as (box, process):
        output(box, "dd if=/dev/zero of=large bs=1M count=32")
        full = private_memory(process.pid)
        assert full > 32 << 20
        output(box, "rm large")
        eventually(lambda: private_memory(process.pid) < full - (20 << 20))


@pytest.mark.parametrize("damage", ["cut", "unseen"])
@pytest.mark.slow
def test_a_damaged_snapshot_is_made_again(new_host, small, damage):
    host = new_host(policy="unpinned")
    with started(host, image=small) as (_, process):
        shown = os.stat(f"/proc/{process.pid}/root/snapshot/state")
    [state] = [
        path for path in Path("/var/cache/microvms").glob("*/*/state") if os.path.samestat(path.stat(), shown)
    ]
    if damage == "cut":
        os.truncate(state.with_name("memory"), 1 << 20)
    else:
        # As a failing disk would, with the size and the time as they were.
        state.write_bytes(os.urandom(shown.st_size))
        os.utime(state, ns=(shown.st_atime_ns, shown.st_mtime_ns))
    with host.sandbox(image=small) as box:
        assert output(box, "echo whole") == "whole"
    assert state.stat().st_mtime_ns != shown.st_mtime_ns
