import os
import re
from pathlib import Path

import botocore.session
import pytest

from tests.deploy import terraform_tools, wheelhouse
from tests.deploy.terraform_tools import MODULE
from tests.support import moto, offline

# IAM's names for what is no operation of the API, or is one under another name.
_OTHER_ACTIONS = {"s3:ListBucket", "s3:*", "lambda:InvokeFunction"}


def test_every_action_is_an_operation_of_its_service():
    text = "".join(path.read_text() for path in MODULE.glob("*.tf"))
    lines = "".join(re.findall(r"(?i)\bactions? += (?:\[.*?\]|\".*?\")", text))
    actions = set(re.findall(r'"([a-z0-9]+:[\w*]+)"', lines))
    assert len(actions) > 12
    session = botocore.session.Session()
    for action in actions - _OTHER_ACTIONS:
        service, operation = action.split(":")
        assert operation in session.get_service_model(service).operation_names


@pytest.mark.long
@pytest.mark.timeout(3000)
def test_the_module_against_moto(tmp_path):
    moto.install()
    terraform_tools.tofu()
    terraform_tools.providers()
    terraform_tools.aws_cli()
    wheelhouse.dependencies()
    env = {**os.environ, "ROLLBOX_TEST_WHEEL": str(wheelhouse.build_wheel(tmp_path))}
    offline.run_folder(Path(__file__).parent / "offline", "-m", "", "--timeout=1200", env=env)
