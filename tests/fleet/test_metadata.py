import sys

import pytest

from rollbox import Fault, InvalidInput, Unsupported
from rollbox.aws.clients import client
from rollbox.aws.metadata import Metadata
from tests.support.metadata import MetadataService


@pytest.fixture
def service():
    with MetadataService("i-0abc") as service:
        yield service


def test_one_token_serves_until_it_expires(service):
    metadata = Metadata(service.url)
    assert (metadata.identity().instance_id, metadata.identity().region) == ("i-0abc", "us-east-1")
    assert metadata.spot_notice() is None
    assert [method for method, _ in service.requests].count("PUT") == 1
    service.tokens.clear()
    service.interrupt()
    assert metadata.spot_notice().action == "terminate"


def test_a_failing_service_is_never_taken_for_no_notice(service):
    metadata = Metadata(service.url)
    service.pages["/latest/meta-data/spot/instance-action"] = "<html>"
    with pytest.raises(Fault, match="sent a bad"):
        metadata.spot_notice()
    service.outage = 503
    with pytest.raises(Fault, match="answered 503"):
        metadata.spot_notice()


@pytest.mark.parametrize(
    "endpoint", ["", "127.0.0.1", "https://127.0.0.1", "http://127.0.0.1:x", "http://[", "http://"]
)
def test_a_bad_endpoint_is_refused(endpoint):
    with pytest.raises(InvalidInput, match="metadata_endpoint"):
        Metadata(endpoint)


def test_a_missing_extra_names_its_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "botocore.config", None)
    with pytest.raises(Unsupported, match=r"\.\[aws\]"):
        client("s3")
