import pytest

from tests.support.docker import SHELL, docker_image
from tests.support.workloads import output


@pytest.fixture(scope="session")
def image(host, tmp_path_factory):
    return docker_image(host, tmp_path_factory.mktemp("docker"))


@pytest.fixture(scope="module")
def docker(host, image):
    """One sandbox for the tests that leave it in working order."""
    with host.sandbox(image, nested=True, memory="768MiB", disk="512MiB", user="user") as box:
        output(box, f"docker load -i {SHELL}")
        yield box
