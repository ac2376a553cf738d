import os

import pytest

from rollbox.jobs.store import open_store
from tests.support.minio import Minio


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with Minio(tmp_path_factory.mktemp("minio")) as server:
        os.environ["AWS_ENDPOINT_URL"] = server.url
        yield server


@pytest.fixture(params=["directory", "s3"])
def url(request, tmp_path):
    if request.param == "directory":
        return str(tmp_path / "the queue")
    return request.getfixturevalue("minio").bucket() + "/a/prefix"


@pytest.fixture
def store(url):
    return open_store(url)
