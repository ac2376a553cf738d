"""A little of the contract on runc under cgroup v2, in the test host. It gets this machine's runc."""

import pytest

from tests.oci.programs import need
from tests.testhost.host import boot
from tests.testhost.lending import lend

PYTEST = ["python", "-m", "pytest", "-v", "--tb=short", "-pno:cacheprovider", "--timeout=900"]
CHOSEN = [
    "tests/contract/test_5_outlives.py::test_after_an_oom_kill",
    "tests/contract/test_9_never_silent.py::test_a_limit_that_is_not_reported_missing_is_the_kernels",
    "tests/contract/test_8_leaks.py::test_nothing_remains_of_an_owner_that_is_killed[kill]",
]
VENDOR = "tests/oci/test_runtimes.py::test_a_vendors_runtime_is_limited_and_leaves_nothing"


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_under_cgroup_v2():
    runc = need("runc")
    with boot() as host:
        lend(host, [runc])
        for who in ("root", "user"):
            code = host.run([*PYTEST, *CHOSEN, VENDOR], who=who, env={"ROLLBOX_TEST_ISOLATION": "runc"})
            assert code == 0, f"as {who}"
