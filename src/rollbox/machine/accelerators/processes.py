"""Tells whose a process on a GPU is, from the machine's /proc. Nothing here relies on what a workload says."""

import contextlib
import fcntl
import os
import re
import signal

from rollbox.machine import syscalls
from rollbox.machine.accelerators.files import attribute

_NS_GET_PARENT = 0xB702


def namespaces(pid: int) -> list[int]:
    """The inodes of its PID namespace and of those above, as far as this process may look."""
    found = []
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        fd = os.open(f"/proc/{pid}/ns/pid", os.O_RDONLY)
        while True:
            stack.callback(os.close, fd)
            found.append(os.fstat(fd).st_ino)
            fd = fcntl.ioctl(fd, _NS_GET_PARENT)
    return found


def kill(pid: int, namespace: int) -> None:
    """Only if the number is still that of a process in the namespace."""
    with contextlib.suppress(OSError), open(syscalls.pidfd_open(pid), "rb") as handle:
        if namespace in namespaces(pid):
            syscalls.pidfd_signal(handle.fileno(), signal.SIGKILL)


def tag(pid: int) -> str | None:
    """The agent marks each command's tree with a value of RLIMIT_LOCKS."""
    match = re.search(r"^Max file locks +\S+ +(\S+)", attribute(f"/proc/{pid}/limits"), re.MULTILINE)
    return match[1] if match else None


def find(namespace: int, inner_pid: int) -> int | None:
    """The machine's number for a process of a sandbox."""
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if os.stat(f"/proc/{name}/ns/pid").st_ino == namespace and re.search(
                rf"^NSpid:.*\t{inner_pid}$", attribute(f"/proc/{name}/status"), re.MULTILINE
            ):
                return int(name)
    return None
