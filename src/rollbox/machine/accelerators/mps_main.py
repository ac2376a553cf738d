"""Starts an MPS daemon, and ends it once no share holds its lock: even if every engine has been killed.

Arguments: the control program, the daemon's folder, and the lock. The environment is the daemon's.
"""

import contextlib
import ctypes
import fcntl
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

_NEW_MOUNT, _NEW_USER, _BIND, _RECURSIVE_SLAVE = 0x20000, 0x10000000, 0x1000, 0x84000
_QUIT_SECONDS = 30


def _own_shared_memory(folder: str) -> None:
    """Clients meet the server in /dev/shm, and must not be shown the machine's."""
    libc, uid, gid = ctypes.CDLL(None, use_errno=True), os.geteuid(), os.getegid()

    def check(result: int) -> None:
        if result:
            sys.exit(f"cannot give it a /dev/shm of its own: {os.strerror(ctypes.get_errno())}")

    if libc.unshare(_NEW_MOUNT):
        check(libc.unshare(_NEW_USER | _NEW_MOUNT))
        for name, text in (
            ("setgroups", "deny"),
            ("uid_map", f"{uid} {uid} 1"),
            ("gid_map", f"{gid} {gid} 1"),
        ):
            Path("/proc/self", name).write_text(text)
    check(libc.mount(None, b"/", None, ctypes.c_ulong(_RECURSIVE_SLAVE), None))
    check(libc.mount(os.fsencode(f"{folder}/shm"), b"/dev/shm", None, ctypes.c_ulong(_BIND), None))


def main(program: str, folder: str, lock: str) -> int:
    for name in ("pipe", "shm", "log"):
        os.makedirs(f"{folder}/{name}", exist_ok=True)
        os.chmod(f"{folder}/{name}", 0o700 if name == "log" else 0o1777)
    _own_shared_memory(folder)
    os.chdir("/")
    starter = os.getpid()
    if os.fork():
        # A sandbox's root is another user to the daemon.
        os.umask(0)
        os.execv(program, [program, "-d", *["-multiuser-server"] * (os.geteuid() == 0)])
    # A daemon that is told to quit before it has started would run on.
    while os.getppid() == starter:
        time.sleep(0.02)
    fcntl.flock(os.open(lock, os.O_RDWR), fcntl.LOCK_EX)
    if os.path.exists(folder):
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            subprocess.run([program], input=b"quit\n", timeout=_QUIT_SECONDS)
        shutil.rmtree(folder, ignore_errors=True)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
