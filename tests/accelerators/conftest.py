import shutil

import pytest

import rollbox
from tests.support.gpus import FakeGpus


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    """Two GPUs with 22563 MiB each, and a ledger that no other test has."""
    monkeypatch.setenv("ROLLBOX_RUNTIME_DIR", str(tmp_path / "run"))
    return FakeGpus(tmp_path).install(monkeypatch)


@pytest.fixture
def host(gpus):
    with rollbox.connect(settings={"queue_timeout": 0.05}) as host:
        yield host


@pytest.fixture(params=["container", "runc"])
def isolation(request):
    if request.param == "runc" and not shutil.which("runc"):
        pytest.skip("needs Debian's runc")
    return request.param
