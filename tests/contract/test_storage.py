"""`mounts=` and `disk=`."""

import os

import pytest

import rollbox
from tests.contract.hosts import ISOLATION
from tests.support.workloads import exists, output


@pytest.fixture
def data(tmp_path):
    (folder := tmp_path / "odd, name").mkdir()
    (folder / "sub").mkdir()
    (folder / "sub/file").write_text("original")
    return folder


def test_a_read_only_mount_cannot_be_changed(host, data):
    with host.sandbox(mounts=[f"{data}:/mnt/data"]) as box:
        assert box.read("/mnt/data/sub/file") == b"original"
        for change in ("echo x > sub/file", "touch new", "rm sub/file", "chmod 777 sub"):
            assert b"Read-only" in box.exec(change, cwd="/mnt/data").stderr
        assert output(box, "ls -A /mnt/data/..") == "data"


@pytest.mark.parametrize("disk", [None, "16MiB"])
@pytest.mark.every_kernel
def test_a_copy_on_write_mount_changes_for_one_sandbox(host, data, disk):
    mounts = [rollbox.Mount(str(data), "/workspace", "cow")]
    with host.sandbox(mounts=mounts, disk=disk) as box, host.sandbox(mounts=mounts) as other:
        assert (
            output(box, "echo ' changed' >> sub/file; cat sub/file; rm -r sub; mkdir sub; ls sub")
            == "original changed"
        )
        assert other.read("sub/file") == b"original"
    assert (data / "sub/file").read_text() == "original"


def test_a_cache_is_shared_and_outlasts_its_sandboxes(host, data):
    if ISOLATION == "firecracker":
        with pytest.raises(rollbox.Unsupported, match=r"as cache: .*Fix: "):
            host.sandbox(mounts=[f"{data}:/cache:cache"])
        return
    with (
        host.sandbox(mounts=[f"{data}:/cache:cache"]) as box,
        host.sandbox(mounts=[f"{data}:/c:cache"]) as other,
    ):
        box.write("/cache/sub/new", "shared")
        assert other.read("/c/sub/new") == b"shared"
        box.exec("cd /cache; cp /bin/true a; chmod 4755 a; install -m 2755 /bin/true b; mknod c c 1 3")
    assert (data / "sub/new").read_text() == "shared"
    assert (data / "sub/new").stat().st_uid == os.geteuid()
    assert not [path for path in data.iterdir() if path.stat().st_mode & 0o6000 or path.is_char_device()]


def test_mounts_nest_in_any_order(host, data):
    with host.sandbox(mounts=[f"{data}/sub:/m/inner", f"{data}:/m:cow"]) as box:
        assert output(box, "cat /m/inner/file /m/sub/file") == "originaloriginal"
    assert not (data / "inner").exists()


def test_the_operator_lists_what_may_be_mounted(new_host, data):
    (data / "sub/way-out").symlink_to(data)
    (data / "subway").mkdir()
    host = new_host(mounts=[str(data / "sub")])
    for source in (data, data / "sub/..", data / "sub/way-out", data / "subway"):
        with pytest.raises(rollbox.InvalidInput, match="setting mounts"):
            host.sandbox(mounts=[f"{source}:/m"])
    with host.sandbox(mounts=[f"{data}/sub:/m"]) as box:
        assert exists(box, "/m/file")
        assert not exists(box, "/m/way-out/sub")


def test_a_bad_mount_is_named(host, data):
    for mount in (
        f"{data}/missing:/m",
        f"{data}/sub/file:/m",
        f"{data}:/etc/passwd",
        f"{data}:/etc/passwd/x",
    ):
        with pytest.raises(rollbox.InvalidInput, match="cannot mount"):
            host.sandbox(mounts=[mount])


def test_a_disk_holds_more_than_the_memory(host):
    with host.sandbox(memory="32MiB", disk="128MiB") as box:
        output(box, "head -c 48M /dev/zero > a; head -c 16M /dev/zero > /tmp/b")
        assert 64 << 20 <= box.usage().disk < 80 << 20
        assert output(box, "cat a /tmp/b | wc -c") == str(64 << 20)


@pytest.mark.every_kernel
def test_a_disk_is_a_limit_and_the_sandbox_outlives_it(host, gaps):
    with host.sandbox(disk="16MiB") as box:
        result = box.exec("for i in $(seq 100); do head -c 4M /dev/zero > f$i || exit; sleep 0.03; done")
        if "polled-disk" in gaps:
            assert result.status == "killed"
        else:
            assert b"No space left" in result.stderr
            assert box.usage().disk <= 16 << 20
        assert output(box, "rm f*; echo alive > again; cat again") == "alive"


def test_a_command_is_not_killed_for_what_the_last_one_wrote(host):
    with host.sandbox(disk="8MiB") as box:
        box.exec("head -c 6M /dev/zero | tee a > b; sleep 0.25; head -c 1M /dev/zero > c")
        assert output(box, "sleep 0.3; rm -f a b c; echo alive") == "alive"


def test_a_disk_that_the_machine_has_no_room_for_is_refused(host):
    with pytest.raises(rollbox.Busy, match="no room"):
        host.sandbox(disk="16000GiB")
