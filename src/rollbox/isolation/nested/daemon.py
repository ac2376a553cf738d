"""The command that starts a sandbox's Docker daemon. Pure functions."""

import functools
import json
import re
from collections.abc import Sequence
from importlib import resources
from urllib.parse import urlsplit

from rollbox.images.reference import DEFAULT_REGISTRY, normal_registry
from rollbox.isolation.network.addresses import HOST_NAME
from rollbox.machine.attachment import Attachment
from rollbox.settings import Settings

NOT_INSTALLED = 3
"""The command's exit code if the image lacks a program."""


@functools.cache
def _script() -> str:
    return resources.files(__package__).joinpath("start.sh").read_text()


def _from_inside(address: str) -> str:
    return re.sub(r"^(localhost|127\.0\.0\.1)(?=$|[:/])", HOST_NAME, address)


def mirror_flags(mirrors: Sequence[str], insecure: Sequence[str]) -> list[str]:
    """Docker has mirrors only for Docker Hub."""
    flags, plain = [], [*map(_from_inside, insecure)]
    for entry in mirrors:
        registry, _, mirror = (part.strip() for part in entry.rpartition("="))
        if normal_registry(registry or DEFAULT_REGISTRY) != DEFAULT_REGISTRY:
            continue
        url = urlsplit(mirror if "://" in mirror else f"//{mirror}")
        address = _from_inside(url.netloc)
        scheme = url.scheme or ("http" if address != url.netloc or address in plain else "https")
        flags.append(f"--registry-mirror={scheme}://{address}{url.path}")
        plain += [address] * (scheme == "http")
    return flags + [f"--insecure-registry={address}" for address in dict.fromkeys(plain)]


def _for_sed(text: str) -> str:
    return re.sub(r"[\\&|]", r"\\\g<0>", text)


def _device_edits(devices: Attachment | None) -> tuple[str, str]:
    """What goes at the end of a container's mounts, and at the start of its variables."""
    if not devices:
        return "", ""
    # A container has the real /sys, and a /dev/shm of its own.
    binds = [each.target for each in devices.binds if not each.target.startswith(("/sys/", "/dev/shm"))]
    paths = [*(node.target for node in devices.nodes), *devices.covers, *binds, *dict(devices.links)]
    outermost = [path for path in paths if not any(path.startswith(f"{cover}/") for cover in devices.covers)]
    mounts = (
        {"destination": path, "source": path, "type": "bind", "options": ["rbind"]} for path in outermost
    )
    return (
        _for_sed("".join(f",{json.dumps(mount)}" for mount in mounts)),
        _for_sed(
            "".join(f"{json.dumps(f'{name}={value}')}," for name, value in devices.env if name != "PATH")
        ),
    )


def command(settings: Settings, cgroup_version: int, devices: Attachment | None) -> list[str]:
    flags = mirror_flags(settings.registry_mirrors, settings.insecure_registries)
    return ["/bin/sh", "-c", _script(), "start-docker", str(cgroup_version), *_device_edits(devices), *flags]
