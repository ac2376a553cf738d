"""What a host has on this machine, seen from outside: through /proc, /sys and its folder alone."""

import contextlib
import os
import re
import signal
from pathlib import Path
from typing import NamedTuple


class Task(NamedTuple):
    """The start time tells a process from a later one with its pid."""

    pid: int
    started: int

    def read(self, name):
        with contextlib.suppress(OSError):
            return Path(f"/proc/{self.pid}/{name}").read_text(errors="replace")
        return ""

    @property
    def command(self):
        return self.read("cmdline").replace("\0", " ").strip()

    @property
    def parent(self):
        return int((_stat(self.pid) or [0, 0])[1])

    @property
    def alive(self):
        fields = _stat(self.pid)
        return bool(fields) and int(fields[19]) == self.started and fields[0] != "Z"

    def signal(self, number=signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            if self.alive:
                os.kill(self.pid, number)


def _stat(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
    return []


def _children_by_parent():
    children = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        if (fields := _stat(pid)) and fields[0] != "Z":
            children.setdefault(int(fields[1]), []).append(Task(pid, int(fields[19])))
    return children


def descendants(pid, without=()):
    children, found, parents = _children_by_parent(), set(), [pid]
    while parents:
        for task in children.get(parents.pop(), ()):
            if task not in without:
                found.add(task)
                parents.append(task.pid)
    return found


def topmost(tasks):
    pids = {task.pid for task in tasks}
    return [task for task in tasks if task.parent not in pids]


def cgroup_directories(pid):
    """By controller. The one of cgroup v2 has the empty name."""
    with contextlib.suppress(OSError):
        rows = [line.split(":", 2) for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines()]
        return {
            name: Path("/sys/fs/cgroup", names, path.lstrip("/"))
            for _, names, path in rows
            for name in names.split(",")
        }
    return {}


class Footprint:
    """Made before the host is opened. It takes every later child of this process for the host's."""

    elsewhere = staticmethod(lambda without: set())
    """For a driver whose hosts' processes are not children of this one."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self._earlier = descendants(os.getpid()) | self.elsewhere(())
        self._links = set(os.listdir("/sys/class/net"))
        self._tasks = set()
        self._cgroups = set()

    def processes(self):
        """Also remembers them and their cgroups, so that one that is orphaned later still counts."""
        self._tasks |= descendants(os.getpid(), self._earlier) | self.elsewhere(self._earlier)
        self._tasks = {task for task in self._tasks if task.alive}
        for task in self._tasks:
            for directory in cgroup_directories(task.pid).values():
                if own := re.match(r".*?/rollbox-[0-9a-f]{12}[^/]*", str(directory)):
                    self._cgroups.add(own[0])
        return set(self._tasks)

    def cgroups(self):
        return {directory for top in self._cgroups for directory, _, _ in os.walk(top)}

    def mounts(self):
        loops = [
            path.read_text() for path in Path("/sys/block").glob("loop*/loop/backing_file") if path.exists()
        ]
        lines = Path("/proc/self/mountinfo").read_text().splitlines()
        return {line for line in (*loops, *lines) if str(self.folder) in line}

    def files(self):
        """Lock files are shared by all engines, hold nothing, and stay."""
        paths = (path for name in ("runtime", "disk") for path in (self.folder / name).glob("*"))
        return {str(path) for path in paths if path.suffix != ".lock"}

    def leftovers(self):
        found = {
            "processes": {f"{task.pid} {task.command}" for task in self.processes()},
            "cgroups": self.cgroups(),
            "mounts": self.mounts(),
            "links": set(os.listdir("/sys/class/net")) - self._links,
            "files": self.files(),
        }
        return {kind: each for kind, each in found.items() if each}

    def assert_clean(self):
        leftovers = self.leftovers()
        assert not leftovers, leftovers
        return True
