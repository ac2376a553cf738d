"""Calls that `os` lacks in a Python built against an old C library, as conda's and uv's are."""

import os
from collections.abc import Callable

ADD_SEALS, SEAL_CONTENT = 1033, 0x2 | 0x4 | 0x8
"""For `fcntl`: no shrinking, growing or writing."""
BY_PIDFD = 3
"""For `os.waitid`."""

_CLOSE_ON_EXEC, _ALLOW_SEALING = 1, 2


def _call(number: int, *arguments: int | bytes) -> int:
    import ctypes

    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in (number, *arguments)]
    result: int = ctypes.CDLL(None, use_errno=True).syscall(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def memfd(name: str) -> int:
    flags = _CLOSE_ON_EXEC | _ALLOW_SEALING
    native: Callable[..., int] | None = getattr(os, "memfd_create", None)
    return (
        native(name, flags)
        if native
        else _call(319 if os.uname().machine == "x86_64" else 279, name.encode(), flags)
    )


def pidfd_open(pid: int) -> int:
    native: Callable[..., int] | None = getattr(os, "pidfd_open", None)
    return native(pid) if native else _call(434, pid, 0)


def pidfd_signal(pidfd: int, number: int) -> None:
    _call(424, pidfd, int(number), 0, 0)
