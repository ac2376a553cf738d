import json
import os
import subprocess
import sys

import pytest

import rollbox
from rollbox.machine.accelerators import inventory, inventory_file
from rollbox.machine.accelerators.inventory_file import Entry, Stored
from rollbox.machine.accelerators.nvml import Memory, Reading, Readings
from rollbox.spec import MIB
from tests.support.gpus import DRIVER, DRIVER_NOT_LOADED, GPU_IS_LOST, UNKNOWN_ERROR, FakeGpus, write

ECS = {
    "DriverVersion": "550.1",
    "GPUIDs": ["GPU-a", "GPU-b"],
    "GPUMemoryMiB": {"GPU-a": 22563},
    "HasVGPU": False,
}


def losses(info):
    return {(each.name, each.device) for each in info.problems if each.name.startswith("gpu-")}


def run(*arguments):
    return subprocess.run([sys.executable, "-m", "rollbox", *arguments], capture_output=True, text=True)


def test_a_sound_machine(host, gpus):
    gpus.add_to_bus(gpus.addresses[0], node=0)
    gpus.add_to_bus("0000:1a:00.1", kind="0x040300")
    gpus.set(0, leaked=7)
    info = host.info()
    facts = {
        "minor": 1,
        "node": 0,
        "pci": gpus.addresses[0],
        "driver": DRIVER,
        "free_mib": 22051,
        "used_mib": 7,
    }
    assert info.gpus[0] == rollbox.Gpu(gpus.uuids[0], 22563, 0, "NVIDIA A10G", **facts)
    assert {"gpu", "gpu-sharing-mps"} <= set(info.capabilities) and not losses(info)
    stored = json.loads(gpus.inventory.read_text())
    assert stored["version"] == 1
    assert [(gpu["uuid"], gpu["memory_mib"]) for gpu in stored["gpus"]] == [
        (uuid, 22563) for uuid in gpus.uuids
    ]


@pytest.mark.filterwarnings("ignore::rollbox.WeakerIsolation")
def test_each_kind_of_loss_is_named_with_its_device(tmp_path, monkeypatch):
    gpus = FakeGpus(tmp_path, count=7).install(monkeypatch)
    flaws = [{"total": f"!{UNKNOWN_ERROR}"}, {"total": 0}, {"total": 400}, {"uuid": f"!{UNKNOWN_ERROR}"}]
    for index, flaw in enumerate([*flaws, {"mig": 1}, {"error": GPU_IS_LOST}]):
        gpus.set(index, **flaw)
    with rollbox.connect() as host:
        info = host.info()
        causes = {each.device: each.cause for each in info.problems if each.device}
        expected = {
            gpus.uuids[0]: "cannot be read (Unknown Error)",
            gpus.uuids[1]: "zero",
            gpus.uuids[2]: "reserve of 471 MiB",
            gpus.addresses[3]: "UUID cannot be read",
            gpus.uuids[4]: "MIG",
            "index 5": "GPU is lost",
        }
        assert causes.keys() == expected.keys() and all(expected[name] in causes[name] for name in causes)
        assert [gpu.memory_mib for gpu in info.gpus] == [None, None, None, None, 22563, None, 22563]
        assert "gpu" in info.capabilities and "gpu-sharing-mps" not in info.capabilities
        with host.sandbox(gpus=4) as box:
            assert [device.index for device in box.devices] == [0, 1, 2, 6]
        for options, words in (({"gpu_memory": "1GiB"}, "unknown memory"), ({"gpus": [4]}, "MIG")):
            with pytest.raises(rollbox.Unsupported, match=words):
                host.sandbox(**options)
    with pytest.raises(rollbox.Unsupported, match=f"strict_devices is on.*{gpus.uuids[0]}"):
        rollbox.connect(settings={"strict_devices": True})
    with (
        rollbox.connect(settings={"strict": True}) as host,
        pytest.raises(rollbox.Unsupported, match="strict"),
    ):
        host.sandbox(gpus=1)


def test_a_python_that_cannot_spawn_into_a_session(host, monkeypatch):
    """As those of conda and uv."""
    spawn = os.posix_spawn

    def without_sessions(*arguments, setsid=False, **options):
        if setsid:
            raise NotImplementedError("setsid unavailable on this platform")
        return spawn(*arguments, **options)

    monkeypatch.setattr(os, "posix_spawn", without_sessions)
    assert {"gpu", "gpu-sharing-mps"} <= set(host.info().capabilities)


def test_a_vgpu_is_given_whole_and_never_shared(host, gpus):
    gpus.set(1, virtualization=2)
    assert "gpu-sharing-mps" not in host.info().capabilities
    with pytest.raises(rollbox.Unsupported, match="is a vGPU"):
        host.sandbox(gpu_memory="1GiB")
    host.sandbox(gpus=2).close()


@pytest.mark.slow
def test_a_gpu_that_has_gone_is_missed_until_that_is_accepted(host, gpus):
    assert not losses(host.info())
    write(gpus.state / "count", 1)
    for _ in range(2):
        assert losses(host.info()) == {("gpu-missing", gpus.uuids[1])}
    checks = json.loads(run("host", "check", "--no-boot", "--json").stdout)["checks"]
    assert [gpus.uuids[1] in each["detail"] for each in checks if each["name"] == "gpu-missing"] == [True]
    shown = run("host", "devices", "--accept").stdout
    assert f"{gpus.uuids[0]}, NVIDIA A10G, 22563 MiB: free" in shown and gpus.uuids[1] not in shown
    assert losses(host.info()) == {("gpu-missing", gpus.addresses[1])}


def test_a_corrupt_file_is_named_and_kept_and_the_gpus_still_work(host, gpus):
    gpus.inventory.write_text('{"version": 1, "gpus": [{"uu')
    with pytest.warns(rollbox.WeakerIsolation, match=f"cannot read the GPU inventory {gpus.inventory}"):
        host.sandbox(gpus=1).close()
    assert losses(host.info()) == {("gpu-inventory", "")}
    assert gpus.inventory.read_text().endswith('"uu')


def test_the_file_of_ecs_is_the_last_inventory_until_there_is_ours(host, gpus):
    write(
        gpus.root / "var/lib/ecs/gpu/nvidia-gpu-info.json",
        json.dumps(ECS | {"GPUIDs": [*gpus.uuids, "GPU-a"]}),
    )
    [cause] = [each.cause for each in host.info().problems if each.device]
    assert cause.startswith("GPU-a, with 22563 MiB, was in the last inventory")


def test_a_driver_that_is_not_loaded_and_one_that_is_not_there(host, gpus, tmp_path, monkeypatch):
    write(gpus.state / "count", f"!{DRIVER_NOT_LOADED}")
    with pytest.raises(rollbox.Unsupported, match="Driver Not Loaded"):
        host.sandbox(gpus=1)
    assert losses(host.info()) == {("gpu-driver", ""), *(("gpu-missing", each) for each in gpus.addresses)}
    write(gpus.state / "count", 2)
    host.sandbox(gpus=1).close()

    monkeypatch.delenv("LD_LIBRARY_PATH")
    settings = {"device_root": tmp_path, "gpu_inventory": tmp_path / "none", "strict_devices": True}
    with rollbox.connect(settings=settings) as plain:
        with pytest.raises(rollbox.Unsupported, match="no NVIDIA driver is installed"):
            plain.sandbox(gpus=1)
        assert not losses(info := plain.info()) and not info.gpus and "gpu" not in info.capabilities
        assert plain.sandbox().exec("true").exit_code == 0


def test_an_inherited_cuda_visible_devices_holds(host, gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert [gpu.uuid for gpu in host.info().gpus] == gpus.uuids[1:] and not losses(host.info())
    assert host.sandbox(gpus=1).devices[0].id == gpus.uuids[1]
    with pytest.raises(rollbox.InvalidInput, match="no GPU is '0'"):
        host.sandbox(gpus=[0])


def judged(uuids, last=(), mib=1000, **env):
    gpus = [
        Reading(n, uuid, minor=n, pci=f"p{n}", memory=Memory(mib * MIB, 0)) for n, uuid in enumerate(uuids)
    ]
    return inventory.judge(Readings("1", tuple(gpus)), [], Stored(1, tuple(last)), env)


@pytest.mark.parametrize(
    ("setting", "indices", "is_loud"),
    [
        ("2, 0", [2, 0], 0),
        ("GPU-b", [2], 0),
        ("", [], 0),
        ("0,-1,1", [0], 0),
        ("1,7,0", [1], 1),
        ("GPU-a", [], 1),
    ],
)
def test_cuda_visible_devices_is_read_as_cuda_reads_it(setting, indices, is_loud):
    found = judged(["GPU-a1", "GPU-a2", "GPU-b1"], CUDA_VISIBLE_DEVICES=setting)
    assert ([gpu.index for gpu in found.gpus], len(found.losses), len(found.stored.gpus)) == (
        indices,
        is_loud,
        3,
    )


def test_other_gpus_in_the_same_number_are_no_loss_but_smaller_ones_are():
    last = [Entry("GPU-a", 1000, pci="p0"), Entry("GPU-b", 1000, pci="p1")]
    assert not judged(["GPU-c", "GPU-d"], last).losses
    assert [each.device for each in judged(["GPU-c"], last).losses] == ["GPU-b"]
    shrunk = judged(["GPU-a", "GPU-b"], last, mib=900)
    assert [each.name for each in shrunk.losses] == ["gpu-shrunk"] * 2
    assert judged(["GPU-a", "GPU-b"], shrunk.stored.gpus, mib=900).losses == shrunk.losses


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_older_files_and_those_of_ecs_load(tmp_path, encoding):
    for fields, expected in (
        (ECS, [("GPU-a", 22563), ("GPU-b", None)]),
        ({"DriverVersion": "396.44", "GPUIDs": ["id1"]}, [("id1", None)]),
        ({"GPUIDs": None}, []),
        (ECS | {"GPUMemoryMiB": {"GPU-a": 22563.0, "GPU-b": None}}, [("GPU-a", 22563), ("GPU-b", None)]),
        ({"version": 1, "gpus": [{"uuid": "GPU-a"}]}, [("GPU-a", None)]),
    ):
        (tmp_path / "a").write_text(f"\n{json.dumps(fields, indent=1)}\n\n", encoding, newline="\r\n")
        assert [(gpu.uuid, gpu.memory_mib) for gpu in inventory_file.load(tmp_path / "a").gpus] == expected


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"[]",
        b"{}",
        b"\xff\x00",
        b'{"GPUIDs": 3}',
        b'{"version": 2, "gpus": 0}',
        pytest.param(b'{"a":' * 9999, id="deep"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, content):
    (tmp_path / "a").write_bytes(content)
    words = "later release" if b"version" in content else ""
    with pytest.raises(rollbox.InvalidInput, match=f"GPU inventory {tmp_path}/a: .*{words}"):
        inventory_file.load(tmp_path / "a")
