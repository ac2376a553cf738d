"""The accelerators on the PCI bus, whatever their drivers say."""

import contextlib
import os
from pathlib import Path

from msgspec import Struct

from rollbox.machine.accelerators.files import attribute

_NVIDIA = 0x10DE
_DISPLAY_CLASSES = (0x0300, 0x0302)


class Function(Struct, frozen=True):
    address: str
    device: int
    kind: int
    node: int | None
    driver: str


def numa_node(device: Path) -> int | None:
    """The kernel says -1 where the firmware has not told it."""
    return int(text) if (text := attribute(device, "numa_node")).isdecimal() else None


def of_vendor(root: str, vendor: int) -> list[Function]:
    found = []
    for path in sorted(Path(root, "sys/bus/pci/devices").glob("*")):
        # A virtual function is a part of a device that is counted already.
        if attribute(path, "vendor") == f"{vendor:#06x}" and not (path / "physfn").exists():
            driver = os.path.basename(os.readlink(path / "driver")) if (path / "driver").is_symlink() else ""
            with contextlib.suppress(ValueError):
                device, kind = (
                    int(attribute(path, "device") or "0", 16),
                    int(attribute(path, "class"), 16) >> 8,
                )
                found.append(Function(path.name, device, kind, numa_node(path), driver))
    return found


def nvidia_gpus(root: str) -> list[Function]:
    """Without their sound devices, and without NVSwitches."""
    return [each for each in of_vendor(root, _NVIDIA) if each.kind in _DISPLAY_CLASSES]
