import os
import signal

import pytest

import rollbox
from tests.support import offline

# A shell starts a background job with SIGINT ignored, which the programs that tests interrupt would inherit.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_ignore_collect(collection_path):
    return True if collection_path.name == "offline" and not offline.is_inside() else None


def pytest_collection_modifyitems(config, items):
    """Files with a timeout of their own are the long ones. Begun last, they would leave the other workers idle."""
    if hasattr(config, "workerinput"):
        long_files = {item.path for item in items if item.get_closest_marker("timeout")}
        items.sort(key=lambda item: item.path not in long_files)


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """No test reads the developer's settings, or shares a ledger with their engines."""
    home = tmp_path_factory.mktemp("home")
    # It is found before /etc/rollbox/config.toml.
    (home / "config.toml").touch()
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("ROLLBOX_") and not name.startswith("ROLLBOX_TEST_"):
                patch.delenv(name)
        patch.setenv("ROLLBOX_HOME", str(home))
        patch.setenv("ROLLBOX_RUNTIME_DIR", str(tmp_path_factory.mktemp("runtime")))
        yield


@pytest.fixture(scope="session")
def host(isolated_environment):
    with rollbox.connect() as host:
        yield host


@pytest.fixture
def box(host):
    with host.sandbox() as box:
        yield box
