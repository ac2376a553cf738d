import json
import shutil

import pytest

import rollbox
from tests.support.gpus import make_node, write

VARIABLE = "AWS_NEURON_VISIBLE_DEVICES"
# It keeps each container's config, and is runc otherwise.
RUNTIME = """#!/bin/sh
for word; do [ "$last" = --bundle ] && {{ cat "$word/config.json"; echo; }} >> {log}; last=$word; done
exec {runc} "$@"
"""


@pytest.fixture
def root(tmp_path, monkeypatch):
    """Four devices with two cores each, and no runtime yet."""
    for index in range(4):
        make_node(tmp_path / f"dev/neuron{index}")
        write(tmp_path / f"sys/class/neuron_device/neuron{index}/core_count", 2)
    write(tmp_path / "sys/devices/virtual/dmi/id/product_name", "inf2.24xlarge")
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("ROLLBOX_DEVICE_ROOT", str(tmp_path))
    monkeypatch.setenv("ROLLBOX_QUEUE_TIMEOUT", "0.05")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    return tmp_path


@pytest.fixture
def host(root, monkeypatch):
    if not (runc := shutil.which("runc")):
        pytest.skip("needs Debian's runc")
    (root / "configs").touch()
    (root / "configs").chmod(0o666)
    write(root / "bin/neuron", RUNTIME.format(log=root / "configs", runc=runc))
    (root / "bin/neuron").chmod(0o755)
    monkeypatch.setenv("ECS_ENABLE_INF_SUPPORT", "true")
    with rollbox.connect() as host:
        yield host


def shown(box):
    return box.exec(f"echo /dev/neuron* ${VARIABLE} $NEURON_RT_VISIBLE_CORES").stdout.decode().strip()


def test_only_the_sandbox_that_sets_the_variable_runs_under_the_runtime(host, root):
    with host.sandbox(env={VARIABLE: "2, 1"}) as box, host.sandbox() as plain:
        assert (box.isolation, shown(box)) == ("neuron", "/dev/neuron1 /dev/neuron2 1,2")
        assert box.exec("head -c 1 /dev/neuron1").stdout == b"\0"
        system = box.exec("ls /sys/class/neuron_device; cat /sys/devices/virtual/dmi/id/product_name")
        assert system.stdout.split() == [b"neuron1", b"neuron2", b"inf2.24xlarge"]
        assert (plain.isolation, shown(plain)) == ("container", "/dev/neuron*")
        [config] = map(json.loads, (root / "configs").read_text().splitlines())
        assert f"{VARIABLE}=1,2" in config["process"]["env"]
        for options in ({"env": {VARIABLE: "ALL"}}, {"env": {VARIABLE: "1"}}, {"neuron_devices": 2}):
            with pytest.raises(rollbox.Busy):
                host.sandbox(**options)
        with pytest.raises(rollbox.InvalidInput, match="at most 0 beside"):
            box.fork(1)
        with pytest.raises(rollbox.InvalidInput, match="cannot ask for others"):
            plain.fork(1, env={VARIABLE: "0"})
    assert len(host.sandbox(env={VARIABLE: "ALL"}).devices) == 4


def test_cores_are_given_one_by_one(host):
    one, other, pair = (
        host.sandbox(neuron_cores=1),
        host.sandbox(neuron_cores=1),
        host.sandbox(neuron_cores=2),
    )
    assert [*map(shown, (one, other, pair))] == ["/dev/neuron0 0 0", "/dev/neuron0 0 1", "/dev/neuron1 1 0-1"]
    assert other.devices == (rollbox.Device("neuron", "neuron0", 0, cores=(1,)),)
    one.close()
    info = host.info()
    assert [each.free_cores for each in info.neuron] == [1, 0, 2, 2] and "neuron" in info.capabilities


def test_bad_requests(host):
    for words, options in (
        ("names '4': give ALL, or some of 0,1,2,3", {"env": {VARIABLE: "4"}}),
        ("names ''", {"env": {VARIABLE: ""}}),
        ("the most is neuron_devices=4", {"neuron_devices": 5}),
        ("the most is neuron_cores=2", {"neuron_cores": 3}),
        ("only one of", {"neuron_cores": 1, "env": {VARIABLE: "0"}}),
        (
            "isolation='container' would run it without them",
            {"env": {VARIABLE: "0"}, "isolation": "container"},
        ),
    ):
        with pytest.raises(rollbox.InvalidInput, match=words):
            host.sandbox(**options)


@pytest.mark.parametrize(
    ("settings", "name", "words"),
    [({}, "neuron-off", "support is off"), ({"neuron": True}, "neuron-runtime", "runtime")],
)
def test_nothing_runs_without_its_device(root, settings, name, words):
    (root / "dev/neuron3").unlink()
    with rollbox.connect(settings=settings) as host:
        with pytest.raises(rollbox.Unsupported, match=words):
            host.sandbox(env={VARIABLE: "0"})
        info = host.info()
    assert {(name, ""), ("neuron-missing", "neuron3")} <= {(each.name, each.device) for each in info.problems}
    assert len(info.neuron) == 3 and "neuron" not in info.capabilities


def test_inherited_cores_narrow_the_devices(root, monkeypatch):
    with rollbox.connect() as host:
        for setting, indices in (("1-5", [1, 2]), ("6,7", [3]), ("", [])):
            monkeypatch.setenv("NEURON_RT_VISIBLE_CORES", setting)
            assert [each.index for each in host.info().neuron] == indices
