import json
import os
import re
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import offline
from tests.support.tools import python_env

APP = Path(__file__).parents[2] / "deploy/cdk"
read_options = runpy.run_path(str(APP / "options.py"))["read_options"]
heavy = pytest.mark.timeout(600)


def run_cdk(*command, **variables):
    if not shutil.which("node"):
        pytest.skip("needs node on PATH")
    python = python_env("cdk", *(APP / "requirements.txt").read_text().split()) / "python"
    env = {**os.environ, "PYTHONPATH": str(APP), **variables}
    return offline.run([python, *command], env, capture_output=True, text=True)


@pytest.fixture(scope="module")
def assembly(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cdk")
    done = run_cdk(Path(__file__).with_name("cdk_synthesis.py"), folder)
    assert (folder / "validation-report.json").exists(), done.stderr
    return folder


def template(assembly, stack):
    return json.loads((assembly / f"{stack}.template.json").read_text())


def resources(assembly, stack, kind):
    every = template(assembly, stack)["Resources"].values()
    return [each.get("Properties", {}) for each in every if each["Type"] == f"AWS::{kind}"]


@heavy
@pytest.mark.slow
def test_cdk_nag_finds_fault_only_with_a_careless_stack(assembly):
    reports = json.loads((assembly / "validation-report.json").read_text())["pluginReports"]
    errors = [each for report in reports for each in report["violations"] if each["severity"] != "warning"]
    paths = [construct["constructPath"] for each in errors for construct in each["violatingConstructs"]]
    assert set(paths) == {"careless/Bucket/Resource"}


@heavy
@pytest.mark.slow
@pytest.mark.parametrize(
    ("stack", "kind", "architecture", "hours"),
    [
        ("intel", "c7i.metal-24xl", "x86_64", 4),
        ("amd", "c7a.metal-48xl", "x86_64", 9),
        ("graviton", "c7g.metal", "arm64", 4),
    ],
)
def test_one_metal_host_that_nothing_can_reach_and_that_stops_itself(
    assembly, stack, kind, architecture, hours
):
    (host,) = resources(assembly, stack, "EC2::Instance")
    assert (host["InstanceType"], host["ImageId"]) == (kind, {"Ref": "Ami"})
    # No bootstrap's version, either.
    ((name, parameter),) = template(assembly, stack)["Parameters"].items()
    assert name == "Ami" and parameter["Description"].endswith(architecture)
    assert (host["MetadataOptions"]["HttpTokens"], host["MetadataOptions"]["HttpPutResponseHopLimit"]) == (
        "required",
        1,
    )
    assert host["BlockDeviceMappings"][0]["Ebs"]["Encrypted"] and "KeyName" not in host
    (firewall,) = resources(assembly, stack, "EC2::SecurityGroup")
    assert "SecurityGroupIngress" not in firewall and not resources(
        assembly, stack, "EC2::SecurityGroupIngress"
    )
    assert [(rule["FromPort"], rule["ToPort"]) for rule in firewall["SecurityGroupEgress"]] == [(443, 443)]
    assert not resources(assembly, stack, "EC2::NatGateway")

    parts = host["UserData"]["Fn::Base64"]["Fn::Join"][1]
    script = "".join(part if isinstance(part, str) else "value" for part in parts)
    assert subprocess.run(["bash", "-n"], input=script, text=True).returncode == 0
    assert f"OnActiveSec={hours}h" in script and host["InstanceInitiatedShutdownBehavior"] == "stop"
    assert script.index("enable --now rollbox-stop.timer") < script.index("rollbox host setup")


@heavy
@pytest.mark.slow
def test_the_host_may_only_hold_sessions_and_add_results(assembly):
    (role,) = [each for each in resources(assembly, "amd", "IAM::Role") if "ec2.amazonaws.com" in str(each)]
    assert "ManagedPolicyArns" not in role
    sessions, results = role["Policies"][0]["PolicyDocument"]["Statement"]
    assert all(
        each.startswith("ssmmessages:")
        for each in set(sessions["Action"]) - {"ssm:UpdateInstanceInformation"}
    )
    assert results["Action"] == "s3:PutObject" and results["Resource"]["Fn::Join"][1][1] == "/lab/*"
    (bucket,) = resources(assembly, "amd", "S3::Bucket")
    assert "AES256" in str(bucket["BucketEncryption"]) and all(
        bucket["PublicAccessBlockConfiguration"].values()
    )
    assert [each["AvailabilityZone"] for each in resources(assembly, "amd", "EC2::Subnet")] == ["us-east-1b"]
    assert not any(
        each.get("DeletionPolicy") == "Retain" for each in template(assembly, "amd")["Resources"].values()
    )


@heavy
@pytest.mark.long
def test_the_app_itself_synthesises(tmp_path):
    context = json.dumps({"instance_type": "m8g.metal-24xl"})
    done = run_cdk(APP / "app.py", CDK_OUTDIR=str(tmp_path), CDK_CONTEXT_JSON=context)
    assert done.returncode == 0, done.stderr
    assert resources(tmp_path, "RollboxLab", "EC2::Instance")[0]["InstanceType"] == "m8g.metal-24xl"


@pytest.mark.parametrize(
    "context",
    [
        {"instance_type": "c7i.large"},
        {"instance_type": "mac2.metal"},
        {"stop_after_hours": "0"},
        {"zone": "b"},
    ],
)
def test_a_bad_option_is_named(context):
    with pytest.raises(ValueError, match=f"^{next(iter(context))} is .*: give "):
        read_options(context.get)


def test_the_architecture_follows_the_type():
    kinds = ["a1.metal", "c7gn.metal", "g5g.metal", "g4dn.metal", "m7a.metal-48xl", "i4i.metal"]
    found = [read_options({"instance_type": kind}.get).architecture for kind in kinds]
    assert found == ["arm64"] * 3 + ["x86_64"] * 3


@heavy
@pytest.mark.slow
def test_deploying_needs_no_role_or_bucket_of_a_bootstrap(assembly):
    stack = json.loads((assembly / "manifest.json").read_text())["artifacts"]["intel"]
    assert not [name for name in stack["properties"] if re.search("Role|Asset|Bootstrap", name)]
    # CloudFormation takes a larger one only from a bucket.
    assert (assembly / stack["properties"]["templateFile"]).stat().st_size < 50 * 1024
