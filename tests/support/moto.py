"""moto's server, which stands in for AWS. Call `install()` outside, and `server()` in an `offline` folder."""

import contextlib
import socket
import subprocess
import tempfile

import pytest

from tests.support import offline
from tests.support.timing import eventually
from tests.support.tools import python_env

# moto's own `server` extra would bring what CloudFormation and Lambda need, which is five times the size.
_PACKAGES = ("moto[ec2,s3,ssm]==5.2.7", "flask", "flask-cors")


def install():
    return python_env("moto", *_PACKAGES) / "moto_server"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def server():
    """Yields its URL. Meanwhile AWS_ENDPOINT_URL sends every client there, in child processes too."""
    assert offline.is_inside(), "moto is started only in a folder named `offline`"
    port = free_port()
    command = [install(), "--host", "127.0.0.1", "--port", str(port)]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
        pytest.MonkeyPatch.context() as patch,
    ):

        def listens():
            if process.poll() is not None:
                log.seek(0)
                pytest.fail(f"moto ended: {log.read().decode()}")
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        try:
            eventually(listens, 90)
            patch.setenv("AWS_ENDPOINT_URL", url := f"http://127.0.0.1:{port}")
            yield url
        finally:
            process.kill()
