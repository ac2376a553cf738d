"""Puts guest-agent/gvisor/stat.c into the sandboxes of a gVisor that needs it."""

import re

from rollbox.guest.binaries import stat_library_path
from rollbox.isolation import rootfs
from rollbox.isolation.plan import Plan
from rollbox.machine.spawning import run_program

_FIRST_GOOD = "20231106"
_STAGED, _LIBRARY = f"{rootfs.STAGE}/old-gvisor", "/sys/gvisor-stat.so"


def is_old(program: str) -> bool:
    """Releases are named by their dates. A build that has none is taken to be recent."""
    date = re.search(r"\b20\d{6}\b", run_program([program, "--version"])[1])
    return bool(date and date[0] < _FIRST_GOOD)


def stage(plan: Plan) -> None:
    for top in (f"{_STAGED}/top", f"{_STAGED}/view/{rootfs.VIEW}"):
        plan.make_path(f"{top}/etc")
        plan.create(f"{top}/etc/ld.so.preload", f"{_LIBRARY}\n")
    with open(stat_library_path(), "rb") as library:
        plan.create(f"{_STAGED}/library", library.read(), 0o555)


def with_preload(layout: rootfs.Layout) -> rootfs.Layout:
    """As the lowest layer, so that it is in no fork or checkpoint, and an image's own file wins."""
    first, *others = layout.overlays
    lowest = f"{_STAGED}/view" if (rootfs.VIEW, "/") in first.views else f"{_STAGED}/top"
    return rootfs.Layout((rootfs.Overlay((*first.lowers, lowest), first.views), *others), layout.binds)


def add_library(plan: Plan) -> None:
    plan.create(f"{rootfs.SCRATCH}{_LIBRARY}")
    plan.bind(f"{_STAGED}/library", f"{rootfs.SCRATCH}{_LIBRARY}")
