"""Hands this machine's programs to a test host."""

import io
import os
import re
import subprocess
import tarfile


def lend(host, programs):
    """Puts them in its /usr/bin, with the libraries that it lacks."""
    archive, linked = io.BytesIO(), subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    with tarfile.open(fileobj=archive, mode="w", dereference=True) as tar:
        for path in programs:
            tar.add(path, f"usr/bin/{os.path.basename(path)}")
        for path in set(re.findall(r"=> (/\S+)", linked)):
            tar.add(path, f"usr/{path.removeprefix('/usr').lstrip('/')}")
    assert host.run(["tar", "--extract", "--skip-old-files", "-C", "/"], stdin=archive.getvalue()) == 0
