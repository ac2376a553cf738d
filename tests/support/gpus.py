"""A machine with GPUs, without the hardware: a compiled NVML, an MPS control program, sysfs and device nodes."""

import functools
import os
import shutil
import stat
import subprocess
import tempfile
import uuid
from pathlib import Path

_HERE = Path(__file__).parent
GPU_IS_LOST, UNKNOWN_ERROR, DRIVER_NOT_LOADED = 15, 999, 9
DRIVER = "580.65.06"


@functools.cache
def _library():
    if not shutil.which("gcc"):
        import pytest

        pytest.skip("the stand-in for NVML needs gcc")
    with tempfile.TemporaryDirectory() as folder:
        command = ["gcc", "-shared", "-fPIC", "-Wall", "-o", f"{folder}/out", _HERE / "nvml.c", "-ldl"]
        subprocess.run(command, check=True)
        return Path(folder, "out").read_bytes()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_name("draft").write_text(str(content))
    path.with_name("draft").replace(path)


def make_node(path):
    """It acts as /dev/zero does. Where no node can be made or opened, it is a link to that."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.mknod(path, stat.S_IFCHR, os.stat("/dev/zero").st_rdev)
        path.chmod(0o666)
        path.open("rb").close()
    except PermissionError:
        path.unlink(missing_ok=True)
        path.symlink_to("/dev/zero")


class FakeGpus:
    """`env` gives the machine to a process, and `install` to this one. Minor numbers run against the indices."""

    def __init__(self, folder, count=2, memory_mib=23034, reserved_mib=471, nodes=None):
        self.root = Path(folder) / "gpus"
        self.state = self.root / "state"
        self.uuids = [f"GPU-{uuid.uuid4()}" for _ in range(count)]
        self.minors = list(reversed(range(count)))
        self.addresses = [f"0000:{0x1A + index:02x}:00.0" for index in range(count)]
        self.inventory = self.root / "inventory.json"
        self._tag = os.urandom(2).hex()
        for name, value in {"count": count, "driver": DRIVER, "tag": self._tag}.items():
            write(self.state / name, value)
        for index in range(count):
            self.set(
                index, uuid=self.uuids[index], name="NVIDIA A10G", minor=self.minors[index], bus=0x1A + index
            )
            self.set(index, total=memory_mib, reserved=reserved_mib, virtualization=1)
            self.add_to_bus(self.addresses[index], node=nodes[index] if nodes else -1)
        for name in (*self.minors, "ctl", "-uvm", "-uvm-tools"):
            make_node(self.root / f"dev/nvidia{name}")
        for folder in ("lib", "bin"):
            (self.root / "usr" / folder).mkdir(parents=True)
        for name in ("libnvidia-ml", "libcuda"):
            (self.root / f"usr/lib/{name}.so.{DRIVER}").write_bytes(_library())
            (self.root / f"usr/lib/{name}.so.1").symlink_to(f"{name}.so.{DRIVER}")
        shutil.copy(_HERE / "mps_control.sh", self.root / "usr/bin/nvidia-cuda-mps-control")
        self.settings = {"device_root": str(self.root), "gpu_inventory": str(self.inventory)}
        self.env = {f"ROLLBOX_{name.upper()}": value for name, value in self.settings.items()} | {
            "LD_LIBRARY_PATH": str(self.root / "usr/lib"),
            "PATH": f"{self.root}/usr/bin:{os.environ['PATH']}",
        }

    def install(self, monkeypatch):
        for name in ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"):
            monkeypatch.delenv(name, raising=False)
        for name, value in self.env.items():
            monkeypatch.setenv(name, value)
        return self

    def set(self, index, **facts):
        """nvml.c has the facts. `leaked` is MiB that no process holds, and `xid` reports that error."""
        for name, value in facts.items():
            write(self.state / str(index) / name, value)

    def add_to_bus(self, address, node=-1, vendor="0x10de", device="0x2237", kind="0x030200"):
        for name, value in {"vendor": vendor, "device": device, "class": kind, "numa_node": node}.items():
            write(self.root / "sys/bus/pci/devices" / address / name, f"{value}\n")

    def allocate(self, mib, seconds=100000):
        """A command that holds memory on the first GPU that it can open, prints `ready`, and waits."""
        script = f"""
            set -e -- /dev/nvidia[0-9]*; exec 3<> "$1"; sleep {seconds} &
            [ "$CUDA_MPS_PIPE_DIRECTORY" ] && kind=m || kind=c
            printf %s "{self._tag}:${{1#/dev/nvidia}}:{mib}:$kind" > /proc/$$/comm; echo ready; wait
        """
        return ["sh", "-c", script]

    def mps_log(self, event):
        """The words of each `start`, `quit` or `terminate`. Only a client that still lives can be terminated."""
        path = self.state / "mps.log"
        lines = [line.split() for line in path.read_text().splitlines()] if path.exists() else []
        return [words[1:] for words in lines if words[0] == event]

    def terminated(self):
        """The MiB that each such client held."""
        return [int(name.split(":")[2]) for (name,) in self.mps_log("terminate")]
