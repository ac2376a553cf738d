import shutil

import pytest

from tests.runners.site import open_site


@pytest.fixture(scope="session")
def networked(host):
    if "network" not in host.info(devices=False).capabilities or not shutil.which("curl"):
        pytest.skip("the stand-in runner needs curl, nftables and slirp4netns")


@pytest.fixture
def site(tmp_path, networked):
    with open_site(tmp_path) as site:
        yield site
