"""Runs tests in network and PID namespaces of their own, for programs whose defaults look outward.

A folder named `offline` is collected only in there. One test beside it installs what it needs and calls `run_folder`.
"""

import os
import socket
import subprocess
import sys
import warnings

import pytest

_VARIABLE = "ROLLBOX_TEST_OFFLINE"
_AWS = {
    "AWS_ACCESS_KEY_ID": "test-key",
    "AWS_SECRET_ACCESS_KEY": "test-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}


def is_inside():
    return _VARIABLE in os.environ and [name for _, name in socket.if_nameindex()] == ["lo"]


def prefix():
    """Put before a command, this leaves it only loopback. Whatever it starts ends with it."""
    command = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
    if os.getuid():
        command += ["--map-current-user", "--keep-caps"]
    # The shell stays as PID 1, to reap orphans.
    return [*command, "sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh"]


def environment(base=None):
    inherited = (base or os.environ).items()
    kept = {name: value for name, value in inherited if not name.startswith(("AWS_", "PYTEST_"))}
    return {**kept, **_AWS, _VARIABLE: "1"}


def run(command, env=None, **options):
    if subprocess.run([*prefix(), "true"], capture_output=True).returncode:
        pytest.skip("needs unshare, ip and network namespaces")
    return subprocess.run([*prefix(), *map(str, command)], env=environment(env), **options)


def run_folder(folder, *arguments, python=sys.executable, env=None):
    """Fails with the inner run's output. Its skips are printed, with their reasons."""
    chosen = os.environ.get("ROLLBOX_TEST_MARKS", "not long")
    command = [python, "-m", "pytest", "-q", "--tb=short", "-pno:cacheprovider", "-m", chosen]
    done = run(
        [*command, folder, *arguments], env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert done.returncode == 0, done.stdout
    for line in done.stdout.splitlines():
        if line.startswith("SKIPPED"):
            warnings.warn(line, stacklevel=2)
