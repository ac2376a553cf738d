"""Debian's Docker, as an image for `nested=`: the `host` image, with the programs that were only unpacked."""

import os
import shutil

import pytest

from tests.support.shell_image import shell_image

PROGRAMS = ("dockerd", "containerd", "containerd-shim-runc-v2", "runc", "docker-proxy", "docker")
NAME = "with-docker"
SHELL = "/opt/shell.tar"
"""`docker load -i` makes the image `shell` of it, which has sh and a few other programs."""


def docker_image(host, folder):
    """The image's name. It skips the test where there can be no nested Docker."""
    if "nested" not in host.info(devices=False).capabilities:
        pytest.skip("nested= needs root")
    if missing := [name for name in (*PROGRAMS, "iptables") if not shutil.which(name)]:
        pytest.skip(f"needs Debian's docker.io and iptables: there is no {missing[0]}")
    if not host.images.get(NAME):
        with host.sandbox(memory="2GiB") as box:
            for name in PROGRAMS:
                if not (path := os.path.realpath(shutil.which(name))).startswith("/usr/"):
                    box.upload(path, f"/usr/local/bin/{name}")
            box.upload(shell_image(Env=["PATH=/bin"]).save(folder / "shell.tar", "shell:latest"), SHELL)
            box.checkpoint(name=NAME)
    return NAME
