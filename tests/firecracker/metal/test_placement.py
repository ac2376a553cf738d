"""Where threads and pages are, as /proc tells it."""

import contextlib
import json
import socket
from pathlib import Path

import pytest

import rollbox
from tests.firecracker.support import guest_pages, started, threads
from tests.support.timing import eventually
from tests.support.workloads import output

NODES = {0: (0, 1, 2, 3), 1: (4, 5, 6, 7)}


def assert_on_its_node(box, process):
    assert set(box.placement.cpus) <= set(NODES[box.placement.node])
    assert set(guest_pages(process.pid)) == {box.placement.node}


@pytest.mark.parametrize(
    "policy", ["core-sibling", "core-pool", pytest.param("thread", marks=pytest.mark.slow)]
)
def test_threads_and_memory_are_where_the_policy_says(new_host, small, policy):
    host, cpus = new_host(policy=policy), 2 if policy == "thread" else 1
    with started(host, image=small, cpus=cpus) as first, started(host, image=small, cpus=cpus) as second:
        assert {first[0].placement.node, second[0].placement.node} == set(NODES)
        for box, process in (first, second):
            output(box, "cat /bin/ls > /dev/null")
            found, placement = threads(process.pid), box.placement
            assert [found.pop(f"fc_vcpu {index}") for index in range(cpus)] == [
                (cpu,) for cpu in placement.cpus
            ]
            assert {"firecracker", "fc_api"} <= set(found)
            assert set(found.values()) == {placement.vmm_cpus or placement.cpus}
            assert_on_its_node(box, process)


@pytest.mark.slow
def test_a_shared_microvm_stays_on_its_node_and_off_reserved_cores(new_host, small):
    host = new_host()
    with started(host, image=small) as (box, process):
        assert set(threads(process.pid).values()) == {NODES[box.placement.node]}
        assert_on_its_node(box, process)
        others = [host.sandbox(image=small, reserve="core", isolation="container") for _ in NODES]
        [taken] = [each.placement.cpus[0] for each in others if each.placement.node == box.placement.node]
        assert all(taken not in cpus for cpus in threads(process.pid).values())


def pages_file(node, name):
    return Path(f"/sys/devices/system/node/node{node}/hugepages/hugepages-2048kB/{name}_hugepages")


def free_pages():
    return [int(pages_file(node, "free").read_text()) for node in NODES]


@pytest.fixture
def huge_pages():
    """Enough on each node for one small guest, and not for two."""
    with contextlib.ExitStack() as stack:
        for node in NODES:
            stack.callback(pages_file(node, "nr").write_text, "0")
            pages_file(node, "nr").write_text("80")
        assert free_pages() == [80, 80]
        yield


@pytest.mark.slow
def test_huge_pages_are_counted_on_each_node_and_running_out_affects_one_sandbox(huge_pages, new_host, small):
    host = new_host(huge_pages=True, memory="32MiB")
    with started(host, image=small) as (box, process):
        assert_on_its_node(box, process)
        assert 80 - free_pages()[box.placement.node] == guest_pages(process.pid)[box.placement.node] == 53
        box.write("kept", "kept")
        with box.fork()[0] as fork:
            assert free_pages() == [27, 27]
            with pytest.raises(rollbox.Busy, match=r"needs 53 huge pages, and node \d has 27 free. Fix: "):
                host.sandbox(image=small)
            assert output(fork, "cat kept") == output(box, "cat kept") == "kept"
    eventually(lambda: free_pages() == [80, 80])


@pytest.mark.slow
def test_rate_limits_reach_the_devices_and_hold(new_host, small):
    host = new_host(disk_bandwidth="1MiB", disk_iops=5000, network_bandwidth="1MiB")
    with started(host, image=small, disk="16MiB") as (box, process), socket.socket(socket.AF_UNIX) as api:
        api.connect(f"/proc/{process.pid}/root/api.sock")
        api.sendall(b"GET /vm/config HTTP/1.1\r\n\r\n")
        devices = json.loads(api.recv(1 << 16).partition(b"\r\n\r\n")[2])
        limiters = [drive["rate_limiter"] for drive in devices["drives"]]
        limiters += [devices["network-interfaces"][0][f"{way}_rate_limiter"] for way in ("rx", "tx")]
        rates = [each["bandwidth"]["size"] * 1000 / each["bandwidth"]["refill_time"] for each in limiters]
        assert rates == pytest.approx([1 << 20] * 4, rel=0.001)
        # Direct, since the overlay ignores fsync. A limit only slows it, so a slow machine cannot fail this.
        result = box.exec("dd if=/dev/zero of=large bs=64k count=48 oflag=direct")
        assert (result.exit_code, result.seconds > 2) == (0, True), result
