import json
import os
import subprocess

import pytest

from rollbox.aws.clients import client
from tests.deploy import terraform_tools
from tests.deploy.terraform_tools import MODULE
from tests.fleet.front import Front
from tests.support import moto
from tests.support.metadata import MetadataService

KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA test"


class Project:
    """A root module that calls ours, as a user's does."""

    def __init__(self, folder):
        self.folder = folder
        for name, (version, programs) in terraform_tools.providers().items():
            # conda-forge files them under Terraform's registry, and OpenTofu looks under its own.
            place = folder / "plugins/registry.opentofu.org/hashicorp" / name / version
            place.mkdir(parents=True)
            (place / programs.name).symlink_to(programs)

    def write(self, **variables):
        text = json.dumps({"source": os.path.relpath(MODULE, self.folder), **variables})
        root = {
            "provider": {"aws": {"s3_use_path_style": True, "skip_metadata_api_check": True}},
            "module": {"fleet": json.loads(text.replace("${", "$${").replace("%{", "%%{"))},
            "output": {"fleet": {"value": "${module.fleet}"}},
        }
        (self.folder / "main.tf.json").write_text(json.dumps(root))

    def run(self, *arguments, code=0):
        command = [terraform_tools.tofu(), *arguments, "-no-color"]
        # S3 Control puts the account before its host's name, so moto gets those calls as a proxy.
        env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        env |= {
            "AWS_ENDPOINT_URL_S3_CONTROL": "http://s3-control.test",
            "HTTP_PROXY": env["AWS_ENDPOINT_URL"],
        }
        env |= {"TF_CLI_CONFIG_FILE": os.devnull}
        done = subprocess.run(command, cwd=self.folder, env=env, capture_output=True, text=True, input="")
        assert done.returncode == code, done.stdout[-1000:] + done.stderr
        return done.stdout + done.stderr


@pytest.fixture(scope="session")
def front():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOTO_EC2_LOAD_DEFAULT_AMIS", "false")
        with moto.server() as url, Front(url) as front:
            yield front


@pytest.fixture(scope="session")
def metadata():
    with MetadataService() as service:
        yield service


@pytest.fixture(scope="session")
def variables(front, metadata, tmp_path_factory):
    code = tmp_path_factory.mktemp("a repository")
    (code / "pins.txt").write_text("iniconfig\n")
    (code / "train.py").write_text(
        "import iniconfig; print('trained on', open('/data/train/part-0').read())\n"
    )
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Train"], ["tag", "v1"]):
        subprocess.run(["git", *command], cwd=code, check=True, capture_output=True)
    disk = {"DeviceName": "/dev/sda1", "Ebs": {"VolumeSize": 8}}
    image = client("ec2").register_image(Name="base", RootDeviceName="/dev/sda1", BlockDeviceMappings=[disk])
    client("ssm").put_parameter(Name="/lab/git", Type="SecureString", Value="a-git-token")
    return {
        "name": "lab",
        "rollbox_source": os.environ["ROLLBOX_TEST_WHEEL"],
        "ami_id": image["ImageId"],
        "metadata_endpoint": metadata.url,
        "max_workers": 2,
        "idle_seconds": 2,
        "spot": True,
        "repository": {"url": f"file://{code}", "ref": "v1", "requirements": "pins.txt"},
        "git_token_parameter": "/lab/git",
        "datasets": {"train": "splits/train/", "eval": "s3://shared/corpus/eval"},
        "setup_script": 'echo "it\'s ${HOME} 100%" > noted\r\n',
        "smoke_test": "test -s '/data/eval/part 0'",
        "collaborators": ["arn:aws:iam::111122223333:root"],
        "ssh_public_key": KEY,
        "ssh_cidrs": ["203.0.113.7/32"],
    }


@pytest.fixture(scope="session")
def project(variables, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("project"))
    project.write(**variables)
    project.run("init", "-plugin-dir=plugins")
    return project


@pytest.fixture(scope="session")
def applied(project):
    """The module's outputs."""
    project.run("apply", "-auto-approve")
    outputs = json.loads(project.run("output", "-json"))["fleet"]["value"]
    # The policy refuses plain HTTP, which is all that moto speaks here. So it is kept to be read, and taken off.
    s3, bucket = client("s3"), outputs["queue"].removeprefix("s3://")
    outputs["bucket_policy"] = json.loads(s3.get_bucket_policy(Bucket=bucket)["Policy"])
    s3.delete_bucket_policy(Bucket=bucket)
    return outputs
