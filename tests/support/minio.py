"""A real S3: conda-forge's MinIO. Call `install()` outside, and start a `Minio` only where there is no route out."""

import os
import socket
import subprocess
import urllib.request

from tests.support.timing import eventually
from tests.support.tools import conda_program


def install():
    return conda_program("minio", "minio-server=2025.01.20.14.49.07")


class Minio:
    """`with Minio(folder) as minio:` takes the keys in the environment. Set AWS_ENDPOINT_URL to its `url`."""

    def __init__(self, folder):
        assert [name for _, name in socket.if_nameindex()] == ["lo"], "MinIO looks outward: run it offline"
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self._folder = folder

    def __enter__(self):
        env = {
            "HOME": str(self._folder),
            "PATH": os.environ["PATH"],
            "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
        }
        command = [install(), "server", "--quiet", f"--address=127.0.0.1:{self.port}", f"{self._folder}/data"]
        self.process = subprocess.Popen(
            command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        try:
            eventually(self._is_ready, 90)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def _is_ready(self):
        if self.process.poll() is not None:
            raise RuntimeError(f"MinIO ended with {self.process.returncode}")
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(f"{self.url}/minio/health/cluster", timeout=5):
                return True
        except OSError:
            return False

    def client(self):
        from rollbox.aws.clients import client

        return client("s3", endpoint=self.url)

    def bucket(self):
        """The URL of a new, empty bucket."""
        self.client().create_bucket(Bucket=(name := f"test-{os.urandom(6).hex()}"))
        return f"s3://{name}"
