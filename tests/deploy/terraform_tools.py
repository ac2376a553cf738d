"""OpenTofu and the module's providers, from conda-forge, and the AWS CLI that a worker's image has."""

import shutil
from pathlib import Path

import pytest

from tests.support.tools import conda_program, python_env

MODULE = Path(__file__).parents[2] / "deploy/terraform"


def tofu():
    return conda_program("tofu", "opentofu=1.11.5")


def providers():
    """The folder of each one's program. That of AWS takes 1.3 GB."""
    if not shutil.which("micromamba"):
        pytest.skip("needs micromamba to install the providers")
    found = {}
    for name, version in (("aws", "6.46.0"), ("archive", "2.8.0")):
        prefix = conda_program(program := f"terraform-provider-{name}", f"{program}={version}").parents[1]
        found[name] = version, next(prefix.glob(f"plugins/**/{program}_v*")).parent
    return found


def aws_cli():
    return python_env("awscli", "awscli==1.46.3") / "aws"
